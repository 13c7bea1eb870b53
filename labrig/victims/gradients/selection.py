"""Decides where a victim's gradients come from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from pydantic.dataclasses import dataclass
from torch import Tensor

from labrig.victims.base import DifferentiableVictim, Victim
from labrig.victims.gradients.checking import GradientCheck, check_gradient
from labrig.victims.gradients.queries import QueryVictim, select_query_step
from labrig.victims.gradients.straight_through import StraightThroughVictim
from labrig.victims.gradients.transfer import Substitute, TransferVictim
from labrig.victims.gradients.wrapper import EstimatedGradientVictim
from labrig.victims.names import GradientMode, parse_victim_name

MIN_IMPROVEMENT = 1.25  # A straight-through estimate replaces usable gradients only if it is this much more effective.
MAX_USEFUL_NONLINEARITY = 1.0  # Beyond this, finite differences are mostly noise.

type SubstituteLoader = Callable[[], Sequence[Substitute]]


@dataclass(frozen=True, kw_only=True)
class GradientChoice:
    """Sessions store the field names, so they may not change."""

    mode: GradientMode
    problem: str = ""  # With the victim's own gradients, if they were checked. Completes "its gradients ...".
    is_usable: bool = True
    bypasses_preprocessing: bool = False
    query_step_levels: float = 0.0


def choose_gradients(
    victim: Victim, frames: list[Tensor], mode: GradientMode, load_substitutes: SubstituteLoader
) -> GradientChoice:
    """With the mode `auto`, return the first mode that works on `frames`. Otherwise, test that one mode."""
    if mode == "transfer":
        return GradientChoice(mode=mode)
    if mode == "queries":
        return _choose_queries(victim, frames[0])[0]
    if mode == "straight-through":
        return _choose_straight_through(victim, frames)[0]
    # A published architecture hides nothing, so one quick test is enough for it.
    is_thorough = not parse_victim_name(victim.name).is_published
    exact = GradientCheck("are absent")
    if isinstance(victim, DifferentiableVictim):
        exact = check_gradient(victim, frames if is_thorough else frames[:1], is_thorough)
    if mode == "exact" or not (exact.problem or is_thorough):
        return GradientChoice(mode="exact", problem=exact.problem, is_usable=not exact.problem)
    choice, margin_drop = _choose_straight_through(victim, frames)
    if choice.is_usable and (exact.problem or margin_drop > max(0, MIN_IMPROVEMENT * exact.margin_drop)):
        return replace(choice, problem=exact.problem or "are partly masked")
    if not exact.problem:
        return GradientChoice(mode="exact")
    choice, nonlinearity = _choose_queries(victim, frames[0])
    if nonlinearity > MAX_USEFUL_NONLINEARITY and any(substitute.shares_classes for substitute in load_substitutes()):
        choice = GradientChoice(mode="transfer")
    return replace(choice, problem=exact.problem)


def apply_choice(victim: Victim, choice: GradientChoice, load_substitutes: SubstituteLoader) -> DifferentiableVictim:
    """Return the victim that attacks get. If no mode is usable, its gradients are zero."""
    if not choice.is_usable:
        return EstimatedGradientVictim(victim)
    if choice.mode == "transfer":
        return TransferVictim(victim, load_substitutes())
    if choice.mode == "queries":
        return QueryVictim(victim, load_substitutes(), choice.query_step_levels)
    assert isinstance(victim, DifferentiableVictim)
    return victim if choice.mode == "exact" else StraightThroughVictim(victim, choice.bypasses_preprocessing)


def _choose_straight_through(victim: Victim, frames: list[Tensor]) -> tuple[GradientChoice, float]:
    """Return the more effective variant, and its drop in the margin."""
    if not isinstance(victim, DifferentiableVictim):
        return GradientChoice(mode="straight-through", is_usable=False), 0.0
    margin_drops = {}
    for bypasses_preprocessing in (False, True):
        check = check_gradient(StraightThroughVictim(victim, bypasses_preprocessing), frames, is_thorough=True)
        if not check.problem:
            margin_drops[bypasses_preprocessing] = check.margin_drop
    if not margin_drops:
        return GradientChoice(mode="straight-through", is_usable=False), 0.0
    best = max(margin_drops, key=margin_drops.__getitem__)
    return GradientChoice(mode="straight-through", bypasses_preprocessing=best), margin_drops[best]


def _choose_queries(victim: Victim, frame: Tensor) -> tuple[GradientChoice, float]:
    step_levels, nonlinearity = select_query_step(victim, frame)
    choice = GradientChoice(mode="queries", query_step_levels=step_levels, is_usable=math.isfinite(nonlinearity))
    return choice, nonlinearity
