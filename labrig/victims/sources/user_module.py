"""The user's own `torch.nn.Module` as a classifier: `module:Class`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from labrig.core.errors import InputError
from labrig.core.registry import import_object
from labrig.victims.classifier import InspectedClassifier, LoadedNetwork
from labrig.victims.label_files import convert_labels
from labrig.victims.preprocessing import IMAGENET_MEAN, IMAGENET_STD, InputFormat, scale_normalization
from labrig.victims.sources.timm_models import get_timm_input_format


class ModuleClassifier(InspectedClassifier):
    def load_network(self, model: str, pretrained: bool) -> LoadedNetwork:
        self._factory = import_object(model)
        network = self._factory if isinstance(self._factory, nn.Module) else self._factory()
        if not isinstance(network, nn.Module):
            raise InputError(f"it returns {type(network).__name__}. Return a torch.nn.Module.")
        labels = getattr(network, "labels", None)
        return LoadedNetwork(network.float(), _read_input_format(network), labels and convert_labels(labels))

    def get_code_objects(self) -> Iterable[Any]:
        return [*super().get_code_objects(), type(self._factory), *filter(callable, [self._factory])]


def _read_input_format(network: nn.Module) -> InputFormat:
    """The module's attributes take precedence over the configuration of a timm model inside it."""
    configs = [config for module in network.modules() if (config := getattr(module, "pretrained_cfg", None))]
    input_format = get_timm_input_format(dict(configs[0])) if len(configs) == 1 else InputFormat()
    if (input_size := getattr(network, "input_size", None)) is not None:
        sizes = torch.as_tensor(input_size).flatten().tolist()  # One side, (H, W) or (C, H, W).
        input_format = replace(input_format, size=(sizes[-2:][0], sizes[-1]))
    mean, std = getattr(network, "mean", None), getattr(network, "std", None)
    if mean is not None or std is not None:
        mean, std = (
            torch.as_tensor(default if value is None else value).flatten().expand(3).tolist()
            for value, default in ((mean, IMAGENET_MEAN), (std, IMAGENET_STD))
        )
        input_format = replace(input_format, normalization=scale_normalization(mean, std))
    return input_format
