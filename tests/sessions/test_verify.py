"""A log that has lost committed entries, and one that a kill has only cut short."""

import shutil

import pytest

import labrig
from labrig.sessions.storage.event_log import LOG_SIZE_FILE, append_entries
from tests.support import ROOT, TINY_CLASSIFIER, make_textures, open_small_rig

TRUNCATED = {"events.jsonl": "truncated"}


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    with open_small_rig() as rig:
        return labrig.sweep(rig, make_textures(2), [0, 15], tmp_path_factory.mktemp("sweep")).path


@pytest.fixture
def log(sweep_directory, tmp_path):
    return shutil.copytree(sweep_directory, tmp_path / "sweep") / "events.jsonl"


def verify_with_log(log, content):
    log.write_bytes(content)
    return labrig.open_session(log.parent).verify()


def test_any_lost_line_is_reported(log):
    lines = log.read_bytes().splitlines(keepends=True)
    for index in range(len(lines)):
        assert verify_with_log(log, b"".join(lines[:index])) == TRUNCATED
        assert verify_with_log(log, b"".join(lines[:index] + lines[index + 1 :])) == TRUNCATED
    log.unlink()
    assert labrig.open_session(log.parent).verify() == {"events.jsonl": "missing"}


def test_kill_during_an_append_is_not_damage(log):
    content = log.read_bytes()
    for end in range(1, len(content), 211):
        (log.parent / LOG_SIZE_FILE).write_text(str([content.count(b"\n", 0, end), content.rfind(b"\n", 0, end) + 1]))
        assert not verify_with_log(log, content[:end])


def test_append_counts_the_lines_that_a_kill_left_unrecorded(log):
    size_path, entries = log.with_name(LOG_SIZE_FILE), [{"kind": "note", "text": "a"}]
    stale_size = size_path.read_bytes()
    append_entries(log, entries)
    size_path.write_bytes(stale_size)
    content = log.read_bytes()
    append_entries(log, entries)
    assert not verify_with_log(log, log.read_bytes().replace(b"\n", b"\r\n"))
    assert verify_with_log(log, content) == TRUNCATED


def test_truncated_log_blocks_evaluation_until_resume_repairs_it(log):
    frame_count = len(labrig.open_session(log.parent).frames)
    log.write_bytes(log.read_bytes()[: log.stat().st_size * 2 // 3])
    with pytest.raises(labrig.InputError, match="damaged"):
        labrig.evaluate(log.parent, TINY_CLASSIFIER)
    session = labrig.resume(log.parent)
    assert (session.status, session.verify(), len(session.frames)) == ("complete", {}, frame_count)


def test_lost_evaluation_is_reported_without_the_committed_size(log):
    content = log.read_bytes()
    labrig.evaluate(log.parent, TINY_CLASSIFIER)
    (log.parent / LOG_SIZE_FILE).unlink()
    shutil.copy(log.parent / "frames.csv", log.parent / "evaluations/my copy.csv")
    assert not labrig.open_session(log.parent).verify()
    assert TRUNCATED.items() <= verify_with_log(log, content).items()


@pytest.mark.parametrize(
    ("name", "last_required_text"),
    [("complete", b'"export"'), ("paused", b'"phase": "capture"'), ("sweep", b'"start"')],
)
def test_format_1_log_is_checked_against_the_files(tmp_path, name, last_required_text):
    log = shutil.copytree(ROOT / f"tests/released/format-1-{name}", tmp_path / name) / "events.jsonl"
    content = log.read_bytes()
    assert not verify_with_log(log, content)
    assert verify_with_log(log, b"") == verify_with_log(log, content[: content.index(last_required_text)]) == TRUNCATED


def test_restoring_a_damaged_input_restores_its_frames(log):
    before = labrig.open_session(log.parent)
    pattern = log.parent / next(frame.pattern for frame in before.frames if frame.name)
    backup = pattern.rename(log.parent.parent / "backup.png")
    with pytest.raises(labrig.InputError, match="cannot be redone"):
        labrig.resume(log.parent)
    backup.rename(pattern)
    assert labrig.open_session(log.parent).frames == before.frames
