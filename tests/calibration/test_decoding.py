import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labrig.calibration.decoding import PositionPrior, compute_direct_light_mask, decode_fringes
from labrig.calibration.matching import match_patterns
from labrig.calibration.patterns import FringeSet, make_fringes, make_phase_offsets
from labrig.core.errors import InputError
from tests.calibration.gray_code import decode_gray_codes
from tests.support import DATA_DIRECTORY, capture_frames, make_textures, needs_data, open_small_rig

SIZE = 256
REAL_PROJECTOR_SIZE, GRAY_CELL_PX = np.array([1920, 1080]), 100

seeds = st.integers(0, 1000)
even_offsets = st.integers(3, 9).map(make_phase_offsets)
uneven_offsets = st.lists(st.floats(-20, 20), min_size=3, max_size=5).map(
    lambda errors: tuple(360 * step / len(errors) + error - 77 for step, error in enumerate(errors))
)
phase_offsets = even_offsets | uneven_offsets


def sample_fringes(fringes, seed):
    """Return noisy frames of 12 x 12 random pattern pixels, and those pixels' positions."""
    rng = np.random.default_rng(seed)
    y, x = rng.integers(0, SIZE, (2, 12, 12))
    frames = 20 + 0.7 * np.stack(make_fringes(SIZE, fringes))[:, y, x]
    return (frames + rng.normal(0, 0.5, frames.shape)).round().astype(np.uint8), (np.dstack([x, y]) + 0.5) / SIZE


def assert_decoded(actual, expected_position):
    assert actual.confidence.min() > 0.5
    assert np.abs(actual.position - expected_position).max() < 0.3 / SIZE


@given(st.integers(0, 1000), st.floats(0.3, 0.9), st.floats(0.7, 1.4))
def test_fringes_decode_to_each_lit_pixels_position(seed, albedo, gamma):
    rng = np.random.default_rng(seed)
    y, x = rng.integers(0, 256, (2, 8, 8))
    frames = 10 + 240 * albedo * (np.stack(make_fringes(256))[:, y, x] / 255) ** gamma
    frames[:, 0] = 10
    actual = decode_fringes((frames + rng.normal(0, 0.5, frames.shape)).round().astype(np.uint8))
    assert not actual.confidence[0].any() and actual.confidence[1:].all()
    assert np.abs(actual.position * 256 - 0.5 - np.dstack([x, y]))[1:].max() < 0.3


@given(seeds, phase_offsets, st.floats(1.05, 2), st.lists(st.floats(4, 6), min_size=2, max_size=2), st.randoms())
def test_any_offsets_and_nested_periods_decode_in_any_order(seed, offsets, longest_period, ratios, random):
    periods = (longest_period / np.cumprod([1, *ratios])).tolist()
    fringes = FringeSet(tuple(random.sample(periods, 3)), offsets, y_periods=(1.1, 0.1))
    frames, expected = sample_fringes(fringes, seed)
    assert_decoded(decode_fringes(frames, fringes), expected)


@given(seeds, phase_offsets, st.sampled_from([(7, 8), (9, 11), (13, 16), (70, 64, 59)]), st.floats(1.05, 1.3))
def test_short_periods_unwrap_from_their_beat(seed, offsets, cycle_counts, beat_period):
    fringes = FringeSet(tuple(beat_period / count for count in cycle_counts), offsets)
    frames, expected = sample_fringes(fringes, seed)
    assert_decoded(decode_fringes(frames, fringes), expected)


@given(seeds, phase_offsets, st.floats(0.03, 0.1))
def test_one_short_period_unwraps_from_a_prior(seed, offsets, period):
    fringes = FringeSet((period,), offsets)
    frames, expected = sample_fringes(fringes, seed)
    errors = np.random.default_rng(seed).uniform(-0.1, 0.1, expected.shape) * period
    assert_decoded(decode_fringes(frames, fringes, PositionPrior(expected + errors, period / 4)), expected)


