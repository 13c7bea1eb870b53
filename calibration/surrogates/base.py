"""The interface of a kind of surrogate. Imports no torch, so that a plan is validated quickly."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
lazy from torch import Tensor, nn

from labrig.core.components import Component
from labrig.core.images import Image
from labrig.core.progress import Step
lazy from labrig.calibration.surrogates.samples import CalibrationSamples, FitContext
lazy from labrig.runtime.backend import Backend

TEST_GROUP = "test"


class SurrogateFactory(Component):
    """A subclass sets `name`, and defines `make_patterns`, `fit_model` and `load_model`."""

    min_psnr_db: ClassVar[float] = 30.0  # The session reports a fit that is worse on its test frames.
    poor_fit_advice: ClassVar[str] = ""

    @property
    def task_topic(self) -> str:
        """Identifies this factory's fits in stored sessions, and is hashed into their keys."""
        return f"fit {self.name}"

    def make_patterns(self) -> Mapping[str, Sequence[Image]]:
        """Return the 8-bit patterns to capture, by group name. The group `test` only evaluates the fit."""
        raise NotImplementedError

    def fit_model(self, samples: CalibrationSamples, context: FitContext) -> nn.Module:
        """Return a module that maps patterns to frames, both N x 3 x H x W from 0 to 1. Its state dict is stored."""
        raise NotImplementedError

    def load_model(self, state: Mapping[str, Tensor], backend: Backend) -> nn.Module:
        """Rebuild the module from its state dict."""
        raise NotImplementedError

    def get_test_samples(self, samples: CalibrationSamples) -> tuple[np.ndarray, np.ndarray]:
        """Return patterns and frames that `fit_model` did not use."""
        return samples.load_patterns(TEST_GROUP), samples.load_frames(TEST_GROUP)

    def get_settings_key(self) -> Any:
        return self.settings.dump_stored_values() or None

    def count_patterns(self) -> int:
        return sum(map(len, self.make_patterns().values()))

    def estimate_fit(self) -> Step:
        """Return the cost of fitting one pose."""
        return Step(self.task_topic, f"fit {self.name}", seconds=10, byte_count=10_000_000)
