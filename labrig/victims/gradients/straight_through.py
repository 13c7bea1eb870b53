"""Straight-through estimates (Bengio et al. 2013; Athalye et al. 2018): the true output, with obstacles skipped in
the backward pass."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from labrig.victims.base import DifferentiableVictim
from labrig.victims.gradients.wrapper import VictimWrapper
from labrig.victims.probes import BASIS_COLOURS, PROBE_SIZE, create_flat_frame
from labrig.victims.tracing import find_learned_input, get_operation_name, trace_network

STEP_OPERATIONS = (
    *("round", "floor", "ceil", "trunc", "fix", "sign", "detach"),
    *("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"),
)
CAST_OPERATIONS = ("to", "type", "_to_copy", "int", "long", "short", "char", "byte")
SATURATED_LOGIT = -80.0  # The logarithm of a probability that is about to underflow.


class StraightThroughVictim(VictimWrapper):
    """Rounding, integer casts, `detach` and `no_grad` pass gradients unchanged.

    With `bypasses_preprocessing`, so does everything before the first learned layer, such as JPEG in NumPy.
    """

    victim: DifferentiableVictim

    def __init__(self, victim: DifferentiableVictim, bypasses_preprocessing: bool) -> None:
        super().__init__(victim)
        self.bypasses_preprocessing = bypasses_preprocessing

    def compute_logits(self, frames: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and frames.requires_grad):
            return self.compute_exact_logits(frames)
        return self._compute_intercepted_logits(frames)

    def compute_exact_logits(self, frames: Tensor) -> Tensor:
        logits = self.victim.query_logits(frames)
        return self._compute_intercepted_logits(frames).detach() if logits.min() < SATURATED_LOGIT else logits

    def _compute_intercepted_logits(self, frames: Tensor) -> Tensor:
        colour_gains = self._colour_gains if self.bypasses_preprocessing else None
        bypass = None if colour_gains is None else torch.einsum("oc,nchw->nohw", colour_gains, frames)
        inputs = frames if bypass is None else frames.detach()
        with _StraightThroughMode(bypass) as mode:
            logits = self.victim.compute_traceable_logits(inputs)
        # A saturated softmax has lost its input's gradient and values, which the logarithm cannot restore.
        scores = mode.last_softmax_input
        if scores is not None and scores.shape == logits.shape and torch.allclose(scores.softmax(1), logits.softmax(1)):
            return scores
        return logits

    @cached_property
    def _colour_gains(self) -> Tensor | None:
        """The derivative of each channel of the first layer's input with respect to RGB, if that is an image."""
        responses = []
        for colour in BASIS_COLOURS:
            frame = create_flat_frame(colour, (PROBE_SIZE, PROBE_SIZE), self.backend.device)
            layer_input = trace_network(self.victim.compute_traceable_logits, frame).first_layer_input
            if not _is_image(layer_input):
                return None
            responses.append(layer_input[0].float().flatten(1).median(dim=1).values)
        return torch.stack(responses[1:], dim=1) - responses[0][:, None]


class _StraightThroughMode(TorchFunctionMode):
    def __init__(self, bypass: Tensor | None) -> None:
        super().__init__()
        self._bypass = bypass
        self.last_softmax_input: Tensor | None = None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = get_operation_name(func), kwargs or {}
        if name == "_set_grad_enabled":
            return None
        if self._bypass is not None and (position := find_learned_input(name, args)) is not None:
            args = (*args[:position], self._attach_bypass(args[position], self._bypass), *args[position + 1 :])
        if name == "softmax" and args:
            self.last_softmax_input = args[0]
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return func(*args, **kwargs)
        if name in STEP_OPERATIONS:
            return _pass_gradient(args[0], func(args[0].detach().clone(), *args[1:], **kwargs))
        output = func(*args, **kwargs)
        if name in CAST_OPERATIONS and isinstance(output, Tensor) and not output.is_floating_point():
            return output if output.dtype == torch.bool else _pass_gradient(args[0], output)
        return output

    @staticmethod
    def _attach_bypass(layer_input: Tensor, bypass: Tensor) -> Tensor:
        if layer_input.requires_grad or not _is_image(layer_input):
            return layer_input
        return _pass_gradient(F.interpolate(bypass, layer_input.shape[-2:], mode="bilinear"), layer_input)


def _pass_gradient(source: Tensor, value: Tensor) -> Tensor:
    """Return `value`, with the gradient of `source`."""
    return value.detach() + (source - source.detach())


def _is_image(value: Tensor | None) -> TypeGuard[Tensor]:
    return value is not None and value.ndim == 4 and value.shape[1] <= 3
