"""Converts whatever a classifier returns to one tensor of logits."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labrig.core.errors import InputError

LOGIT_KEYS = ("logits", "logit", "out", "output", "scores", "probabilities", "probs")
PROBABILITY_SUM_TOLERANCE = 0.02  # Allows for half precision and for quantised outputs.
MAX_SIGMOID = 1 - 2**-24

type OutputKey = int | str | None
type Activation = Literal["none", "softmax", "sigmoid"]


class LogitsNetwork(nn.Module):
    """Selects one output of `network`, and inverts its final activation."""

    def __init__(self, network: nn.Module, output_key: OutputKey, activation: Activation) -> None:
        super().__init__()
        self.network, self._output_key, self._activation = network, output_key, activation

    def forward(self, inputs: Tensor) -> Tensor:
        return self.convert_output(self.network(inputs), len(inputs))

    def convert_output(self, output: Any, image_count: int) -> Tensor:
        scores = get_named_outputs(output)[self._output_key].float().reshape(image_count, -1)
        if self._activation == "softmax":
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        elif self._activation == "sigmoid":
            scores = scores.clamp(torch.finfo(scores.dtype).tiny, MAX_SIGMOID).logit()
        # A binary classifier's one output is the log-odds of class 1.
        return F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def get_named_outputs(output: Any) -> dict[OutputKey, Any]:
    if isinstance(output, Tensor):
        return {None: output}
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return dict(getattr(output, "__dict__", {}))


def select_output_key(output: Any, batch_size: int, class_count: int, given_key: OutputKey) -> OutputKey:
    """Return the key of the class scores in `get_named_outputs(output)`. `class_count` is the expected count."""
    outputs = get_named_outputs(output)
    counts = {
        key: value.numel() // batch_size
        for key, value in outputs.items()
        if isinstance(value, Tensor)
        and value.is_floating_point()
        and value.shape[:1] == (batch_size,)
        and value[0].squeeze().ndim <= 1
    }
    shapes = ", ".join(_describe_output(key, value) for key, value in outputs.items())
    if given_key is not None:
        if given_key not in counts:
            raise InputError(f"output_key {given_key!r} names no class scores. Its outputs are {shapes}.")
        return given_key
    if not counts:
        raise InputError(
            f"for {batch_size} images it returns {shapes or type(output).__name__}. Return one row of class scores an "
            "image."
        )
    conventional_keys = [key for key in LOGIT_KEYS if key in counts]
    matching_keys = [key for key, count in counts.items() if count == class_count]
    if conventional_keys or matching_keys or len(counts) == 1:
        return [*conventional_keys, *matching_keys, *counts][0]
    raise InputError(f"several outputs may be class scores ({shapes}). Give its labels, or output_key in a TOML file.")


def detect_activation(scores: Tensor, sigmoid_output: Tensor | None) -> Activation:
    """`scores` is N x classes, and `sigmoid_output` is the output of the last sigmoid in the same forward pass."""
    if sigmoid_output is not None and torch.equal(sigmoid_output.flatten().to(scores), scores.flatten()):
        return "sigmoid"
    sums_to_one = bool(((scores.sum(dim=1) - 1).abs() < PROBABILITY_SUM_TOLERANCE).all())
    return "softmax" if sums_to_one and scores.shape[1] > 1 and scores.min() >= 0 else "none"


def _describe_output(key: OutputKey, value: Any) -> str:
    description = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    return description if key is None else f"{key}: {description}"
