"""Copy/Paste, TPA, RFLA and CleanSheet. `tests/contracts` also runs each as light in a session."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labrig
from labrig.attacks.baselines import swarm
from labrig.attacks.baselines.patch_search import PatchSearch
from labrig.attacks.baselines.queries import QueryObjective
from labrig.attacks.baselines.rendering import LightRange
from labrig.attacks.baselines.rfla import RflaSettings
from labrig.attacks.baselines.tpa import TpaSettings
from labrig.core.progress import Progress
from labrig.runtime import checkpoint
from labrig.runtime.backend import select_backend
from labrig.victims.names import parse_victim_name
from tests.support import TINY_CLASSIFIER, create_tiny_plan, make_textures, open_small_rig, write_images

RED_VICTIM = f"{__name__}:RedVictim"
GREY_IMAGE = torch.full((1, 3, 224, 224), 0.5)
CPU = select_backend("cpu")
FULL_RANGE = LightRange(SimpleNamespace(device=CPU.device, surrogates={}))
SMALL_SETTINGS = {
    "copy-paste": {"step_count": 6},
    "tpa": {"patch_count": 3, "step_count": 2, "texture_count": 1, "texture_size": 64, "texture_steps": 2},
    "rfla": {"circle_count": 2, "round_count": 3},
    "cleansheet": {"step_count": 6, "batch_size": 5},
}


class RedVictim(labrig.Victim):
    """Has only a label and a confidence. It predicts `red` once the mean red excess passes `threshold`."""

    labels, threshold = ("grey", "red"), 0.03

    def predict(self, frames):
        probabilities = (30 * ((frames[:, 0] - frames[:, 1:].mean(dim=1)).mean(dim=(1, 2)) - self.threshold)).sigmoid()
        return [labrig.Prediction(int(value > 0.5), max(value, 1 - value)) for value in probabilities.tolist()]


class OptimisticVictim(labrig.DifferentiableVictim):
    """Its approximate logits predict class 1 from a mean of 0.6, and its exact ones from 0.7."""

    labels = ("dark", "bright")

    def compute_logits(self, frames, threshold=0.6):
        return torch.stack([torch.zeros(len(frames)), frames.mean(dim=(1, 2, 3)) - threshold], dim=1)

    def compute_exact_logits(self, frames):
        return self.compute_logits(frames, 0.7)


class RecordingObjective(QueryObjective):
    """Scores by `compute_scores`, and records each step's mean."""

    def __init__(self, compute_scores):
        super().__init__([], GREY_IMAGE, 0, FULL_RANGE)
        self.compute_scores, self.mean_scores = compute_scores, []

    def score_candidates(self, candidates):
        scores = self.compute_scores(candidates)
        self.mean_scores.append(float(scores.mean()))
        return scores


class InterruptingProgress(Progress):
    def __init__(self, stop_fraction=2):
        self.stop_fraction, self.fractions = stop_fraction, []

    def update(self, step_key, fraction):
        if step_key.endswith("crafting"):
            self.fractions.append(fraction)
            if fraction > self.stop_fraction:
                raise KeyboardInterrupt


def run_loop(loop):
    for step in range(loop.step_count):
        loop.run_step(step)


def craft_photos(directory, method, settings, photos, target=2, **options):
    plan = {method: {"classifiers": [TINY_CLASSIFIER], **settings}}
    paths = write_images(directory.with_suffix(".photos"), photos)
    return labrig.craft(paths, target, directory, method=method, plan=plan, device="cpu", **options)


def load_image_pairs(session):
    return [(session.image(row.frame), session.image(row.reference)) for row in session.results]


def get_notes(session):
    return " ".join(event["text"] for event in session.events if event["kind"] == "note")


