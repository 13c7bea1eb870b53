"""A failed attack is never reported as robustness."""

import shutil

import numpy as np
import pytest
import torch

import labrig
from labrig.runtime.backend import select_backend
from labrig.runtime.tensors import to_tensor
from labrig.victims.gradients.selection import apply_choice, choose_gradients
from labrig.victims.gradients.transfer import Substitute
from labrig.victims.loading import load_victim
from tests.support import make_textures, run_tiny_session
from tests.victims import models

MODELS = models.__name__
FRAMES = list(to_tensor(np.stack(make_textures(2, 48))).split(1))
PLAN = {"poses": [0], "targets": [], "substitutes": f"{MODELS}:Sibling", "anypose": {"steps": 4, "rounds": 0}}


def load(name):
    return load_victim(name if "." in name else f"{MODELS}:{name}", select_backend("cpu", "float32"))


def prepare(name, mode="auto", substitute_names=("Sibling",)):
    victim = load(name)
    substitutes = [Substitute(load(substitute), victim.labels) for substitute in substitute_names]
    choice = choose_gradients(victim, FRAMES, mode, lambda: substitutes)
    return choice, apply_choice(victim, choice, lambda: substitutes)


def compute_gradient(victim):
    frames = torch.cat(FRAMES).requires_grad_()
    logits = victim(frames)
    return torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), frames)[0]


def get_similarity(victim):
    """The cosine between the victim's gradient and the true one, on the worse frame."""
    return torch.cosine_similarity(
        compute_gradient(victim).flatten(1), compute_gradient(load("Plain")).flatten(1)
    ).min()


@pytest.mark.parametrize(
    ("name", "mode", "problem"),
    [
        ("Plain", "exact", ""),
        ("Softmax", "exact", ""),
        ("Noisy", "exact", ""),
        ("Rounding", "straight-through", "zero"),
        ("RoundedOutput", "straight-through", "zero"),
        ("Saturated", "straight-through", "zero"),
        ("Casting", "straight-through", "absent"),
        ("Numpy", "straight-through", "absent"),
        ("NoGrad", "straight-through", "absent"),
        ("NanGradient", "straight-through", "NaN"),
        ("RandomGradient", "straight-through", "random"),
        ("Shattered", "straight-through", "do not predict"),
        ("Reversed", "straight-through", "do not predict"),
        ("Leaky", "straight-through", ""),
        ("ReversedOutput", "straight-through", "do not predict"),
        ("RandomOutputGradient", "queries", "random"),
        ("InferenceMode", "queries", "absent"),
        ("LabelOnly", "transfer", "absent"),
    ],
)
def test_unusable_gradient_is_replaced_by_one_that_points_the_right_way(name, mode, problem):
    choice, victim = prepare(name)
    assert (choice.mode, choice.is_usable) == (mode, True) and problem in choice.problem
    assert get_similarity(victim) > (0.8 if mode in ("exact", "straight-through") else 0.4)


@pytest.mark.parametrize("mode", ["auto", "transfer", "queries"])
def test_onnx_model_can_be_attacked(mode, tmp_path):
    choice, victim = prepare(models.save_onnx_model(tmp_path / "m.onnx", "Softmax"), mode)
    assert choice.mode == mode.replace("auto", "straight-through")
    assert get_similarity(victim) > (0.99 if mode == "auto" else 0.4)


def test_queries_work_without_a_substitute_and_better_with_one():
    unguided, guided = (get_similarity(prepare("Plain", "queries", names)[1]) for names in ((), ("Sibling",)))
    assert 0 < 3 * unguided < guided


@pytest.mark.parametrize(("name", "mode"), [("Constant", "auto"), ("Rounding", "exact"), ("LabelOnly", "queries")])
def test_mode_that_cannot_work_is_unusable(name, mode):
    assert not prepare(name, mode, ())[0].is_usable


class Idle(labrig.Attack):
    name = "idle"

    def generate_patterns(self, context, goals):
        return torch.full((len(goals), 3, context.pattern_size, context.pattern_size), 0.5)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    classifiers = [f"{MODELS}:{name}" for name in ("Numpy", "InferenceMode", "Constant")]
    plan = PLAN | {"classifiers": classifiers, "capaa": {"iterations": 3, "surrogate": "light"}}
    plan |= {"methods": ["anypose", "capaa", f"{__name__}:Idle"], "substitutes": []}
    return run_tiny_session(tmp_path_factory.mktemp("fallbacks"), **plan)


def test_session_names_each_fallback_and_excludes_what_was_not_attacked(session):
    results = [row for row in session.results if row.method in ("anypose", "capaa")]
    assert {row.gradients for row in results} == {"straight-through+queries"}
    assert all(session.image(row.pattern).std() > 1 for row in results)
    assert [row.excluded for row in results] == [
        "attack_failed" if "Constant" in row.classifier else "" for row in results
    ]
    report = (session.path / "report.html").read_text()
    assert "Numpy: its gradients are absent, so attacks use a straight-through" in report
    assert "Constant could not be attacked" in report


def test_flat_pattern_is_excluded(session):
    assert {row.excluded for row in session.results if row.method == "idle"} == {"attack_failed"}
    assert {row.excluded for row in session.results if row.method == "grey"} == {""}


def test_resume_repeats_no_check_or_attack(session, tmp_path):
    (directory := shutil.copytree(session.path, tmp_path / "copy")).joinpath("results.csv").unlink()
    trust = [*session.metadata.plan["classifiers"], f"{__name__}:Idle"]
    assert labrig.resume(directory, trust=trust, device="cpu").results == session.results


def test_invalid_logits_inside_an_attack_are_blamed_on_the_victim():
    with pytest.raises(labrig.PluginError, match=r"victim .*NanOnGradient' returned NaN"):
        prepare("NanOnGradient")
    assert load("Plain")(FRAMES[0] * torch.nan).isnan().all()  # That is the attack's fault, and is reported as such.
