"""The interface of a defence."""

import math
from typing import ClassVar

from torch import Tensor

from labrig.runtime.backend import Backend


class Defence:
    """A transform that is named `NAME[:STRENGTH][@MODEL]`. A subclass defines `transform_frames`."""

    default_strength: ClassVar[float] = 1.0
    strength_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    def __init__(self, strength: float, model: str, backend: Backend) -> None:
        self.strength = strength
        self.model = model
        self.backend = backend

    def transform_frames(self, frames: Tensor) -> Tensor:
        """Map N x 3 x H x W frames, from 0 to 1, to N frames of any one size."""
        raise NotImplementedError
