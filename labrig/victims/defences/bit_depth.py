"""Bit-depth reduction. The strength is the number of bits that each channel keeps."""

from torch import Tensor

from labrig.victims.defences.base import Defence


class BitDepthReduction(Defence):
    default_strength = 4
    strength_range = (1, 7)

    def transform_frames(self, frames: Tensor) -> Tensor:
        max_level = 2 ** round(self.strength) - 1
        return (frames * max_level).round() / max_level
