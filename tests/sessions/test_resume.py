"""Resuming, verifying, computing elsewhere, extending, and opening other people's sessions."""

import errno
import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import labrig
from labrig.sessions.storage.directory import reopen_session
from labrig.sessions.storage.event_log import append_entries, read_entries
from tests.support import ROOT, TINY_CLASSIFIER, create_tiny_plan, make_textures, open_small_rig, write_images


@pytest.fixture
def trust(autoencoder):
    return [TINY_CLASSIFIER, autoencoder]


resume_on_cpu = partial(labrig.resume, device="cpu")


def read_results_csv(directory):
    return (directory / "results.csv").read_bytes()


def edit_metadata(directory, change):
    metadata = json.loads((directory / "session.json").read_bytes())
    change(metadata)
    (directory / "session.json").write_text(json.dumps(metadata))


def test_complete_session_has_every_method_and_verifies(complete_session):
    assert complete_session.status == "complete" and not complete_session.verify()
    assert {(row.method, row.target) for row in complete_session.results if row.method != "random"} == {
        *(("capaa", None), ("capaa", 2), ("anypose", None), ("anypose", 2), ("rfcoa", 2), ("grey", None))
    }
    assert {
        (row.method, row.angle_deg) for row in complete_session.results if row.pose_seen and row.method == "capaa"
    } == {("capaa", 0)}
    assert all(event["psnr"] > 15 for event in complete_session.events if event["kind"] == "fit")
    assert labrig.load_plan(complete_session.path / "plan.toml") == labrig.load_plan(complete_session.metadata.plan)