@given(seeds)
def test_period_of_one_side_has_no_confidence_where_its_ends_meet(seed):
    fringes = FringeSet((1, 1 / 8, 1 / 32))
    frames, expected = sample_fringes(fringes, seed)
    actual = decode_fringes(frames, fringes)
    assert np.abs(actual.position - expected)[actual.confidence > 0].max() < 0.3 / SIZE
    assert actual.confidence[(np.abs(expected - 0.5) < 0.48).all(axis=2)].all()


def test_beat_has_no_confidence_if_one_period_is_blurred_away():
    fringes = FringeSet((1.1 / 7, 1.1 / 8))
    frames, _ = sample_fringes(fringes, seed=0)
    frames[4:8] = 100
    assert not decode_fringes(frames, fringes).confidence.any()


@pytest.mark.parametrize(
    ("keys", "frame_count", "message"),
    [
        ({"periods": (0.1, 0.15)}, 16, "repeat every 0.3 "),
        ({"periods": (0.5,)}, 8, "max_error is at most 0.25"),
        ({"periods": ()}, 0, "periods: "),
        ({"y_periods": (1.2, -1)}, 20, "periods: "),
        ({"phase_offsets_deg": (0, 180, 360)}, 18, "phase_offsets_deg: "),
        ({}, 23, "24 frames, not 23"),
    ],
)
def test_undecodable_fringes_are_refused(keys, frame_count, message):
    with pytest.raises(InputError, match=message):
        decode_fringes(np.zeros((frame_count, 4, 4, 3), np.uint8), FringeSet(**keys))


@needs_data
def test_real_fringes_agree_with_their_gray_code():
    paths = sorted((DATA_DIRECTORY / "fringes").glob("*.png"))
    frames = np.stack([cv2.imread(path, cv2.IMREAD_GRAYSCALE) for path in paths])
    cells, has_code = decode_gray_codes(frames[12:30], 20, 11)
    x_periods, y_periods = ((200 / 3 / side, 100 / side) for side in REAL_PROJECTOR_SIZE)
    # The prior spans the whole beat, which is two cells, so it does not decide which cell the fringes give.
    cell_size = GRAY_CELL_PX / REAL_PROJECTOR_SIZE
    prior = PositionPrior((cells + 0.5) * cell_size, tuple(cell_size))
    actual = decode_fringes(frames[:12], FringeSet(x_periods, (-120, 0, 120), y_periods), prior)

    position_px, is_reliable = actual.position * REAL_PROJECTOR_SIZE, has_code & (actual.confidence > 0.5)
    assert is_reliable.sum() > 0.85 * has_code.sum()
    assert (position_px // GRAY_CELL_PX == cells).all(axis=2)[is_reliable].mean() > 0.98
    is_shadow = frames[30].astype(int) - frames[31] < 3
    assert (actual.confidence[is_shadow] > 0).mean() < 0.001
    for axis, (before, after) in enumerate([(np.s_[:, :-1], np.s_[:, 1:]), (np.s_[:-1], np.s_[1:])]):
        is_edge = is_reliable[before] & is_reliable[after] & (np.abs(cells[after] - cells[before])[..., axis] == 1)
        edge_px = GRAY_CELL_PX * np.maximum(cells[before], cells[after])
        errors_px = np.abs((position_px[before] + position_px[after]) / 2 - edge_px)[is_edge, axis]
        assert len(errors_px) > 3000 and np.median(errors_px) < 0.6 and np.percentile(errors_px, 90) < 3


def test_pattern_matching_agrees_with_fringes_unless_patterns_are_too_few():
    patterns_shown = np.stack(make_textures(48, 256))
    with open_small_rig() as rig:
        frames, expected = capture_frames(rig, patterns_shown), decode_fringes(capture_frames(rig, make_fringes(256)))
    lit, is_reliable = compute_direct_light_mask(frames), expected.confidence > 0.5
    actual = match_patterns(patterns_shown, frames, lit, torch.device("cpu"))
    errors = np.linalg.norm(actual.position - expected.position, axis=2)[is_reliable & (actual.confidence > 0)]
    assert len(errors) > 0.6 * is_reliable.sum() and np.median(errors) < 1 / 256
    assert match_patterns(patterns_shown[:2], frames[:2], lit, torch.device("cpu")) is None
