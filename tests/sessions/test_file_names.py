"""File names that are not UTF-8, as an archive from an older Windows system leaves them on Linux."""

import os
import sys

import pytest
import trimesh

import labrig
from labrig.core.csv_export import encode_csv
from labrig.sessions.storage.event_log import append_entries, read_entries
from tests.support import create_tiny_plan, make_textures, open_small_rig, read_csv, write_images

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode file names")
NAME, ESCAPED_NAME = os.fsdecode(b"caf\xe9") if sys.platform == "linux" else "", r"caf\xe9"
PATTERNS = make_textures(5)


def test_sweep_stores_escaped_names(tmp_path):
    directory = write_images(tmp_path / NAME, PATTERNS[:1], [f"{NAME}.png"])
    with open_small_rig() as rig:
        session = labrig.sweep(rig, directory, [0], tmp_path / f"{NAME} out")
    names = [frame.name for frame in session.frames if frame.name]
    assert names == [row["name"] for row in read_csv(session.path / "frames.csv")] == [f"{ESCAPED_NAME}.png"]
    assert not session.verify()


def test_import_stores_an_escaped_subject(tmp_path):
    for name in ("projected", "captured"):
        write_images(tmp_path / NAME / name, PATTERNS, [f"{NAME}{index}.png" for index in range(5)])
    session = labrig.import_folder(tmp_path / NAME, tmp_path / "out", plan=create_tiny_plan())
    assert (session.metadata.subject, len(session.frames)) == (ESCAPED_NAME, 5)


def test_log_and_csv_hold_escaped_text(tmp_path):
    append_entries(tmp_path / "events.jsonl", [{"kind": "fault", "message": NAME}])
    assert [entry["message"] for _, entry in read_entries(tmp_path / "events.jsonl")] == [ESCAPED_NAME]
    assert encode_csv(["name"], [{"name": NAME}]).decode().split() == ["name", ESCAPED_NAME]


def test_paths_in_a_plan_or_a_rig_are_refused(tmp_path):
    directory = write_images(tmp_path / NAME, PATTERNS[:1])
    (directory / "box.obj").write_text(trimesh.creation.box().export(file_type="obj"))
    files_plan = create_tiny_plan(methods="files", files={"directory": str(directory)})
    for scene, plan in [("tennis", files_plan), *((path, create_tiny_plan()) for path in directory.iterdir())]:
        with pytest.raises(labrig.InputError, match=r"caf\\xe9.* is not valid UTF-8"), open_small_rig(scene) as rig:
            labrig.run_session(rig, plan, tmp_path / "out")
        assert not (tmp_path / "out").exists()