@pytest.mark.parametrize("method", SMALL_SETTINGS)
def test_interrupted_craft_resumes_to_the_same_images(method, tmp_path, autoencoder, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_S", -1)
    monkeypatch.setattr(QueryObjective, "_confirm_success", lambda *_: False)  # No search stops early.
    settings = SMALL_SETTINGS[method] | ({"autoencoder": autoencoder} if method == "copy-paste" else {})
    settings |= {"exemplars": str(write_images(tmp_path / "exemplars", make_textures(1)))}
    photos = make_textures(3)[1:]
    expected = craft_photos(tmp_path / "whole", method, settings, photos)
    with pytest.raises(KeyboardInterrupt):
        craft_photos(tmp_path / "interrupted", method, settings, photos, progress=InterruptingProgress(0.7))
    progress = InterruptingProgress()
    resumed = labrig.resume(
        tmp_path / "interrupted", trust=[TINY_CLASSIFIER, autoencoder], progress=progress, device="cpu"
    )
    assert progress.fractions[0] > 0.7
    assert [row.frame for row in resumed.results] == [row.frame for row in expected.results]
    assert all(row.frame != row.reference for row in resumed.results)


@pytest.mark.parametrize("method", ["copy-paste", "cleansheet"])
def test_universal_perturbation_fools_images_that_it_was_not_trained_on(method, tmp_path, autoencoder):
    images = [texture // 8 + 70 for texture in make_textures(8)]
    settings = {"backgrounds": str(write_images(tmp_path / "backgrounds", images[2:])), "step_count": 25}
    settings |= {"autoencoder": autoencoder, "patch_size": 150} if method == "copy-paste" else {}
    session = craft_photos(tmp_path / "out", method, settings, images[:2])
    assert [row.success for row in session.results] == [True, True]
    assert len(session.store.index.find_units_by_topic(f"attack {method} features")) == 1
    assert "not universal" not in get_notes(session)


def test_copy_paste_with_no_steps_pastes_the_exemplar(tmp_path, autoencoder):
    exemplars = write_images(tmp_path / "exemplars", [np.full((50, 50, 3), (255, 0, 255), np.uint8)])
    settings = {"autoencoder": autoencoder, "exemplars": str(exemplars), "step_count": 0}
    ((crafted, clean),) = load_image_pairs(craft_photos(tmp_path / "out", "copy-paste", settings, make_textures(1)))
    changed_pixels = crafted[(crafted != clean).any(axis=2)]
    assert len(changed_pixels) == 74**2 and (changed_pixels == (255, 0, 255)).all()


def test_tpa_fools_a_victim_without_gradients_with_the_exemplars_colour(tmp_path):
    exemplars = write_images(tmp_path / "exemplars", [make_textures(1)[0] // 4 + np.uint8([190, 0, 0])])
    settings = SMALL_SETTINGS["tpa"] | {"classifiers": [RED_VICTIM], "exemplars": str(exemplars)}
    settings |= {"texture_steps": 25, "patch_count": 20}
    session = craft_photos(tmp_path / "out", "tpa", settings, [np.full((64, 64, 3), 128, np.uint8)], "red")
    ((crafted, clean),) = load_image_pairs(session)
    assert session.results[0].success and not get_notes(session)
    assert 0 < (crafted != clean).any(axis=2).mean() < 10 * 0.035  # It stopped before the 20th patch.


def test_rfla_fools_a_victim_without_gradients_as_light(tmp_path):
    plan = create_tiny_plan(methods=["rfla"], classifiers=[RED_VICTIM], targets=[], poses=[0], rfla={"round_count": 20})
    with open_small_rig("soccer") as rig:
        session = labrig.run_session(rig, plan, tmp_path, device="cpu")
    (result,) = (row for row in session.results if row.method == "rfla")
    assert (result.evidence, result.clean_name, result.predicted_name) == ("captured", "grey", "red")


def test_craft_names_the_gradient_fallback_and_excludes_an_unattacked_victim(tmp_path):
    settings = {"classifiers": [f"tests.victims.models:{name}" for name in ("Numpy", "Constant")], "step_count": 2}
    paths = write_images(tmp_path / "photos", make_textures(1))
    plan = {"cleansheet": settings, "substitutes": []}
    session = labrig.craft(paths, 2, tmp_path / "out", method="cleansheet", plan=plan, device="cpu")
    assert {row.gradients for row in session.results} == {"queries"}
    assert session.results[1].excluded == "attack_failed"


def test_methods_keep_their_own_exemplars(tmp_path, autoencoder):
    tables = {
        method: {"exemplars": str(write_images(tmp_path / method, make_textures(count))), "autoencoder": autoencoder}
        for method, count in (("rfcoa", 1), ("copy-paste", 2))
    }
    tables = {method: table | {"classifiers": [TINY_CLASSIFIER]} for method, table in tables.items()}
    with open_small_rig() as rig:
        plan = create_tiny_plan(methods=list(tables), poses=[0], **tables)
        inputs = labrig.run_session(rig, plan, tmp_path / "out", until="check").metadata.inputs
    assert (len(inputs["exemplars 2"]), len(inputs["copy-paste exemplars 2"])) == (1, 2)


def test_search_stops_only_when_the_exact_forward_pass_agrees():
    objective = QueryObjective([OptimisticVictim(parse_victim_name("optimistic"), CPU)], GREY_IMAGE, 1, FULL_RANGE)
    objective.score_candidates(torch.cat([GREY_IMAGE + 0.15, GREY_IMAGE]))
    assert not objective.is_solved and objective.best_image.mean() == pytest.approx(0.65, abs=0.003)
    objective.score_candidates(GREY_IMAGE + 0.25)
    assert objective.is_solved


def test_policy_learns_the_rewarded_texture_and_region():
    textures = torch.cat([torch.zeros(5, 3, 64, 64), torch.ones(1, 3, 64, 64)])
    objective = RecordingObjective(lambda candidates: candidates[:, 0, :80, :80].mean(dim=(1, 2)))
    run_loop(PatchSearch(objective, textures, TpaSettings(patch_count=1, step_count=40, sample_count=64), seed=0))
    max_score = 0.5 + 0.5 * 41**2 / 80**2
    assert objective.mean_scores[0] < 0.5 and objective.mean_scores[-1] > 0.95 * max_score


def test_swarm_approaches_the_rewarded_colour_and_keeps_its_circles():
    objective = RecordingObjective(lambda candidates: (candidates[:, 0] - candidates[:, 2]).mean(dim=(1, 2)))
    search = swarm.PolygonSwarm(objective, GREY_IMAGE, RflaSettings(circle_count=3, round_count=25), seed=0)
    run_loop(search)
    max_score = 0.7 * 1.5 * np.sqrt(3) * 0.4**2  # A regular hexagon of pure red, at the largest radius and opacity.
    assert np.mean(objective.mean_scores[:3]) < 0.1 * max_score
    assert 0.5 * max_score < np.mean(objective.mean_scores[-3:]) < max_score
    circles = search.state["positions"][..., swarm.CIRCLE]
    assert (circles == circles[:, :1]).all()


@given(st.integers(3, 6), st.lists(st.floats(0, 360), min_size=3, max_size=3), st.floats(20, 89))
def test_polygon_is_one_colour_inside_its_circle(corner_count, angles, radius):
    particle = torch.tensor([[112, 112, radius, 0.5, 255, 255, 255, *angles]])
    image = swarm.blend_polygons(GREY_IMAGE, particle, corner_count)[0, 0]
    assert image.unique().tolist() == [0.5, 0.75]
    assert ((image > 0.5).nonzero() - 112.0).norm(dim=1).max() == pytest.approx(radius, abs=1.5)


@pytest.mark.parametrize(("corner_count", "area_over_squared_radius"), [(3, 0.866), (4, 1.732), (6, 2.598)])
def test_polygon_has_the_expected_area(corner_count, area_over_squared_radius):
    for angles in itertools.permutations([0, 60, 120]):
        image = swarm.blend_polygons(GREY_IMAGE, torch.tensor([[112, 112, 80, 0.5, 0, 0, 0, *angles]]), corner_count)
        assert (image[0, 0] < 0.5).sum() / 80**2 == pytest.approx(area_over_squared_radius, rel=0.05)


@pytest.mark.parametrize("method", ["tpa", "rfla"])
def test_black_box_method_refuses_polishing(method):
    with pytest.raises(labrig.InputError, match=rf"{method}\.polish_steps.*only scores"):
        labrig.load_plan({method: {"polish_steps": 5}})
