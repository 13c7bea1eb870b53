"""Every source of victims, by the prefix in `SOURCE:MODEL`. Imports no torch."""

from typing import Any

from labrig.core.registry import Registry, require_subclass
lazy from labrig.victims.base import Victim


def validate_victim_class(candidate: Any) -> None:
    require_subclass(candidate, Victim, "predict")


VICTIM_SOURCES: Registry[Any] = Registry(
    "victim source",
    "labrig.victims",
    {
        "timm": "labrig.victims.sources.timm_models:TimmClassifier",
        "torchvision": "labrig.victims.sources.torchvision_models:TorchvisionClassifier",
        "hf": "labrig.victims.sources.hugging_face:HuggingFaceClassifier",
    },
    validate_victim_class,
)
