"""Audits, hardening and studies, on a small mock bench."""

import math
import re
import shlex

import numpy as np
import pytest
import tomli_w
import torch

import labrig
from labrig.attacks.hardening import LightTrainer
from labrig.drivers.rig.config import MOCK_DEVICES
from labrig.runtime import checkpoint
from labrig.sessions.plan import audit_protocol
from labrig.sessions.reporting.thresholds import Bracket, compute_median_interval, load_scene_audit
from labrig.sessions.workflows.benches import Bench
from tests.support import (
    ROOT,
    SMALL_SIZE,
    TINY_CLASSIFIER,
    Tiny,
    create_tiny_plan,
    make_textures,
    open_small_rig,
    read_csv,
    run_cli,
    write_images,
)

RIG = {**MOCK_DEVICES, **SMALL_SIZE, "mock": SMALL_SIZE}
FRAGILE, ROUNDING, UNBREAKABLE, CONSTANT = MODELS = [
    f"tests.sessions.audit_models:{name}" for name in ("Fragile", "Rounding", "Unbreakable", "Constant")
]


@pytest.fixture(scope="module", autouse=True)
def _remove_substitutes():
    """A pretrained substitute would take most of the time."""
    with pytest.MonkeyPatch.context() as patch:
        smoke = audit_protocol.PROTOCOLS["smoke"].model_copy(update={"substitutes": (), "steps": 24})
        patch.setitem(audit_protocol.PROTOCOLS, "smoke", smoke)
        yield


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    return labrig.audit(MODELS, RIG, tmp_path_factory.mktemp("audit"), labels="ball", preset="smoke", device="cpu")


@pytest.fixture(scope="module")
def rows(audit):
    return {row.classifier: row for row in audit.ranking}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    plan = create_tiny_plan(methods="anypose", targets=[], anypose={"steps": 2, "rounds": 0}, poses=[0])
    return labrig.run_study(RIG, plan, tmp_path_factory.mktemp("study"), objects="soccer,tennis", repeats=2), plan


def open_model_sessions(audit):
    sessions = map(labrig.open_session, audit.path.glob("sessions/*/*"))
    return {session.metadata.plan["classifiers"][0]: session for session in sessions}


def test_threshold_is_confirmed_by_scoring_frames(audit, rows):
    session, row = open_model_sessions(audit)[FRAGILE], rows[FRAGILE]
    point = load_scene_audit(session.store).breaking_point
    assert row.breaking_delta_e == pytest.approx(point.delta_e, abs=1e-4) and point.success_rate >= 0.5
    assert row.low < row.breaking_delta_e < 5 and not row.is_lower_bound and row.clean_accuracy == 1
    assert {frame.role for frame in session.frames if frame.path in {cell.frame for cell in point.cells}} == {"score"}
    curve = [line for line in read_csv(audit.path / "curves.csv") if line["classifier"] == FRAGILE]
    assert {"white-box", "queries", "random"} <= {line["attack"] for line in curve}
    assert all(float(line["success"]) < 0.5 for line in curve if float(line["delta_e_denoised"]) < row.breaking_delta_e)


def test_pose_on_the_decision_boundary_does_not_inflate_the_threshold(tmp_path, monkeypatch):
    """At this bias, the search and the confirmation disagree on which poses are read correctly."""
    monkeypatch.setattr("tests.sessions.audit_models.Fragile.bias", 10.0)
    (row,) = labrig.audit(ROUNDING, RIG, tmp_path, labels="ball", preset="smoke", device="cpu").ranking
    assert row.breaking_delta_e < 0.2


def test_hiding_gradients_gains_nothing(rows):
    assert rows[ROUNDING].breaking_delta_e < 1.25 * rows[FRAGILE].breaking_delta_e


def test_unbroken_model_gets_a_lower_bound_and_an_unattackable_one_no_figure(audit, rows):
    first, *_, last = read_csv(audit.path / "audit.csv")
    assert (first["classifier"], first["is_lower_bound"], first["high"]) == (UNBREAKABLE, "true", "")
    assert float(first["breaking_delta_e"]) > 5
    assert (last["classifier"], last["breaking_delta_e"]) == (CONSTANT, "")
    assert "no evidence of robustness" in last["note"]


def test_models_share_one_set_of_samples(audit):
    paths = [
        {frame.path for frame in session.frames if frame.role == "calibration"}
        for session in open_model_sessions(audit).values()
    ]
    assert len(paths) == len(MODELS) and all(other == paths[0] for other in paths)


def test_page_has_a_card_for_each_model_and_shows_labels_as_text(audit, browser):
    browser.get((audit.path / "report.html").as_uri())
    titles = browser.execute_script("return [...document.querySelectorAll('.card h2')].map(node => node.textContent)")
    assert titles == [row.classifier for row in audit.ranking]
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
    assert not browser.execute_script("return document.scripts.length")


