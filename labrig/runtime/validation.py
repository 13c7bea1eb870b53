"""Checks the tensors that plug-ins return, so that an invalid value never becomes a result."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from labrig.core.errors import PluginError, wrap_plugin_errors

RANGE_TOLERANCE = 1e-3  # Under half a grey level, so rounding errors pass and change nothing.


def guard_plugin(description: str) -> AbstractContextManager[None]:
    """Like `wrap_plugin_errors`, but lets the task runner see an out-of-memory error, which it retries."""
    return wrap_plugin_errors(description, passthrough=(torch.OutOfMemoryError,))


def validate_tensor(value: object, expected_shape: Sequence[int | None], description: str) -> Tensor:
    """Require a finite tensor of `expected_shape`, in which None matches any size."""
    shape_text = " x ".join("any" if size is None else str(size) for size in expected_shape)
    if not isinstance(value, Tensor):
        raise PluginError(f"{description} returned {type(value).__name__}. Return a tensor of shape {shape_text}.")
    sizes = zip(value.shape, expected_shape, strict=False)
    if value.ndim != len(expected_shape) or any(expected not in (None, actual) for actual, expected in sizes):
        raise PluginError(f"{description} returned shape {tuple(value.shape)}. Return shape {shape_text}.")
    if not value.isfinite().all():
        raise PluginError(f"{description} returned NaN or infinity. Return finite values.")
    return value


def validate_images(value: object, expected_shape: Sequence[int | None], description: str) -> Tensor:
    """Like `validate_tensor`, and also requires floating-point values from 0 to 1."""
    images = validate_tensor(value, expected_shape, description)
    if not images.is_floating_point():
        raise PluginError(f"{description} returned {images.dtype}. Return floating-point values from 0 to 1.")
    minimum, maximum = map(float, images.detach().aminmax())
    if minimum < -RANGE_TOLERANCE or maximum > 1 + RANGE_TOLERANCE:
        raise PluginError(f"{description} returned values from {minimum:.3g} to {maximum:.3g}. Clamp them to 0 to 1.")
    return images.float()
