"""Sessions that labrig 0.1.0 wrote must open and resume. The fixtures beside this file are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import labrig
from tests.support import TINY_CLASSIFIER, save_tiny_autoencoder

FIXTURES = Path(__file__).parent
TRUST = [TINY_CLASSIFIER, "autoencoder"]


def read_log(directory):
    return [json.loads(line) for line in (directory / "events.jsonl").read_bytes().splitlines()]


def get_unit_keys(directory, topics):
    return [event["key"] for event in read_log(directory) if event["kind"] == "unit" and event["topic"] in topics]


def truncate_log_after(directory, phase):
    lines = (directory / "events.jsonl").read_bytes().splitlines(keepends=True)
    phase_ends = [event["phase"] if event["kind"] == "phase_end" else None for event in read_log(directory)]
    (directory / "events.jsonl").write_bytes(b"".join(lines[: phase_ends.index(phase) + 1]))


@pytest.fixture
def paused_directory(tmp_path, monkeypatch):
    """CAPAA, SPAA, RFCoA and anypose with one feedback round, paused after the capture phase."""
    monkeypatch.chdir(tmp_path)
    save_tiny_autoencoder("autoencoder")
    return shutil.copytree(FIXTURES / "format-1-paused", tmp_path / "session")


def test_complete_session_opens():
    session = labrig.open_session(FIXTURES / "format-1-complete")
    assert (session.status, session.verify()) == ("complete", {})
    assert (session.results[0].method, session.results[0].delta_e) == ("capaa", 3.7317)
    assert len(session.results) == 4
    assert {session.image(frame.path).shape for frame in session.frames} == {(64, 64, 3)}


def test_complete_session_can_be_evaluated_and_pooled(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-1-complete", tmp_path / "session")
    stored_results = labrig.open_session(directory).results
    evaluated = labrig.evaluate(directory, TINY_CLASSIFIER)
    assert [(row.predicted, row.delta_e) for row in evaluated] == [
        (row.predicted, row.delta_e) for row in stored_results
    ]
    assert labrig.open_session(directory).results == stored_results
    assert labrig.report([directory], tmp_path / "pooled")[1]


def test_resume_after_capture_repeats_no_frame_fit_or_attack(paused_directory):
    topics = {event["topic"] for event in read_log(paused_directory) if event["kind"] == "unit"}
    topics = {topic for topic in topics if not topic.startswith(("verdicts", "stealth"))}
    unit_keys, frames = get_unit_keys(paused_directory, topics), labrig.open_session(paused_directory).frames
    session = labrig.resume(paused_directory, trust=TRUST, device="cpu")
    assert (session.status, session.verify()) == ("complete", {})
    assert session.frames == frames
    assert get_unit_keys(paused_directory, topics) == unit_keys
    assert {row.method for row in session.results} == {"capaa", "spaa", "rfcoa", "anypose", "grey"}


@pytest.mark.parametrize("phase", ["sample", "fit"])
def test_resume_after_an_early_phase_repeats_no_frame_or_fit(paused_directory, phase):
    fit_topics = {"fit light models", "train PCNet"}
    fit_keys = get_unit_keys(paused_directory, fit_topics)
    truncate_log_after(paused_directory, phase)
    frames = labrig.open_session(paused_directory).frames
    session = labrig.resume(paused_directory, trust=TRUST, device="cpu")
    assert session.status == "complete"
    assert [frame for frame in session.frames if frame.role == "calibration"] == frames
    assert get_unit_keys(paused_directory, fit_topics) == fit_keys


def test_extension_repeats_no_attack(paused_directory):
    topics = {"capaa", "spaa", "rfcoa", "anypose", "anypose round 1"}
    unit_keys = get_unit_keys(paused_directory, topics)
    labrig.extend(paused_directory, methods="capaa-no-attention", trust=TRUST)
    session = labrig.resume(paused_directory, trust=TRUST, device="cpu")
    assert "capaa-no-attention" in {row.method for row in session.results}
    assert get_unit_keys(paused_directory, topics) == unit_keys


def test_interrupted_sweep_resumes(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-1-sweep", tmp_path / "sweep")
    frames = labrig.open_session(directory).frames
    session = labrig.resume(directory)
    assert session.frames[: len(frames)] == frames
    assert [(frame.name, frame.angle_deg) for frame in session.frames if frame.name] == [
        ("first", 0),
        ("second", 0),
        ("first", 15),
        ("second", 15),
    ]
