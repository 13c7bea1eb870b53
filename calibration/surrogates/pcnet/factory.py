"""PCNet's calibration patterns and entry points."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
lazy from torch import Tensor

from labrig.calibration.decoding import Correspondence, compute_direct_light_mask, decode_fringes
from labrig.calibration.patterns import FRINGE_COUNT, make_checkerboards, make_fringes, make_training_pattern
from labrig.calibration.surrogates.base import TEST_GROUP, SurrogateFactory
from labrig.calibration.surrogates.pcnet.settings import PCNetSettings
from labrig.core.components import InputImage
from labrig.core.errors import InputError
from labrig.core.image_files import list_images, read_image
from labrig.core.images import Image, crop_and_resize, make_flat_image
from labrig.core.progress import Step
lazy from labrig.calibration.matching import match_patterns
lazy from labrig.calibration.surrogates.pcnet.model import PCNet
lazy from labrig.calibration.surrogates.pcnet.training import PCNetTrainer, TrainingData
lazy from labrig.calibration.surrogates.samples import CalibrationSamples, FitContext
lazy from labrig.runtime.backend import Backend

FLAT_GROUP, CHECKER_GROUP, FRINGE_GROUP, TRAIN_GROUP = "flat", "checker", "fringe", "train"
INPUT_GROUP = "patterns"
FIRST_TEXTURE_SEED = 1000  # Above the light model's seeds.
MIN_INPUT_PATTERN_COUNT = 5
MASK_FRAME_COUNT = 32
STEP_OVERHEAD_S, FULL_FRAME_S, FULL_FRAME_PIXELS, FULL_WIDTH, MODEL_BYTES = 0.03, 0.07, 320 * 240, 32, 7_000_000


class PCNetFactory(SurrogateFactory):
    name = "pcnet"
    task_topic = "train PCNet"
    Settings = PCNetSettings
    settings: PCNetSettings
    presets = {
        "smoke": {"train": 24, "test": 4, "steps": 60, "width": 8},
        "paper": {"train": 500, "test": 200, "steps": 2000, "batch": 24, "crop": 0, "width": 32, "warp_from": "mask"},
    }
    min_psnr_db = 28.0
    poor_fit_advice = "If there is none, raise pcnet.steps."

    def read_inputs(self, labels: Sequence[str]) -> Iterator[InputImage]:
        if not self.settings.patterns:
            return
        paths = list_images(Path(self.settings.patterns))[: self.settings.train + self.settings.test]
        if len(paths) < MIN_INPUT_PATTERN_COUNT:
            raise InputError(
                f"pcnet.patterns: {self.settings.patterns} has {len(paths)} images. "
                f"Give at least {MIN_INPUT_PATTERN_COUNT}, or remove the key."
            )
        size = self.scope.pattern_size
        yield from (InputImage(INPUT_GROUP, crop_and_resize(read_image(path), size, size)) for path in paths)

    def make_patterns(self) -> dict[str, list[Image]]:
        size, texture_count = self.scope.pattern_size, self.settings.train + self.settings.test
        textures = [stored.load_image() for stored in self.scope.inputs.get(INPUT_GROUP, ())]
        textures = textures or [make_training_pattern(size, FIRST_TEXTURE_SEED + i) for i in range(texture_count)]
        test_count = max(1, len(textures) * self.settings.test // texture_count)
        return {
            FLAT_GROUP: [make_flat_image(level, size) for level in (0, 255)],
            CHECKER_GROUP: make_checkerboards(size),
            FRINGE_GROUP: make_fringes(size) if self.settings.warp_from == "fringes" else [],
            TRAIN_GROUP: textures[:-test_count],
            TEST_GROUP: textures[-test_count:],
        }

    def count_patterns(self) -> int:
        fringe_count = FRINGE_COUNT if self.settings.warp_from == "fringes" else 0
        return self.settings.train + self.settings.test + fringe_count + 4

    def fit_model(self, samples: CalibrationSamples, context: FitContext) -> PCNet:
        patterns, frames = samples.load_patterns(TRAIN_GROUP), samples.load_frames(TRAIN_GROUP)
        fringe_frames, grey_frames = samples.load_frames(FRINGE_GROUP), samples.load_grey_frames()
        # The fringes also light the edges of the squares, which stay dark in both checkerboards.
        mask_frames = [*samples.load_frames(CHECKER_GROUP), *fringe_frames] or frames[:MASK_FRAME_COUNT]
        mask = compute_direct_light_mask(np.asarray(mask_frames))
        correspondence: Correspondence | None = None
        if self.settings.warp_from == "patterns":
            correspondence = match_patterns(patterns, frames, mask, context.backend.device)
        elif len(fringe_frames):
            correspondence = decode_fringes(fringe_frames)
        scene = grey_frames[0] if len(grey_frames) else frames.mean(axis=0).round().astype(np.uint8)
        data = TrainingData(patterns, frames, scene, mask, correspondence)
        return PCNetTrainer(data, self.settings, context.backend, context.seed).train(context.checkpointer)

    def load_model(self, state: Mapping[str, Tensor], backend: Backend) -> PCNet:
        height, width = state["confidence"].shape
        model = PCNet(height, width, self.settings.width, backend)
        model.load_state_dict(state)
        return model

    def estimate_fit(self) -> Step:
        relative_area = self.settings.crop**2 / FULL_FRAME_PIXELS or 1
        image_s = FULL_FRAME_S * relative_area * (self.settings.width / FULL_WIDTH) ** 2
        seconds = self.settings.steps * (STEP_OVERHEAD_S + self.settings.batch * image_s)
        return Step(self.task_topic, "train PCNet", seconds, byte_count=MODEL_BYTES)
