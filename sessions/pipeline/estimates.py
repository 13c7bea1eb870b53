"""Converts the steps' durations from the reference machine and its classifiers to this machine and these victims."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean

lazy import torch

from labrig.core.progress import Step
from labrig.sessions.pipeline.models import ModelCache
lazy from labrig.runtime.optimization import seed_global_generator
lazy from labrig.runtime.speed_probe import measure_call_seconds, measure_time_ratios
lazy from labrig.victims.base import Victim
lazy from labrig.victims.classifier import NetworkVictim
lazy from labrig.victims.probes import create_probe_frames

MIN_MEASURED_RUN_S = 15  # A shorter run does not repay the measurement.
REFERENCE_CLASSIFIER_FORWARD_S = 0.085  # One image, with no rewrites, averaged over CAPAA's three classifiers.
VICTIM_MEASUREMENT_S = 0.1
# On a fast device, Python and the work that stays on the CPU set these lower bounds.
MIN_ATTACK_RATIO, MIN_OTHER_RATIO = 0.03, 0.2


def scale_steps(steps: Sequence[Step], models: ModelCache, min_run_s: float = MIN_MEASURED_RUN_S) -> list[Step]:
    """Scale each step that only computes. A victim that is not loaded is assumed to be an average classifier."""
    if sum(step.seconds for step in steps if not step.uses_bench) < min_run_s:
        return list(steps)
    ratios = measure_time_ratios(models.backend)

    @cache
    def get_relative_cost(name: str) -> float:
        if (forward_s := _measure_forward_seconds(models.get_loaded_victim(name))) is None:
            return 1.0
        return forward_s / (REFERENCE_CLASSIFIER_FORWARD_S * ratios.forward)

    def scale_step(step: Step) -> Step:
        if step.uses_bench or step.phase == "report":
            return step
        is_attack = step.phase == "generate"
        ratio, min_ratio = (ratios.gradient, MIN_ATTACK_RATIO) if is_attack else (ratios.forward, MIN_OTHER_RATIO)
        if step.victim_names:
            ratio *= fmean(map(get_relative_cost, step.victim_names))
        return replace(step, seconds=step.seconds * max(ratio, min_ratio))

    return list(map(scale_step, steps))


def _measure_forward_seconds(victim: Victim | None) -> float | None:
    """Only a network is timed, because a query to any other victim may be counted or charged."""
    if not isinstance(victim, NetworkVictim):
        return None
    _ = victim.probe_output  # Its first forward pass is slow, and a session has usually done that one already.
    frames = create_probe_frames(1, victim.backend.device)
    with torch.no_grad(), seed_global_generator(0, victim.backend.device):
        return measure_call_seconds(lambda: victim.compute_plain_logits(frames), VICTIM_MEASUREMENT_S)
