"""The names of victims and of sets of them. Imports no torch, so that a plan is validated quickly."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from labrig.core.settings import CommaSeparated
from labrig.victims.registry import VICTIM_SOURCES

DEFAULT_SOURCE = "timm"
MODULE_SOURCE = "module"
FILE_SOURCES = {".onnx": "onnx", ".pt2": "export"}  # Files that hold both a graph and its weights.
LABEL_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".names")
OPTIONS_SUFFIX = ".toml"
IDENTIFIER_PATTERN = r"\w[\w.-]*"

type GradientMode = Literal["auto", "exact", "straight-through", "transfer", "queries"]

# The fastest comes first, because the query mode takes several gradients of it.
DEFAULT_SUBSTITUTES = ("mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k", "resnet50", "densenet121")
CAPAA_CLASSIFIERS = ("resnet18", "vgg16", "inception_v3")
RFCOA_CLASSIFIERS = ("resnet50", "vgg16", "densenet121")
VICTIM_SETS = {
    "capaa": CAPAA_CLASSIFIERS,
    "capaa-vit": (*CAPAA_CLASSIFIERS, "hf:google/vit-base-patch16-224"),
    "capaa-unseen": (
        "convnext_base.fb_in1k",
        "efficientnet_b0.ra_in1k",
        "mobilenetv3_large_100.ra_in1k",
        "swin_base_patch4_window7_224.ms_in1k",
    ),
    "rfcoa": RFCOA_CLASSIFIERS,
    "rfcoa-unseen": (
        "resnet101",
        "wide_resnet50_2",
        "wide_resnet101_2",
        "vgg19",
        "densenet169",
        "densenet201",
        "torchvision:shufflenet_v2_x1_0",
        "torchvision:vit_b_32",
        "torchvision:googlenet",
    ),
}


@dataclass(frozen=True)
class VictimName:
    """`[SOURCE:]MODEL[@WEIGHTS_PATH][@OPTIONS_PATH]`. Without a registered source, `model` may be an import path."""

    text: str
    source: str
    model: str
    weights_path: str
    options_path: str = ""  # A label file, or a TOML file of ModelOptions.

    @property
    def is_published(self) -> bool:
        """Whether loading it runs no code and reads no file that the name selects."""
        if self.weights_path or self.options_path or self.source == MODULE_SOURCE:
            return False
        if self.source == "hf":
            return is_hub_repository(self.model)
        return bool(re.fullmatch(IDENTIFIER_PATTERN, self.model)) and self.source in ("timm", "torchvision")


def parse_victim_name(text: str) -> VictimName:
    remainder, separator, options_path = text.rpartition("@")
    if not (separator and options_path.lower().endswith((*LABEL_SUFFIXES, OPTIONS_SUFFIX))):
        remainder, options_path = text, ""
    model, _, weights_path = remainder.partition("@")
    prefix, separator, unprefixed_model = model.partition(":")
    if separator and prefix in VICTIM_SOURCES:
        return VictimName(text, prefix, unprefixed_model, weights_path, options_path)
    if file_source := FILE_SOURCES.get(Path(remainder).suffix.lower()):
        return VictimName(text, file_source, remainder, "", options_path)
    if separator:
        return VictimName(text, MODULE_SOURCE, model, weights_path, options_path)
    return VictimName(text, DEFAULT_SOURCE, model.lower(), weights_path, options_path)


def is_hub_repository(name: str) -> bool:
    """Whether `name` can only refer to the Hugging Face Hub, and not to a local directory."""
    return bool(re.fullmatch(f"{IDENTIFIER_PATTERN}/{IDENTIFIER_PATTERN}", name)) and not Path(name).exists()


def expand_victim_sets(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(*VICTIM_SETS.get(name.lower(), (name,)) for name in names))


VictimNames = Annotated[tuple[str, ...], CommaSeparated, AfterValidator(expand_victim_sets)]
