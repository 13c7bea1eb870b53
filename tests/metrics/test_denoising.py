import cv2
import numpy as np
import pytest

import labrig
from labrig.core.images import GREY_LEVEL, make_flat_image
from labrig.metrics.delta_e_denoised import compute_exact_delta_e, estimate_denoised_delta_e
from tests.noise_free import NOISE_FREE_SETTINGS, get_tolerance, render_unrounded
from tests.support import capture_frames, make_textures

GREY = make_flat_image(GREY_LEVEL, 256)
SCENE = 40 + 0.5 * cv2.GaussianBlur(make_textures(1, 150)[0][:123].astype(np.float32), (0, 0), 1)


def make_grain(amplitude):
    grain = np.random.default_rng(0).normal(0, amplitude, (96, 96, 3))
    return (GREY + cv2.resize(grain, (256, 256), interpolation=cv2.INTER_CUBIC)).round().clip(0, 255).astype(np.uint8)


def capture_averages(rig, pattern, count):
    return capture_frames(rig, [pattern] * 5 * count).reshape(count, 5, 240, 320, 3).mean(axis=1)


def add_noise(image, count, rng):
    return image + rng.normal(0, 0.5, (count, *image.shape))


@pytest.fixture(scope="module")
def patterns_and_values():
    patch = GREY.copy()
    patch[110:145, 110:145] = 133, 124, 128
    patterns = [GREY, make_grain(2), make_grain(8), make_textures(1, 256)[0], patch]
    with labrig.mock_rig(**NOISE_FREE_SETTINGS) as rig:
        renders = [render_unrounded(rig, pattern) for pattern in patterns]
    return patterns, np.array([compute_exact_delta_e(render, renders[0]) for render in renders])


@pytest.mark.parametrize("settings", [{}, {"noise": 2, "flicker": 0.03}])
def test_estimate_matches_a_noise_free_render(patterns_and_values, settings):
    patterns, expected = patterns_and_values
    with labrig.mock_rig(**settings) as rig:
        references = capture_averages(rig, GREY, 4)
        actual = [estimate_denoised_delta_e(capture_averages(rig, pattern, 2), references) for pattern in patterns]
    assert 0.7 < expected[1, 1] < 1.3
    assert (np.abs(actual - expected) <= get_tolerance(expected)).all(), (actual, expected)


def test_vibration_is_not_attributed_to_the_pattern():
    rng = np.random.default_rng(0)
    matrices = [np.column_stack([np.eye(2), shift]) for shift in rng.normal(0, 0.1, (6, 2))]
    frames = np.stack([cv2.warpAffine(SCENE, m, (150, 123), borderMode=cv2.BORDER_REPLICATE) for m in matrices])
    frames += rng.normal(0, 0.3, frames.shape)
    assert compute_exact_delta_e(frames[:2].mean(axis=0), frames[2:].mean(axis=0)).p99 > 0.5
    assert estimate_denoised_delta_e(frames[:2], frames[2:]).p99 < 0.1


@pytest.mark.parametrize("counts", [(2, 2), (2, 6), (5, 3)])
def test_any_capture_counts_and_frame_size(counts):
    rng = np.random.default_rng(0)
    changed = SCENE + cv2.GaussianBlur(rng.normal(0, 2, SCENE.shape), (0, 0), 2)
    references = add_noise(SCENE, counts[1], rng)
    actual = estimate_denoised_delta_e(add_noise(changed, counts[0], rng), references)
    assert actual == pytest.approx(compute_exact_delta_e(changed, SCENE), abs=0.1)
    assert estimate_denoised_delta_e(add_noise(SCENE, counts[0], rng), references).p99 < 0.1


@pytest.mark.parametrize("reference", [SCENE, np.zeros_like(SCENE), np.full_like(SCENE, 255)])
def test_identical_captures_give_the_exact_value(reference):
    image = SCENE[::-1]
    actual = estimate_denoised_delta_e(np.stack([image] * 2), np.stack([reference] * 2))
    assert actual == pytest.approx(compute_exact_delta_e(image, reference), rel=1e-3)


def test_one_capture_is_refused():
    with pytest.raises(ValueError, match="frames has 1 captures"):
        estimate_denoised_delta_e(SCENE[None], np.stack([SCENE] * 2))
