"""Classifiers from timm: `MODEL` or `timm:MODEL`."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

lazy import timm

from labrig.core.errors import InputError
from labrig.runtime.pretrained import TORCHVISION_TAG, create_timm_model
from labrig.victims.classifier import Classifier, LoadedNetwork
from labrig.victims.preprocessing import InputFormat


class TimmClassifier(Classifier):
    example_model = "resnet18"

    def load_network(self, model: str, pretrained: bool) -> LoadedNetwork:
        if not timm.is_model(model):
            suggestions = difflib.get_close_matches(model, timm.list_models())
            advice = f"Did you mean {' or '.join(suggestions)}?" if suggestions else "Check the name."
            raise InputError(f"timm has no such model. {advice}")
        network = create_timm_model(model, pretrained)
        if pretrained and not network.num_classes:
            raise InputError("it has no trained classification head. Use a fine-tuned model.")
        config = network.pretrained_cfg
        return LoadedNetwork(network, get_timm_input_format(config), _get_labels(config) if pretrained else None)


def get_timm_input_format(config: Mapping[str, Any]) -> InputFormat:
    # torchvision's weights were trained with bilinear resizing, whatever timm lists for them.
    interpolation = "bilinear" if config.get("tag") == TORCHVISION_TAG else config["interpolation"]
    channel_count, height, width = config["input_size"]
    return InputFormat(
        (height, width), (config["mean"], config["std"]), "grey" if channel_count == 1 else "rgb", interpolation
    )


def _get_labels(config: Mapping[str, Any]) -> Sequence[str] | None:
    if subset := timm.data.infer_imagenet_subset(config):
        info = timm.data.ImageNetInfo(subset)
        return [info.index_to_description(index) for index in range(info.num_classes())]
    return config.get("label_names")