def test_repeated_audit_redoes_nothing_and_refuses_a_changed_model(audit, monkeypatch):
    logs = {path: path.read_bytes() for path in audit.path.rglob("events.jsonl")}
    assert labrig.audit(MODELS, RIG, audit.path, labels="ball", preset="smoke", device="cpu") == audit
    assert logs == {path: path.read_bytes() for path in logs}
    with pytest.raises(labrig.InputError, match="repeat the command"):
        labrig.resume(audit.path)
    with pytest.raises(labrig.InputError, match="another protocol"):
        labrig.audit(FRAGILE, RIG, audit.path, labels="ball")
    monkeypatch.setattr("tests.sessions.audit_models.Fragile.bias", 20.0)
    with pytest.raises(labrig.InputError, match="computes other outputs"):
        labrig.audit(FRAGILE, RIG, audit.path, labels="ball", preset="smoke")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"labels": "bal"}, "Did you mean"), ({"labels": "0,1"}, "2 for 1"), ({"objects": "golf,Golf"}, "two are named")],
)
def test_bad_input_leaves_no_directory(tmp_path, arguments, message):
    with pytest.raises(labrig.InputError, match=message):
        labrig.audit(FRAGILE, RIG, tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("count", [2, 5, 6, 10, 30])
def test_median_interval_has_its_stated_confidence(count):
    samples = np.random.default_rng(0).lognormal(size=(1500, count))
    intervals = [compute_median_interval([Bracket(value, value) for value in sample]) for sample in samples]
    coverage = np.mean([low <= 1 <= high for (low, high), _ in intervals])
    assert coverage == pytest.approx(intervals[0][1], abs=0.03)
    assert (intervals[0][1] >= 0.95) == (count >= 6)


def test_unbroken_unit_makes_the_interval_unbounded():
    assert compute_median_interval([Bracket(1, 2), Bracket(9, math.inf)])[0] == (1, math.inf)


def test_study_pools_objects_and_repeats_and_continues(study):
    result, plan = study
    assert [(s.metadata.subject, s.metadata.plan["seed"]) for s in result.sessions] == [
        *(("soccer", 0), ("soccer", 1), ("tennis", 0), ("tennis", 1))
    ]
    assert {(row["objects"], row["sessions"]) for row in read_csv(result.path / "table.csv")} == {("2", "4")}
    repeated = labrig.run_study(RIG, plan, result.path, objects="soccer,tennis", repeats=2)
    assert [session.events for session in repeated.sessions] == [session.events for session in result.sessions]


def test_study_prompts_for_each_object_and_refuses_one_that_was_not_changed(study, tmp_path, monkeypatch):
    prompts = []
    monkeypatch.setattr(Bench, "is_mock", False)
    monkeypatch.setattr("builtins.input", lambda text: prompts.append(text) or "")
    with open_small_rig() as rig:
        paused = labrig.run_study(rig, study[1], tmp_path, objects="mug,cup", later=True)
        assert labrig.compute(*paused.pending, trust=TINY_CLASSIFIER).status == "needs the bench"
        with pytest.raises(labrig.InputError, match="'cup' show the same scene as those of 'mug'"):
            labrig.run_study(rig, study[1], tmp_path, objects="mug,cup", later=True)
    assert [re.findall("'(.*?)'", text) for text in prompts] == [["mug"], ["mug"], ["cup"]]


def test_hardening_resumes_and_raises_the_threshold_at_new_poses(study, tmp_path, monkeypatch):
    sessions, labels = [session.path for session in study[0].sessions[::2]], "0,3"
    with pytest.raises(labrig.InputError, match="one class"):
        labrig.harden(sessions, TINY_CLASSIFIER, tmp_path, labels="0,0")
    arguments = {"labels": labels, "audit_objects": "tennis", "steps": 40, "rate": 3e-3, "preset": "smoke"}
    compute_loss, calls = LightTrainer._compute_view_loss, []

    def count_steps(*values):
        if len(calls) == 30 and calls[-1] != "interrupted":
            calls[-1] = "interrupted"
            raise KeyboardInterrupt
        calls.append("step")
        return compute_loss(*values)

    monkeypatch.setattr(LightTrainer, "_compute_view_loss", count_steps)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_S", 0)
    with pytest.raises(KeyboardInterrupt):
        labrig.harden(sessions, TINY_CLASSIFIER, tmp_path, **arguments)
    result = labrig.harden(sessions, TINY_CLASSIFIER, tmp_path, **arguments)
    assert len(calls) == arguments["steps"]
    assert result.after.clean_accuracy == 1
    assert result.after.breaking_delta_e > 3 * (result.before.breaking_delta_e or 0.1)
    audited = labrig.open_session(next(tmp_path.glob("audit/scenes/*")))
    assert {frame.angle_deg for frame in audited.frames} == {-7.5, 7.5}
    assert "2 of 4 classes" in result.notes[-1] and result.after.classifier == result.name


def test_documented_commands_run(tmp_path):
    torch.save({"epoch": 3, "model": Tiny().state_dict()}, tmp_path / "best.ckpt")
    (tmp_path / "classes.txt").write_text("mug\nball\ncup\nbox\n")
    (tmp_path / "rig.toml").write_text(tomli_w.dumps(RIG))
    (tmp_path / "plan.toml").write_text(tomli_w.dumps(create_tiny_plan(methods="anypose", poses=[0], targets=[])))
    write_images(tmp_path / "my-images/cup", make_textures(5))
    commands = re.findall(r"^    labrig (.*)", (ROOT / "docs/audit.md").read_text(encoding="utf-8"), re.M)
    replacements = {
        "resnet18@": f"{TINY_CLASSIFIER}@",
        "objects mug,ball": "objects golf,tennis",
        "repeats 2": "repeats 1",
    }
    small_options = {"audit": "--preset smoke --poses 0", "harden": "--preset smoke --steps 2 --audit-objects golf"}
    for command in commands:
        for old, new in replacements.items():
            command = command.replace(old, new)
        arguments = shlex.split(f"{command} {small_options.get(command.split()[0], '')}")
        process = run_cli(*arguments, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        assert (tmp_path / process.stdout.rpartition("Report: ")[2].strip()).is_file()
    assert len(commands) == 3 and "1 held-out images" in (tmp_path / "runs/hard/audit/report.html").read_text()
