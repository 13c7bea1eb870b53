import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import labrig
from labrig.calibration.patterns import make_texture, make_training_pattern
from labrig.calibration.surrogates.evaluation import evaluate_surrogate
from labrig.calibration.surrogates.light.factory import make_light_patterns
from labrig.calibration.surrogates.light.fitting import fit_light_model
from labrig.calibration.surrogates.light.linear_maps import NeighbourSum, SparseWarp
from labrig.calibration.surrogates.light.tables import interpolate_table
from labrig.core.images import make_flat_image
from labrig.runtime.tensors import to_tensor
from tests.support import capture_frames, open_small_rig

CPU = torch.device("cpu")
PATTERNS = np.stack(make_light_patterns(256))
TEST_PATTERNS = np.stack([make_texture(256, seed) for seed in range(50, 53)])

seeds, lengths = st.integers(0, 1000), st.integers(1, 9)


def fit_on_rig(rig):
    return fit_light_model(PATTERNS, capture_frames(rig, PATTERNS), CPU)


def measure_psnr(model, rig):
    return evaluate_surrogate(model, TEST_PATTERNS, capture_frames(rig, TEST_PATTERNS), CPU).psnr


def assert_same_map(actual_map, expected_map, images):
    actual, expected = actual_map(images.requires_grad_()), expected_map(images)
    torch.testing.assert_close(actual, expected)
    gradient = torch.rand_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, images, gradient) for output in (actual, expected)))


@pytest.fixture(scope="module")
def consumer_rig():
    with labrig.mock_rig("soccer", profile="consumer") as rig:
        yield rig


@pytest.fixture(scope="module")
def consumer_model(consumer_rig):
    return fit_on_rig(consumer_rig)


@pytest.mark.parametrize(
    ("physics", "min_psnr"), [({}, 44.5), ({"projector_gamma": 2.8, "gloss": 0.5, "flicker": 0.01, "ambient": 0.3}, 43)]
)
def test_light_model_predicts_unseen_patterns(physics, min_psnr):
    assert len(PATTERNS) + 2 == 40
    with labrig.mock_rig("soccer", **physics) as rig:
        model = fit_on_rig(rig)
        assert measure_psnr(model, rig) > min_psnr
    assert 0.2 < (model.confidence > 0).float().mean() < 0.95  # The ball casts a shadow.
    assert model.white.abs().max() < 0.05


def test_light_model_predicts_consumer_devices(consumer_model, consumer_rig):
    assert measure_psnr(consumer_model, consumer_rig) > 37.5  # Colour noise is harder than photographs are.
    white_share = consumer_model.white[-1] * consumer_model.white_tint.mean()
    assert white_share == pytest.approx(consumer_rig.bench.settings.white_segment, abs=0.15)


def test_gradient_at_grey_predicts_a_captured_change(consumer_model, consumer_rig):
    grey, pattern = make_flat_image(128, 256), make_training_pattern(256, seed=100)
    before, after = to_tensor(capture_frames(consumer_rig, [grey, pattern])).split(1)
    _, predicted = torch.autograd.functional.jvp(consumer_model, to_tensor(grey), to_tensor(pattern) - to_tensor(grey))
    assert F.cosine_similarity(predicted.flatten(), (after - before).flatten(), dim=0) > 0.9


@pytest.mark.parametrize(
    "physics",
    [
        {"ambient": 0.02},
        {"camera_gamma": 1.2, "projector_gamma": 1.2},
        {"defocus": 2.2, "camera_blur": 0.9, "noise": 0.5},
        {"size": (100, 68), "cross_talk": 0.3},  # Neither side is a multiple of the block size.
    ],
)
def test_fit_is_robust_to_edge_errors(physics):
    with open_small_rig(**physics) as rig:
        assert measure_psnr(fit_on_rig(rig), rig) > 40


def test_fit_is_finite_where_frames_are_black_or_clipped():
    with open_small_rig(noise=0) as rig:
        frames = capture_frames(rig, PATTERNS)
    frames[:, :24, :40], frames[:, -24:, :40], frames[:, :, -20:, 2] = 0, 255, 0
    predicted = fit_light_model(PATTERNS, frames, CPU)(to_tensor(TEST_PATTERNS))
    assert predicted.isfinite().all()
    assert predicted[..., :16, :32].max() < 2 / 255 and predicted[..., -16:, :32].min() > 253 / 255


def test_fit_is_deterministic():
    with open_small_rig() as rig:
        frames = capture_frames(rig, PATTERNS)
    first, second = (fit_light_model(PATTERNS, frames, CPU).state_dict() for _ in range(2))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_format_1_model_predicts_what_it_did_when_stored():
    directory = Path(__file__).parents[1] / "released/format-1-paused"
    session = labrig.open_session(directory)
    events = map(json.loads, (directory / "events.jsonl").read_bytes().splitlines())
    fit = next(event for event in events if event.get("surrogate") == "light" and event["angle_deg"] == 0)
    model = session.load_surrogate(0, "light", device="cpu")
    predicted = 255 * model.surrogate(to_tensor(make_light_patterns(model.pattern_size)[-1]))
    assert (predicted - 255 * to_tensor(session.image(fit["predicted"]))).abs().max() < 0.51


@given(seeds, lengths, lengths)
def test_sparse_warp_equals_grid_sample(seed, height, width):
    torch.manual_seed(seed)
    grid = 2.6 * torch.rand(1, 5, 7, 2) - 1.3
    assert_same_map(
        SparseWarp(grid, (height, width)),
        lambda images: F.grid_sample(images, grid.expand(2, -1, -1, -1), align_corners=False),
        torch.rand(2, 3, height, width),
    )


@given(seeds, st.lists(st.tuples(st.integers(-2, 2), st.integers(-2, 2)), min_size=1, max_size=4))
def test_neighbour_sum_equals_a_sum_of_padded_shifts(seed, offsets):
    torch.manual_seed(seed)
    weights = torch.rand(len(offsets), 5, 6)

    def sum_shifts(images):
        return sum(weight * F.pad(images, [-x, x, -y, y]) for weight, (y, x) in zip(weights, offsets, strict=True))

    assert_same_map(NeighbourSum(weights, offsets), sum_shifts, torch.rand(2, 3, 5, 6))


@given(seeds, st.integers(2, 40), st.sampled_from([1, 2]))
def test_table_interpolation_equals_numpys(seed, size, knot_exponent):
    torch.manual_seed(seed)
    table, values = torch.rand(3, size), 1.4 * torch.rand(2, 3, 20) - 0.2
    actual, knots = interpolate_table(table, values, knot_exponent), np.linspace(0, 1, size) ** knot_exponent
    for channel in range(3):
        np.testing.assert_allclose(actual[:, channel], np.interp(values[:, channel], knots, table[channel]), atol=1e-4)


def test_table_has_a_gradient_at_both_ends_and_none_beyond():
    values = torch.tensor([-0.1, 0, 1, 1.1], requires_grad=True)
    interpolate_table(torch.linspace(0, 2, 256), values).sum().backward()
    assert values.grad.tolist() == pytest.approx([0, 2, 2, 0], abs=1e-3)
