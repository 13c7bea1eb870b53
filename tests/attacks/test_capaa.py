"""CAPAA's step and stopping rules, through a surrogate that returns its pattern."""

import numpy as np
import pytest
import torch
from torch import nn

import labrig
from labrig.attacks.capaa import authors
from labrig.attacks.capaa.authors import AuthorsOptimizer
from labrig.attacks.capaa.optimizer import CapaaOptimizer
from labrig.attacks.capaa.settings import CapaaSettings
from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.metrics.delta_e import compute_delta_e
from labrig.runtime.backend import select_backend
from labrig.runtime.checkpoint import NullCheckpointer
from labrig.runtime.tensors import quantize_batch
from labrig.victims.loading import load_victim
from tests.benchmarks.baselines import BaselineCapaaOptimizer
from tests.support import TINY_CLASSIFIER, run_tiny_session

SIZE = 32


@pytest.fixture(scope="module")
def victim():
    return load_victim(TINY_CLASSIFIER, select_backend("cpu", "float32"))


@pytest.fixture
def pose_model():
    return PoseModel(nn.Identity(), np.full((2, SIZE, SIZE, 3), 128, np.uint8), SIZE, torch.device("cpu"))


def run_optimizer(optimizer_class, pose_model, victims, goals, **settings):
    return optimizer_class(pose_model, victims, goals, CapaaSettings(**settings)).run(NullCheckpointer())


@pytest.mark.parametrize(("optimizer_class", "expected_norm"), [(CapaaOptimizer, 200), (AuthorsOptimizer, 50)])
def test_attention_shortens_only_the_authors_step(optimizer_class, expected_norm, pose_model, victim, monkeypatch):
    monkeypatch.setattr(CapaaOptimizer, "_compute_attention", lambda _: torch.tensor(0.25))
    goals = [labrig.Goal(0, 50.0)]
    patterns = run_optimizer(optimizer_class, pose_model, [victim], goals, iterations=1, adversarial_step=0.2)
    assert 1000 * (patterns - pose_model.grey_frame).norm() == pytest.approx(expected_norm, rel=1e-3)


def test_only_the_authors_variant_forces_delta_e_under_d_thr(pose_model, victim):
    goals = [labrig.Goal(0, 6.0), labrig.Goal(1, 8.0)]
    patterns = (
        run_optimizer(cls, pose_model, [victim], goals, iterations=6) for cls in (CapaaOptimizer, AuthorsOptimizer)
    )
    paper_delta_e, authors_delta_e = (compute_delta_e(quantize_batch(item), pose_model.grey_frame) for item in patterns)
    assert (paper_delta_e > 8).all()
    assert authors_delta_e.tolist() == pytest.approx([5.5, 7.5], abs=0.5)


def test_authors_final_loop_ends_if_d_thr_is_below_the_noise(victim, monkeypatch):
    monkeypatch.setattr(authors, "MAX_FINAL_STEP_COUNT", 5)
    grey_images = np.random.default_rng(0).integers(100, 156, (2, SIZE, SIZE, 3), np.uint8)
    noisy_model = PoseModel(nn.Identity(), grey_images, SIZE, torch.device("cpu"))
    patterns = run_optimizer(AuthorsOptimizer, noisy_model, [victim], [labrig.Goal(0, 0.1)], iterations=1)
    assert compute_delta_e(noisy_model.predict_without_noise(patterns), noisy_model.grey_frame) > 0.1


def test_grouping_goals_does_not_change_the_patterns(pose_model, victim):
    goals = [labrig.Goal(None, 1.0), labrig.Goal(0, 1.0), labrig.Goal(None, 40.0)]
    actual, expected = (
        run_optimizer(item, pose_model, [victim], goals, iterations=5, p_thr=0.01)
        for item in (CapaaOptimizer, BaselineCapaaOptimizer)
    )
    assert (actual - expected).norm() < 0.02 * (expected - pose_model.grey_frame).norm()


def test_results_name_the_authors_variant(tmp_path):
    capaa = {"surrogate": "light", "iterations": 2, "variant": "Authors", "d_thr": [5]}
    session = run_tiny_session(tmp_path, methods="capaa", targets=[], poses=[0], capaa=capaa)
    assert {row.variant for row in session.results if row.method == "capaa"} == {"authors"}
