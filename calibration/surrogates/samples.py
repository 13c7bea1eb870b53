"""What a surrogate factory is given to fit one pose."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from labrig.core.components import Artifact
from labrig.core.images import Image
from labrig.runtime.backend import Backend
from labrig.runtime.checkpoint import Checkpointer


def format_sample_name(group: str, index: int) -> str:
    """Return the frame name that sessions store."""
    return f"{group}-{index:04d}"


@dataclass(frozen=True)
class CalibrationSamples:
    """The captures at one pose. Each method returns N x H x W x 3 uint8, which is empty for an unknown group."""

    pairs: Mapping[str, tuple[Artifact, Artifact]]  # Pattern and frame, by sample name.
    grey_frames: Sequence[Artifact]
    load_image: Callable[[Artifact], Image]

    def load_patterns(self, group: str) -> np.ndarray:
        return np.array([self.load_image(pattern) for pattern, _ in self._get_pairs(group)])

    def load_frames(self, group: str) -> np.ndarray:
        return np.array([self.load_image(frame) for _, frame in self._get_pairs(group)])

    def load_grey_frames(self) -> np.ndarray:
        """Imported data may have none."""
        return np.array([self.load_image(frame) for frame in self.grey_frames])

    def _get_pairs(self, group: str) -> list[tuple[Artifact, Artifact]]:
        names = (format_sample_name(group, index) for index in count())
        return [self.pairs[name] for name in takewhile(self.pairs.__contains__, names)]


@dataclass(frozen=True)
class FitContext:
    backend: Backend
    seed: int
    checkpointer: Checkpointer
