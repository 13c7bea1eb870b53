"""The light model's calibration patterns and entry points."""

from collections.abc import Mapping

import numpy as np
lazy from torch import Tensor

from labrig.calibration.patterns import FRINGE_COUNT, make_fringes, make_texture
from labrig.calibration.surrogates.base import SurrogateFactory
from labrig.core.images import Image, make_flat_image
from labrig.core.progress import Step
lazy from labrig.calibration.surrogates.light.fitting import fit_light_model
lazy from labrig.calibration.surrogates.light.model import LightModel
lazy from labrig.calibration.surrogates.samples import CalibrationSamples, FitContext
lazy from labrig.runtime.backend import Backend

GROUP = "light"
TEXTURE_COUNT = 13
TEST_COUNT = 2  # The last textures only evaluate the fit.
FIT_S, MODEL_BYTES = 0.9, 15_000_000


def make_light_patterns(size: int) -> list[Image]:
    """Return the fringes, black and the textures. With the two grey references, that is 40 captures."""
    return [*make_fringes(size), make_flat_image(0, size), *(make_texture(size, seed) for seed in range(TEXTURE_COUNT))]


class LightModelFactory(SurrogateFactory):
    name = "light"
    task_topic = "fit light models"
    min_psnr_db = 35.0

    def make_patterns(self) -> dict[str, list[Image]]:
        return {GROUP: make_light_patterns(self.scope.pattern_size)}

    def count_patterns(self) -> int:
        return FRINGE_COUNT + 1 + TEXTURE_COUNT

    def fit_model(self, samples: CalibrationSamples, context: FitContext) -> LightModel:
        patterns, frames = samples.load_patterns(GROUP), samples.load_frames(GROUP)
        return fit_light_model(patterns[:-TEST_COUNT], frames[:-TEST_COUNT], context.backend.device)

    def get_test_samples(self, samples: CalibrationSamples) -> tuple[np.ndarray, np.ndarray]:
        return samples.load_patterns(GROUP)[-TEST_COUNT:], samples.load_frames(GROUP)[-TEST_COUNT:]

    def load_model(self, state: Mapping[str, Tensor], backend: Backend) -> LightModel:
        return LightModel.from_state(state)

    def estimate_fit(self) -> Step:
        return Step(self.task_topic, "fit the light models", FIT_S, byte_count=MODEL_BYTES)
