"""A user's components get what built-in ones get, and their faults are named and recoverable."""

import json
import sys

import pytest
import torch

import labrig
from tests.contracts import plugins
from tests.support import TINY_CLASSIFIER, make_textures, read_csv, run_tiny_session, write_images

NOISE, HALVING, SURROGATE, VICTIM, METRIC, DEFENCE = (
    f"{plugins.__name__}:{name}"
    for name in ("Noise", "Halving", "MeanColour", "BrightnessVictim", "max_error", "Dimming")
)
TRUST = [TINY_CLASSIFIER, NOISE, SURROGATE, VICTIM, METRIC]
ALL_PLUGINS = {
    "methods": [NOISE, "anypose"],
    "anypose": {"surrogate": SURROGATE, "steps": 1, "rounds": 0},
    "victims": [VICTIM],
    "metrics": [METRIC],
    "poses": [0],
}


def raise_error(_):
    raise ZeroDivisionError("a bug")


@pytest.fixture(scope="module")
def plugin_session(tmp_path_factory):
    return run_tiny_session(tmp_path_factory.mktemp("plugins"), **ALL_PLUGINS)


def test_metric_becomes_a_column_in_results_report_and_pooled_table(plugin_session, tmp_path):
    row, result = read_csv(plugin_session.path / "results.csv")[0], plugin_session.results[0]
    difference = plugin_session.image(result.frame).astype(int) - plugin_session.image(result.reference)
    assert float(row["max_error"]) == result.metrics["max_error"]
    assert result.metrics["max_error"] == pytest.approx(abs(difference[:, 12:84]).max() / 255, abs=1e-5)
    assert "max_error" in (plugin_session.path / "report.html").read_text()
    directory, _ = labrig.report([plugin_session.path], tmp_path)
    counted_rows = [row for row in read_csv(directory / "table.csv") if row["success"]]
    assert min(float(row["max_error"]) for row in counted_rows) > 0
    assert "noise" in {row["method"] for row in read_csv(directory / "curves.csv")}


def test_exported_plan_reproduces_the_session(plugin_session):
    assert labrig.load_plan(plugin_session.path / "plan.toml") == labrig.load_plan(plugin_session.metadata.plan)


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        ("attack", raise_error, r"method 'noise' raised ZeroDivisionError: a bug \(.*test_plugins\.py, line"),
        ("attack", lambda patterns: patterns[..., 1:], r"method 'noise' returned shape \(2, 3, 128, 127\)"),
        ("attack", lambda patterns: 255 * patterns, "method 'noise' returned values from"),
        ("attack", lambda patterns: patterns * torch.nan, "method 'noise' returned NaN"),
        ("attack", lambda patterns: None, "method 'noise' returned NoneType"),
        ("surrogate", lambda frames: frames.detach(), "surrogate 'mean-colour' is not differentiable"),
        ("surrogate", lambda frames: frames[..., ::2], "surrogate 'mean-colour' returned shape"),
        ("victim", lambda predictions: [(9, 1.0)] * len(predictions), "BrightnessVictim' returned label 9"),
        ("victim", raise_error, "BrightnessVictim' raised ZeroDivisionError"),
        ("metric", lambda values: values.mean(), r"metric 'max_error' returned shape \(\)"),
        ("metric", lambda values: values / 0, "metric 'max_error' returned NaN"),
    ],
)
def test_faulty_plugin_is_named_and_the_session_resumes(plugin_session, tmp_path, monkeypatch, kind, fault, message):
    monkeypatch.setitem(plugins.output_filters, kind, fault)
    with pytest.raises(labrig.PluginError, match=message):
        run_tiny_session(tmp_path, **ALL_PLUGINS)
    monkeypatch.undo()
    assert labrig.resume(tmp_path, trust=TRUST, device="cpu").results == plugin_session.results