def test_kills_resume_to_the_uninterrupted_result():
    command = [sys.executable, "-m", "tests.benchmarks.kills", "--kills", "4", "--each-phase", "1"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_compute_on_a_moved_copy_gives_the_same_results(complete_session, autoencoder, trust, tmp_path):
    with open_small_rig() as rig:
        sampled = labrig.run_session(
            rig, create_tiny_plan(autoencoder), tmp_path / "bench", until="sample", device="cpu"
        )
    assert sampled.status == "paused"
    moved = (tmp_path / "bench").rename(tmp_path / "gpu room")
    frames = len(labrig.open_session(moved).frames)
    computed = labrig.compute(moved, device="cpu", trust=trust)
    assert (
        computed.status == "needs the bench"
        and len(computed.frames) == frames
        and computed.store.index.find_units_by_topic("anypose")
    )
    assert read_results_csv(resume_on_cpu(moved, trust=trust).path) == read_results_csv(complete_session.path)


def test_damaged_files_are_reported_and_redone(complete_session, session_copy, trust):
    sample = next(frame.path for frame in complete_session.frames if frame.purpose == "light")
    model = next(event["model"] for event in complete_session.events if event["kind"] == "fit")
    (session_copy / sample).unlink()
    for path in (model, complete_session.results[0].frame, "results.csv"):
        (session_copy / path).write_bytes(b"torn")
    expected = {
        sample: "missing",
        model: "altered",
        complete_session.results[0].frame: "altered",
        "results.csv": "altered",
    }
    with pytest.raises(labrig.InputError, match="damaged"):
        labrig.evaluate(session_copy, TINY_CLASSIFIER)
    assert labrig.open_session(session_copy).verify() == expected
    assert not resume_on_cpu(session_copy, trust=trust).verify()
    assert read_results_csv(session_copy) == read_results_csv(complete_session.path)


def test_truncated_log_opens_and_resumes(complete_session, session_copy, trust):
    log = (session_copy / "events.jsonl").read_bytes()
    for end in [*range(0, len(log), len(log) // 97), len(log) * 2 // 3]:
        (session_copy / "events.jsonl").write_bytes(log[:end])
        frames = labrig.open_session(session_copy).frames
        assert frames == complete_session.frames[: len(frames)]
    assert read_results_csv(resume_on_cpu(session_copy, trust=trust).path) == read_results_csv(complete_session.path)


def test_resume_recovers_from_corrupt_log_line(complete_session, session_copy, trust):
    lines = (session_copy / "events.jsonl").read_bytes().splitlines(keepends=True)
    lines[30] = b"\0\0\0\n"
    (session_copy / "events.jsonl").write_bytes(b"".join(lines))
    assert labrig.open_session(session_copy).verify() == {"events.jsonl, line 31": "altered"}
    assert not resume_on_cpu(session_copy, trust=trust).verify() and read_results_csv(session_copy) == read_results_csv(
        complete_session.path
    )


@given(st.lists(st.text(max_size=20), min_size=1, max_size=5), st.data())
def test_log_keeps_complete_entries_after_truncation_and_append(tmp_path_factory, texts, data):
    path = tmp_path_factory.mktemp("log") / "events.jsonl"
    append_entries(path, [{"kind": "note", "text": text} for text in texts])
    prefix = path.read_bytes()[: data.draw(st.integers(0, path.stat().st_size))]
    path.write_bytes(prefix)
    append_entries(path, [{"kind": "note", "text": "after"}])
    assert [event["text"] for _, event in read_entries(path)] == [*texts[: prefix.count(b"\n")], "after"]


def test_full_disk_stops_cleanly_and_resumes(tmp_path, monkeypatch):
    def fill_disk(*_):
        def fsync(_):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)

    with open_small_rig() as rig, pytest.raises(OSError, match="No space"):
        labrig.sweep(rig, make_textures(3), [0, 15], tmp_path, on_frame=fill_disk)
    monkeypatch.undo()
    session = labrig.resume(tmp_path)
    assert sum(bool(frame.name) for frame in session.frames) == 6 and not session.verify()
    assert not list(tmp_path.rglob("*.part"))


def test_resume_refuses_a_changed_scene(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with open_small_rig() as rig, pytest.raises(KeyboardInterrupt):
        labrig.sweep(rig, make_textures(2), [0, 15], tmp_path, on_frame=interrupt)
    before = labrig.open_session(tmp_path)
    with open_small_rig("golf") as rig, pytest.raises(labrig.DeviceError, match="no longer matches"):
        labrig.resume(tmp_path, rig)
    assert before.status == "interrupted" and labrig.open_session(tmp_path).frames == before.frames


def test_extend_keeps_results_without_sampling_or_fitting(complete_session, session_copy, trust):
    labrig.extend(session_copy, methods="spaa", targets="café", poses="-15", trust=trust)
    session = labrig.resume(session_copy, trust=trust)
    assert set(complete_session.results) < set(session.results)
    assert any(
        (row.method, row.target, row.angle_deg, row.pose_seen) == ("spaa", 3, -15, False) for row in session.results
    )
    assert {frame.role for frame in set(session.frames) - set(complete_session.frames)} == {"feedback", "score"}
    assert (
        len(list((session_copy / "models").iterdir())) == len(list((complete_session.path / "models").iterdir())) + 1
    )  # the new features


def test_invalid_extension_changes_nothing(complete_session, session_copy, trust):
    for change in ({"poses": "89"}, {"targets": "unicorn"}, {"methods": "magic"}):
        with pytest.raises(labrig.InputError):
            labrig.extend(session_copy, trust=trust, **change)
    assert labrig.open_session(session_copy).metadata == complete_session.metadata


def test_second_writer_and_overwrite_are_refused(session_copy):
    with reopen_session(session_copy), pytest.raises(labrig.InputError, match="Another labrig"):
        labrig.resume(session_copy)
    with open_small_rig() as rig, pytest.raises(labrig.InputError, match="already holds a session"):
        labrig.run_session(rig, create_tiny_plan(), session_copy)


def test_newer_format_is_refused(session_copy):
    edit_metadata(session_copy, lambda metadata: metadata.update(format_version=99))
    with pytest.raises(labrig.InputError, match="format_version 99"):
        labrig.open_session(session_copy)


def test_stored_code_needs_trust(session_copy, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('ran')")
    monkeypatch.syspath_prepend(tmp_path)
    (session_copy / "results.csv").unlink()
    edit_metadata(session_copy, lambda metadata: metadata["plan"].update(classifiers=["planted:Net"]))
    with pytest.raises(labrig.InputError, match="--trust"):
        labrig.compute(session_copy)
    for driver in ("planted:Camera", "opencv"):
        edit_metadata(session_copy, lambda metadata, driver=driver: metadata["rig"]["camera"].update(driver=driver))
        with pytest.raises(labrig.InputError, match="--rig"):
            labrig.resume(session_copy)


@pytest.mark.parametrize("kind", ["relative", "absolute", "link"])
def test_paths_outside_the_session_are_refused(complete_session, session_copy, tmp_path, kind):
    frame = complete_session.results[0].frame
    outside = shutil.copy(session_copy / frame, tmp_path / "private.png")
    if kind == "link":
        (session_copy / frame).unlink()
        (session_copy / frame).symlink_to(outside)
    else:
        log = session_copy / "events.jsonl"
        log.write_text(log.read_text().replace(frame, "../private.png" if kind == "relative" else str(outside)))
    with pytest.raises(labrig.InputError, match="outside"):
        labrig.open_session(session_copy).verify()


def test_input_files_are_copied_into_the_session(tmp_path):
    directory = write_images(tmp_path / "mine", make_textures(6))
    plan = create_tiny_plan(methods="capaa", poses=[0])
    plan["pcnet"]["patterns"] = str(directory)
    with open_small_rig(directory / "img_0001.png") as rig:
        labrig.run_session(rig, plan, tmp_path / "out", until="check")
    shutil.rmtree(directory)
    session = labrig.resume(tmp_path / "out", trust=[TINY_CLASSIFIER])
    assert sum(frame.name.startswith(("train", "test")) for frame in session.frames) == 6 and session.results
