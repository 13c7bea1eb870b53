"""Tests whether a victim's gradient predicts the change in its margin."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.core.errors import PluginError
from labrig.runtime.optimization import seed_global_generator
from labrig.victims.base import DifferentiableVictim
from labrig.victims.gradients.queries import query_with_seed

# The largest change of a pixel in each step, in grey levels. A deep network is linear only over the shorter ones,
# and a model that quantises its input responds only to the longer ones.
STEP_LEVELS = (0.1, 0.4, 1.6, 6.4, 0.025)
COMPARISON_STEP_LEVELS = 2.0
MIN_CHANGE_RATIO, MAX_CHANGE_RATIO = 0.1, 5.0  # The measured change in the margin, over the predicted one.
MAX_REPEAT_ERROR = 0.1  # The relative difference between two backward passes.


@dataclass(frozen=True)
class GradientCheck:
    problem: str = ""  # Completes "its gradients ...". Empty if they are usable.
    margin_drop: float = 0.0  # What one step of COMPARISON_STEP_LEVELS achieves, if it was measured.


def check_gradient(victim: DifferentiableVictim, frames: list[Tensor], is_thorough: bool) -> GradientCheck:
    """Each of `frames` is 1 x 3 x S x S. With `is_thorough`, also test for randomness, and measure `margin_drop`."""
    checks = []
    for frame in frames:
        checks.append(check := _check_frame(victim, frame, is_thorough))
        if check.problem:
            return check
    return GradientCheck(margin_drop=sum(check.margin_drop for check in checks))


def _check_frame(victim: DifferentiableVictim, frame: Tensor, is_thorough: bool) -> GradientCheck:
    (logits,) = query_with_seed(victim, frame)
    top_class, runner_up = F.one_hot(logits.topk(2).indices, len(logits)).to(logits)
    margin_weights = top_class - runner_up
    gradients = _compute_gradients(victim, frame, margin_weights, count=2 if is_thorough else 1)
    if not gradients:
        return GradientCheck("are absent")
    gradient = gradients[0]
    if not gradient.isfinite().all():
        return GradientCheck("are NaN or infinite")
    if not gradient.square().any():
        return GradientCheck("are zero")
    if (gradients[-1] - gradient).norm() > MAX_REPEAT_ERROR * gradient.norm():
        return GradientCheck("are random")
    direction = (gradient / gradient.square().mean().sqrt()).clamp(-1, 1) / 255

    def measure_drop(step_levels: float) -> float:
        return float((logits - query_with_seed(victim, frame - step_levels * direction)[0]) @ margin_weights)

    predicted_slope = float((gradient * direction).sum())
    ratios = (measure_drop(step_levels) / (step_levels * predicted_slope) for step_levels in STEP_LEVELS)
    if not any(MIN_CHANGE_RATIO <= ratio <= MAX_CHANGE_RATIO for ratio in ratios):
        return GradientCheck("do not predict the change in its margin")
    return GradientCheck(margin_drop=measure_drop(COMPARISON_STEP_LEVELS) if is_thorough else 0.0)


@torch.enable_grad()
def _compute_gradients(victim: DifferentiableVictim, frame: Tensor, weights: Tensor, count: int) -> list[Tensor]:
    """Return the results of `count` backward passes through one forward pass, or none if there is no gradient."""
    frame = frame.detach().requires_grad_()
    with seed_global_generator(0, frame.device):
        try:
            margin = victim(frame)[0] @ weights
            return [*torch.autograd.grad(margin, frame, retain_graph=True) for _ in range(count)]
        except torch.OutOfMemoryError:
            raise
        except (PluginError, RuntimeError) as error:
            if isinstance(error, PluginError) and error.__cause__ is None:  # It ran, and returned invalid logits.
                raise
        victim(frame.detach())  # A victim that also fails without gradients is faulty.
    return []
