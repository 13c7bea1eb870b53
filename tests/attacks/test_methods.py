"""What each attack achieves on a real network, judged from captured frames."""

import numpy as np
import pytest

import labrig
from labrig.sessions.reporting.statistics import compute_success_rate
from tests.support import write_images

BASE_PLAN = {"classifiers": ["resnet18"], "poses": [0, 30], "capaa": {"surrogate": "light", "iterations": 30}}


def run_plan(directory, **plan):
    with labrig.mock_rig() as rig:
        return labrig.run_session(rig, {**BASE_PLAN, **plan}, directory)


def filter_results(session, **expected):
    return [row for row in session.results if all(getattr(row, key) == value for key, value in expected.items())]


def get_excess_delta_e(results):
    return np.mean([result.delta_e - result.noise_floor for result in results])


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    capaa = {**BASE_PLAN["capaa"], "d_thr": [2, 3]}
    plan = {"methods": "capaa,spaa,anypose", "capaa": capaa, "scoring_poses": [15]}
    plan["anypose"] = {"steps": 40, "above_floor": 0.55}
    return run_plan(tmp_path_factory.mktemp("methods"), **plan)


@pytest.mark.parametrize("method", ["capaa", "spaa"])
def test_capaa_succeeds_at_its_pose_and_delta_e_rises_with_d_thr(session, method):
    first = {"method": method, "angle_deg": 0}
    assert compute_success_rate(filter_results(session, **first)) == 1
    low, high = (filter_results(session, **first, d_thr=d_thr, target=None)[0].delta_e for d_thr in (2, 3))
    assert 1.9 < low < high - 0.3


def test_anypose_succeeds_at_every_sampled_pose_within_budget(session):
    seen = filter_results(session, method="anypose", pose_seen=True)
    assert {row.angle_deg for row in seen} == {0, 30} and compute_success_rate(seen) == 1
    assert 0.45 < get_excess_delta_e(seen) < 0.57
    assert [row.success for row in filter_results(session, method="anypose", pose_seen=False, target=None)] == [True]


def test_grey_control_never_succeeds(session):
    assert compute_success_rate(filter_results(session, method="grey")) == 0
    assert abs(get_excess_delta_e(filter_results(session, method="grey"))) < 0.02


def test_scores_use_frames_that_no_optimisation_saw(session):
    used = {frame.path for frame in session.frames if frame.role != "score"}
    assert any(frame.role == "feedback" for frame in session.frames)
    assert not used & {path for row in session.results for path in (row.frame, row.reference)}


@pytest.mark.slow
def test_least_budget_uses_less_delta_e_than_the_default(tmp_path):
    results = filter_results(
        run_plan(tmp_path, methods="anypose", targets="none", anypose={"budget": "least", "steps": 40}),
        method="anypose",
    )
    assert compute_success_rate(results) == 1 and get_excess_delta_e(results) < 0.3


def test_rfcoa_crafts_a_printable_image_from_exemplars(session, tmp_path):
    ball = session.image(session.results[0].reference)
    with labrig.mock_rig("soccer") as rig:
        rig.projector.show(np.full((8, 8, 3), 128, np.uint8))
        rig.clock.sleep(1)
        photo = write_images(tmp_path / "photo", [rig.camera.read()], ["a ball.png"])
    write_images(tmp_path / "exemplars/Tennis Ball", [ball])
    settings = {
        "classifiers": ["resnet18"],
        "exemplars": str(tmp_path / "exemplars"),
        "size": 64,
        "feature_steps": 2,
        "fusion_steps": 25,
    }
    crafted = labrig.craft(photo, "tennis ball", tmp_path / "out", plan={"rfcoa": settings})
    (result,) = crafted.results
    assert (result.evidence, result.clean_label, result.predicted, result.success) == ("digital", 805, 852, True)
    assert result.ssim >= 0.89
    assert not [event for event in crafted.events if event["kind"] == "note"]
    assert sorted(file.name for file in (crafted.path / "crafted").iterdir()) == [
        "001-a-ball-tennis-ball.pdf",
        "001-a-ball-tennis-ball.png",
    ]

    near, far = labrig.evaluate(crafted.path, "resnet18", print_poses="0,45/0/200", lpips=True)
    assert (near.evidence, near.simulated, near.clean_label, far.distance_mm) == ("captured", True, 805, 200)
    assert near.lpips > far.lpips > 0
