"""Replays and recalibrations, which are child sessions whose results join their parent's."""

import shutil
from collections import Counter

import numpy as np
import pytest

import labrig
from labrig.core.progress import Progress
from tests.support import TINY_CLASSIFIER, open_small_rig, run_cli, run_tiny_session

HIGH_AMBIENT = 0.24
TRUST = [TINY_CLASSIFIER]


@pytest.fixture(scope="module")
def original_session(tmp_path_factory):
    return run_tiny_session(tmp_path_factory.mktemp("original") / "session", methods=["anypose"], scoring_poses=[7])


@pytest.fixture
def directory(original_session, tmp_path):
    return shutil.copytree(original_session.path, tmp_path / "session")


def get_cells(results):
    return Counter((r.pattern, r.method, r.pose, r.classifier, r.pose_seen, r.target) for r in results)


def test_replay_scores_the_same_patterns_on_new_frames(directory, original_session):
    with open_small_rig(ambient=HIGH_AMBIENT) as rig:
        child = labrig.replay(directory, rig, condition="lights-on", trust=TRUST)
    parent = labrig.open_session(directory)
    replayed = parent.conditions["lights-on"]
    assert (child.status, parent.status) == ("complete", "complete")
    assert parent.results == original_session.results
    assert get_cells(replayed) == get_cells(parent.results)
    assert {result.pose_seen for result in replayed} == {True, False}
    assert (parent.evaluations, parent.verify(), child.verify()) == ({}, {}, {})
    darkest_levels = [np.percentile(parent.image(cells[0].reference), 2) for cells in (parent.results, replayed)]
    assert darkest_levels[1] > darkest_levels[0] + 5
    assert "lights-on" in (directory / "report.html").read_text()


def test_replay_on_the_same_mock_has_its_own_noise(directory):
    assert run_cli("replay", directory, "--mock", "--condition", "again", "--trust", *TRUST).returncode == 0
    parent = labrig.open_session(directory)
    assert all(result.frame.startswith("conditions/again/") for result in parent.conditions["again"])


def test_interrupted_replay_resumes_and_joins_its_parent(directory):
    class Interrupter(Progress):
        def finish_phase(self, name):
            if name == "capture":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        labrig.replay(directory, condition="later", trust=TRUST, progress=Interrupter())
    assert labrig.open_session(directory).conditions == {}
    with pytest.raises(labrig.InputError, match="already exists"):
        labrig.replay(directory, condition="later")
    labrig.resume(directory / "conditions" / "later", trust=TRUST)
    parent = labrig.open_session(directory)
    assert get_cells(parent.conditions["later"]) == get_cells(parent.results)


def test_resume_recalibrates_into_a_condition(directory):
    labrig.extend(directory, targets=[1], trust=TRUST)
    with open_small_rig(ambient=HIGH_AMBIENT) as rig:
        with pytest.raises(labrig.DeviceError):
            labrig.resume(directory, rig, trust=TRUST)
        child = labrig.resume(directory, rig, condition="bright", trust=TRUST)
    parent = labrig.open_session(directory)
    assert any(frame.role == "calibration" for frame in child.frames)
    assert {result.target for result in parent.conditions["bright"]} == {None, 1, 2}
    assert all(parent.image(result.pattern).shape == (128, 128, 3) for result in parent.conditions["bright"])


def test_deleted_condition_is_reported_and_dropped(directory):
    labrig.replay(directory, condition="gone", trust=TRUST)
    shutil.rmtree(directory / "conditions")
    assert set(labrig.open_session(directory).verify().values()) == {"missing"}
    session = labrig.resume(directory, trust=TRUST)
    assert (session.conditions, session.verify(), session.status) == ({}, {}, "complete")


@pytest.mark.parametrize("condition", ["", "..", "../x", "a/b", "a\\b", "end.", "x" * 61, "a\n"])
def test_condition_must_be_a_plain_directory_name(directory, condition):
    with pytest.raises(labrig.InputError, match="cannot name a directory"):
        labrig.replay(directory, condition=condition)
    assert not (directory / "conditions").exists()
