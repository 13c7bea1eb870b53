"""Classifiers and detectors from torchvision: `torchvision:MODEL[.TAG]`."""

import zipfile
from pathlib import Path
from typing import Any

import torch
import torchvision

from labrig.core.errors import InputError
from labrig.victims.base import Victim
from labrig.victims.classifier import Classifier, LoadedNetwork
from labrig.victims.names import VictimName
from labrig.victims.preprocessing import InputFormat
lazy from labrig.victims.sources.torchvision_detector import TorchvisionDetector

DEFAULT_TAG = "IMAGENET1K_V1"
# These enable their input transform only when torchvision loads the weights itself.
MODELS_WITH_INPUT_TRANSFORM = ("inception_v3", "googlenet")


class TorchvisionClassifier(Classifier):
    example_model = "resnet18"

    @classmethod
    def select_class(cls, name: VictimName) -> type[Victim]:
        detector_names = torchvision.models.list_models(torchvision.models.detection)
        return TorchvisionDetector if name.model.partition(".")[0].lower() in detector_names else cls

    def load_network(self, model: str, pretrained: bool) -> LoadedNetwork:
        architecture, weights = find_weights(model, DEFAULT_TAG)
        has_input_transform = architecture in MODELS_WITH_INPUT_TRANSFORM
        options = {"transform_input": True, "init_weights": False} if has_input_transform else {}
        network = create_model(architecture, weights if pretrained else None, **options)
        transform = weights.transforms()
        size, normalization = transform.crop_size[0], (transform.mean, transform.std)
        return LoadedNetwork(network, InputFormat((size, size), normalization, "rgb", transform.interpolation.value))


def find_weights(model: str, default_tag: str) -> tuple[str, Any]:
    """Return the architecture's name, and torchvision's description of its weights."""
    architecture, _, tag = model.partition(".")
    choices = torchvision.models.get_model_weights(architecture).__members__
    if tag and tag.upper() not in choices:
        raise InputError(f"{architecture} has no weights {tag!r}. Use one of: {', '.join(choices)}.")
    return architecture, choices.get(tag.upper() or default_tag) or choices["DEFAULT"]


def create_model(architecture: str, weights: Any, **options: Any) -> torch.nn.Module:
    """A cached file that does not load is downloaded again."""
    try:
        return torchvision.models.get_model(architecture, weights=weights, **options)
    except RuntimeError, EOFError, OSError, zipfile.BadZipFile:
        if not weights or not (path := Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)).is_file():
            raise
        torch.hub.download_url_to_file(weights.url, str(path))
        return torchvision.models.get_model(architecture, weights=weights, **options)
