"""Tracks the progress of a run's steps, and estimates the time that is left."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from labrig.core.progress import Progress, Step

PRIOR_S = 5.0  # The least weight of an estimate, against the time that is then measured.
PRIOR_FRACTION = 0.2  # Steps differ, so the first few may not outweigh the estimate of all the others.
CACHED_STEP_S = 0.002  # An update that arrives sooner than this is work from an earlier run.
MAX_SPEEDUP = 20
MAX_SETUP_FRACTION = 0.1  # A first update below this mostly times the step's set-up, which says nothing of its rate.


@dataclass
class _Measurement:
    elapsed_s: float = 0.0
    estimated_s: float = 0.0

    def add_interval(self, elapsed_s: float, estimated_s: float) -> None:
        self.elapsed_s += elapsed_s
        self.estimated_s += min(estimated_s, MAX_SPEEDUP * elapsed_s)

    def compute_ratio(self, prior_ratio: float, prior_s: float) -> float:
        """Return elapsed over estimated time, as if `prior_s` more seconds had elapsed at `prior_ratio`."""
        return (self.elapsed_s + prior_s) / (self.estimated_s + prior_s / prior_ratio)


class TimeEstimator(Progress):
    """Corrects a running step's estimate by its own rate, and a later step's by the steps of its kind so far.

    The two kinds are capture and computation, whose speeds are unrelated.
    """

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self.fractions: dict[str, float] = {}
        self._last_update_time = time.monotonic()
        self._measurements_by_key: dict[str, _Measurement] = {}
        self._measurements_by_kind = {True: _Measurement(), False: _Measurement()}  # By `uses_bench`.

    def start(self, steps: Sequence[Step]) -> None:
        self.fractions = {step.key: 0.0 for step in steps}
        self._measurements_by_key = {step.key: _Measurement() for step in steps}
        self.steps = {step.key: step for step in steps}
        self._last_update_time = time.monotonic()

    def update(self, step_key: str, fraction: float) -> None:
        if fraction <= (previous_fraction := self.fractions.get(step_key, 1)):
            return
        step, elapsed_s = self.steps[step_key], time.monotonic() - self._last_update_time
        is_setup = previous_fraction == 0 and fraction < MAX_SETUP_FRACTION
        if elapsed_s > CACHED_STEP_S and not is_setup:
            estimated_s = (fraction - previous_fraction) * step.seconds
            self._measurements_by_kind[step.uses_bench].add_interval(elapsed_s, estimated_s)
            self._measurements_by_key[step_key].add_interval(elapsed_s, estimated_s)
        self.fractions[step_key], self._last_update_time = fraction, time.monotonic()

    def finish_phase(self, phase: str) -> None:
        for step in self.steps.values():
            if step.phase == phase:
                self.update(step.key, 1)

    def get_current_step(self) -> Step | None:
        return next((step for key, step in self.steps.items() if self.fractions[key] < 1), None)

    def get_total_fraction(self) -> float:
        return 1 - self._get_remaining_s() / (sum(step.seconds for step in self.steps.values()) or 1)

    def estimate_seconds_left(self) -> float:
        seconds_left = 0.0
        for uses_bench, measurement in self._measurements_by_kind.items():
            steps = [step for step in self.steps.values() if step.uses_bench == uses_bench]
            prior_s = max(PRIOR_S, PRIOR_FRACTION * sum(step.seconds for step in steps))
            kind_ratio = measurement.compute_ratio(1.0, prior_s)
            for step in steps:
                ratio = self._measurements_by_key[step.key].compute_ratio(kind_ratio, PRIOR_S)
                seconds_left += ratio * step.seconds * (1 - self.fractions[step.key])
        return seconds_left

    def _get_remaining_s(self) -> float:
        return sum(step.seconds * (1 - self.fractions[key]) for key, step in self.steps.items())
