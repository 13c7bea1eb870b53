"""anypose's budgets, measured from captured frames, and its models of ΔE and of unsampled views."""

from statistics import fmean

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import labrig
from labrig.attacks.anypose.metric import apply_pixel_matrices, compute_camera_metric
from labrig.attacks.anypose.views import create_extrapolated_grids
from labrig.metrics.delta_e import compute_ciede2000, convert_to_lab
from labrig.runtime.tensors import crop_center, to_tensor
from tests.support import TINY_CLASSIFIER, run_tiny_session

POSES = [labrig.Pose(angle) for angle in (0, 15, 30)]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    plan = {"methods": "anypose", "classifiers": TINY_CLASSIFIER, "targets": [2], "poses": POSES, "scoring_poses": [45]}
    with labrig.mock_rig() as rig:
        return labrig.run_session(rig, {**plan, "anypose": {"steps": 24, "rounds": 0}}, tmp_path_factory.mktemp("p99"))


def get_mean(session, column, **filters):
    cells = [row for row in session.results if row.method == "anypose" and row.pose_seen]
    return fmean(getattr(row, column) for row in cells if filters.items() <= vars(row).items())


@pytest.mark.parametrize(("target", "limit"), [(None, 1.3), (2, 2.6)])
def test_default_budget_limits_the_captured_peak(session, target, limit):
    assert 0.8 * limit < get_mean(session, "delta_e_p99", target=target) < 1.08 * limit


def test_denoised_budget_limits_the_captured_mean_and_names_its_variant(tmp_path):
    session = run_tiny_session(tmp_path, methods="anypose", anypose={"steps": 16, "delta_e_denoised": [0.7, 1.2]})
    for target, limit in ((None, 0.7), (2, 1.2)):
        assert get_mean(session, "delta_e_denoised", target=target) == pytest.approx(limit, rel=0.2)
    assert {row.variant for row in session.results if row.method == "anypose"} == {"delta_e_denoised 0.7/1.2"}


@pytest.mark.parametrize("other", [{"budget": 2.1}, {"above_floor": 0.5}, {"delta_e_denoised": 1}])
def test_two_budgets_are_refused(other):
    with pytest.raises(labrig.InputError, match="budgets on different measures"):
        labrig.load_plan(anypose={"delta_e_p99": 2, **other})


def test_camera_metric_approximates_ciede2000():
    generator = torch.Generator().manual_seed(0)
    grey_frame = 0.1 + 0.8 * torch.rand(1, 3, 40, 40, generator=generator)
    change = 2 / 255 * torch.randn(grey_frame.shape, generator=generator)
    approximate = (apply_pixel_matrices(compute_camera_metric(grey_frame), change) * change).sum(dim=1).sqrt()
    exact = compute_ciede2000(convert_to_lab(grey_frame + change), convert_to_lab(grey_frame))
    assert (approximate / exact - 1).abs().quantile(0.95) < 0.1


def test_extrapolated_view_predicts_where_the_pattern_lands(session):
    pose_models = [session.load_surrogate(pose) for pose in POSES]
    grid = create_extrapolated_grids(pose_models, POSES, 15)[POSES.index(labrig.Pose(30))][-1]
    (cell,) = (row for row in session.results if (row.method, row.target, row.angle_deg) == ("anypose", 2, 45))
    captured = to_tensor(session.image(cell.frame)) - to_tensor(session.image(cell.reference))
    sampled = pose_models[-1].predict_change(to_tensor(session.image(cell.pattern)))

    def correlate(change):
        return np.corrcoef(crop_center(change).flatten(), crop_center(captured).flatten())[0, 1]

    assert correlate(F.grid_sample(sampled, grid, align_corners=False)) > correlate(sampled) + 0.2


def test_pose_margin_needs_two_angles(tmp_path):
    with pytest.raises(labrig.InputError, match="two sampled angles"):
        run_tiny_session(tmp_path, methods="anypose", poses=[0], anypose={"pose_margin_deg": 10})
