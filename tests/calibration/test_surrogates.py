import numpy as np
import pytest

import labrig
from labrig.calibration.decoding import compute_direct_light_mask, decode_fringes
from labrig.calibration.patterns import make_fringes, make_texture, make_training_pattern
from labrig.calibration.registration import register_frames
from labrig.calibration.surrogates.evaluation import evaluate_surrogate
from labrig.calibration.surrogates.pcnet.settings import PCNetSettings
from labrig.calibration.surrogates.pcnet.training import PCNetTrainer, TrainingData
from labrig.core.images import make_flat_image
from labrig.runtime.checkpoint import NullCheckpointer
from tests.support import capture_frames, open_small_rig

GREY = make_flat_image(128, 256)
TEST_PATTERNS = np.stack([make_texture(256, seed) for seed in range(50, 53)])


@pytest.mark.parametrize(
    ("warp_from", "crop", "step_count"), [("fringes", 32, 200), pytest.param("mask", 0, 300, marks=pytest.mark.slow)]
)
def test_pcnet_training_improves_psnr(backend, warp_from, crop, step_count):
    patterns_shown = np.stack([make_training_pattern(256, seed) for seed in range(24)])
    with open_small_rig() as rig:
        frames, test, fringes, (scene,) = (
            capture_frames(rig, group) for group in (patterns_shown, TEST_PATTERNS, make_fringes(256), [GREY])
        )
    start = decode_fringes(fringes) if warp_from == "fringes" else None

    def train_and_evaluate(steps):
        settings = PCNetSettings(steps=steps, crop=crop, width=8, batch=6)
        model = PCNetTrainer(
            TrainingData(patterns_shown, frames, scene, compute_direct_light_mask(fringes), start), settings, backend, 0
        ).train(NullCheckpointer())
        return evaluate_surrogate(model, TEST_PATTERNS, test, backend.device).psnr

    assert train_and_evaluate(step_count) > train_and_evaluate(1) + 3


def test_registration_tolerates_stage_error_but_not_a_move():
    with labrig.mock_rig() as rig:
        (reference,) = capture_frames(rig, [GREY])
        actual = {}
        for angle in (0.3, 3):
            rig.bench.set_pose(labrig.Pose(angle))
            actual[angle] = register_frames(capture_frames(rig, [GREY])[0], reference)
    assert actual[0.3].matches and not actual[3].matches
    displaced = reference.copy()
    displaced[40:200, 80:240] = reference[40:200, 85:245]
    assert not register_frames(displaced, reference).matches
    assert not register_frames((reference * 0.9).astype(np.uint8), reference).matches
    assert register_frames(np.roll(reference, 4, axis=1), reference).shift_px == pytest.approx(4, abs=0.3)
