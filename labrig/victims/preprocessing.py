"""Converts frames to a network's input, and infers the conversion where the model does not state it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labrig.runtime.tensors import crop_center, resize_batch
from labrig.victims.options import ModelOptions

DEFAULT_INPUT_SIZE = 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
UNIT_RANGE, BYTE_RANGE = ((0.0,) * 3, (1.0,) * 3), ((0.0,) * 3, (1 / 255,) * 3)  # As (mean, std).

# A network's own input transform is z = gain * x + offset. These limits classify it.
IDENTITY_TOLERANCE = 0.1
MAX_BYTE_GAIN, MAX_BYTE_OFFSET = 1 / 30, -20.0  # It divides by 255, or subtracts a mean in grey levels.
MAX_RENORMALIZING_GAIN, MAX_RENORMALIZING_OFFSET = 0.6, 0.3  # Such as Inception's `transform_input`.

type Normalization = tuple[Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class InputFormat:
    """`mean` and `std` apply to values from 0 to 1, in the order of `channels`. None means that they are unknown."""

    size: tuple[int, int] = (DEFAULT_INPUT_SIZE, DEFAULT_INPUT_SIZE)  # Height and width.
    normalization: Normalization | None = None
    channels: Literal["rgb", "bgr", "grey"] = "rgb"
    interpolation: str = "bilinear"

    @property
    def channel_count(self) -> int:
        return 1 if self.channels == "grey" else 3

    def apply_options(self, options: ModelOptions) -> Self:
        return replace(
            self,
            size=options.input_size or self.size,
            normalization=scale_normalization(options.mean, options.std)
            if options.mean and options.std
            else self.normalization,
            channels=options.channels or self.channels,
        )


class Preprocessor(nn.Module):
    mean: Tensor
    std: Tensor
    luma_weights: Tensor

    def __init__(self, input_format: InputFormat) -> None:
        super().__init__()
        self.input_format = input_format
        mean, std = input_format.normalization or UNIT_RANGE
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values[: input_format.channel_count]).float().view(1, -1, 1, 1))
        self.register_buffer("luma_weights", torch.tensor(LUMA_WEIGHTS).view(1, 3, 1, 1))

    def forward(self, frames: Tensor) -> Tensor:
        images = self._resize(crop_center(frames))
        if self.input_format.channels == "bgr":
            images = images.flip(1)
        elif self.input_format.channels == "grey":
            images = (images * self.luma_weights).sum(dim=1, keepdim=True)
        return ((images - self.mean) / self.std).contiguous()

    def _resize(self, frames: Tensor) -> Tensor:
        size, mode = self.input_format.size, self.input_format.interpolation
        if frames.shape[-2:] == size:
            return frames
        if mode == "nearest":
            return F.interpolate(frames, size, mode="nearest-exact")
        if mode == "bilinear":
            return (
                resize_batch(frames, size[0])
                if size[0] == size[1]
                else F.interpolate(frames, size, mode=mode, antialias=True)
            )
        return F.interpolate(frames, size, mode="bicubic", antialias=True).clamp(0, 1)  # As Pillow does.


def scale_normalization(mean: Sequence[float], std: Sequence[float]) -> Normalization:
    """Convert a mean and std in grey levels to the range 0 to 1. Others are returned as they are."""
    if max(*mean, *std) > 1:
        return [value / 255 for value in mean], [value / 255 for value in std]
    return mean, std


def infer_normalization(
    get_first_layer_input: Callable[[float], Tensor | None], declared: Normalization | None
) -> Normalization | None:
    """Return the normalisation that a network needs before its own, or None if it has none and declares none.

    `get_first_layer_input` returns what reaches the first learned layer when every input value equals its argument.
    """
    responses = [get_first_layer_input(value) for value in (0.0, 1.0, -1.0)]
    medians = [float(response.float().median()) for response in responses if response is not None]
    if len(medians) < len(responses):
        return declared
    offset, gain, is_clamped = medians[0], medians[1] - medians[0], medians[2] == medians[0]
    if declared:
        # A module that normalises its own input often has attributes called `mean` and `std` for that purpose.
        declared_offset = float((-torch.tensor(declared[0]) / torch.tensor(declared[1])).median())
        if not abs(offset - declared_offset) < IDENTITY_TOLERANCE * abs(declared_offset):
            return declared
    if 0 < gain < MAX_BYTE_GAIN or (offset < MAX_BYTE_OFFSET and gain < 1 + IDENTITY_TOLERANCE):
        return BYTE_RANGE
    if abs(gain - 1) < IDENTITY_TOLERANCE and abs(offset) < IDENTITY_TOLERANCE and not is_clamped:
        return None
    if 0 < gain < MAX_RENORMALIZING_GAIN and abs(offset) < MAX_RENORMALIZING_OFFSET:
        return IMAGENET_MEAN, IMAGENET_STD
    return UNIT_RANGE