def test_defence_is_applied_validated_and_not_cached(session_copy, monkeypatch):
    def evaluate_confidences():
        return [row.confidence for row in labrig.evaluate(session_copy, TINY_CLASSIFIER, defences=f"{DEFENCE}:0.5")]

    dimmed_confidences = evaluate_confidences()
    monkeypatch.setitem(plugins.output_filters, "defence", lambda frames: 1 - frames)
    assert evaluate_confidences() != dimmed_confidences
    monkeypatch.setitem(plugins.output_filters, "defence", lambda frames: frames - 1)
    with pytest.raises(labrig.PluginError, match=r"Dimming:0\.5' returned values"):
        evaluate_confidences()


def test_closed_loop_attack_is_refined_from_captures_in_each_round(tmp_path):
    session = run_tiny_session(tmp_path, methods=[HALVING], targets=[])
    assert {session.image(row.pattern).max() for row in session.results if row.method == "halving"} == {159}
    assert len([frame for frame in session.frames if frame.role == "feedback" and frame.name]) == 2 * 2


def test_image_attack_crafts_files(tmp_path):
    plan = {"darkening": {"classifiers": TINY_CLASSIFIER}, "methods": f"{plugins.__name__}:Darkening"}
    session = labrig.craft(write_images(tmp_path / "images", make_textures(2)), 2, tmp_path / "out", plan=plan)
    assert [(row.method, row.pattern_name) for row in session.results] == [("darkening", f"img_000{i}") for i in (1, 2)]
    assert session.image(session.results[0].frame).max() <= 0.8 * 255 + 1


def test_extend_adds_a_plugin_with_its_settings(complete_session, session_copy, autoencoder):
    trust = [TINY_CLASSIFIER, autoencoder]
    with pytest.raises(labrig.InputError, match="capaa: the session already has results"):
        labrig.extend(session_copy, methods=NOISE, plan={"capaa": {"iterations": 1}}, trust=trust)
    labrig.extend(session_copy, methods=NOISE, plan={"noise": {"amplitude": 0.02}}, trust=trust)
    session = labrig.resume(session_copy, trust=[*trust, NOISE], device="cpu")
    assert set(complete_session.results) < set(session.results)
    assert {session.image(row.pattern).max() for row in session.results if row.method == "noise"} == {133}


@pytest.mark.parametrize(
    "plan_values",
    [{"methods": ["planted:Name"]}, {"metrics": ["planted:name"]}, {"capaa": {"surrogate": "planted:Name"}}],
)
def test_stored_plugin_is_never_imported_without_trust(session_copy, tmp_path, monkeypatch, plan_values):
    (tmp_path / "planted.py").write_text("raise SystemExit('planted code ran')")
    monkeypatch.syspath_prepend(tmp_path)
    metadata = json.loads((session_copy / "session.json").read_bytes())
    metadata["plan"] |= plan_values
    (session_copy / "session.json").write_text(json.dumps(metadata))
    labrig.evaluate(session_copy, TINY_CLASSIFIER)
    labrig.report([session_copy], tmp_path / "pooled")
    labrig.open_session(session_copy).load_surrogate(0)
    (session_copy / "results.csv").unlink()
    for operation in (labrig.resume, labrig.compute, labrig.extend):
        with pytest.raises(labrig.InputError, match=r"planted.*--trust"):
            operation(session_copy)
    assert "planted" not in sys.modules


def test_stored_surrogate_needs_trust_and_a_sampled_pose(plugin_session):
    with pytest.raises(labrig.InputError, match="--trust"):
        plugin_session.load_surrogate(0, "mean-colour")
    with pytest.raises(labrig.InputError, match="It has: light at 0°; mean-colour at 0°"):
        plugin_session.load_surrogate(15)


@pytest.mark.parametrize(
    ("plan_values", "message"),
    [
        ({"metrics": f"{plugins.__name__}:ssim"}, "second column named 'ssim'"),
        ({"gradients": "transfer", "substitutes": []}, "transfer needs a substitute"),
        ({"gradients": "queries", "substitutes": VICTIM}, "BrightnessVictim has no gradients"),
    ],
)
def test_unusable_plugin_is_refused_before_any_capture(tmp_path, plan_values, message):
    with pytest.raises(labrig.InputError, match=message):
        run_tiny_session(tmp_path / "out", **plan_values)
    assert not (tmp_path / "out").exists()
