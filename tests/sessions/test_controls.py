"""The `random` control, and the denoised columns that it is matched on."""

import json

import pytest

import labrig
from labrig.core.grouping import group_by
from labrig.sessions.reporting.statistics import compute_mean
from tests.support import TINY_CLASSIFIER, make_textures, run_tiny_session, write_images


def test_each_method_and_goal_has_a_control_of_equal_delta_e(complete_session):
    groups = group_by(complete_session.results, lambda row: (row.method, row.target))
    controls = group_by(
        (row for row in complete_session.results if row.method == "random"), lambda row: (row.variant, row.target)
    )
    assert set(controls) == {key for key in groups if key[0] not in ("grey", "random")}
    for key, rows in controls.items():
        assert [(row.pose, row.pose_seen, row.d_thr) for row in rows] == [
            (row.pose, row.pose_seen, row.d_thr) for row in groups[key]
        ]
        assert not any(row.source or row.gradients for row in rows)
        expected = compute_mean(groups[key], "delta_e_denoised")
        assert compute_mean(rows, "delta_e_denoised") == pytest.approx(expected, rel=0.2)  # Tiny surrogates are rough.
    assert all(row.delta_e_p99 < 0.1 for row in groups["grey", None])


def test_files_of_similar_delta_e_share_one_control(tmp_path):
    (texture,) = make_textures(1, 128)
    directory = write_images(tmp_path / "patterns", [texture // 8 + 112] * 2, ["first.png", "second.png"])
    settings = {"files": {"directory": str(directory)}, "anypose": {"steps": 2, "rounds": 0}}
    session = run_tiny_session(tmp_path / "out", methods="anypose,files", targets=[], poses=[0], **settings)
    patterns = {row.variant: row.pattern for row in session.results if row.method == "random"}
    assert patterns["first"] == patterns["second"] != patterns["anypose"]


def test_session_from_the_first_release_gets_no_control(tmp_path):
    settings = {"methods": "anypose", "targets": [], "poses": [0], "anypose": {"steps": 2, "rounds": 0}}
    path = run_tiny_session(tmp_path, until="fit", **settings).path / "session.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"versions": {"labrig": "0.1.0"}}))
    assert {row.method for row in labrig.resume(tmp_path, trust=[TINY_CLASSIFIER]).results} == {"anypose", "grey"}
