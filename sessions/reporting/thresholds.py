"""Derives `breaking_delta_e` and its interval from the scored frames of an audit's sessions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

lazy from scipy.stats import binom

from labrig.core.grouping import group_by
from labrig.core.pose import Pose
from labrig.sessions.reporting.statistics import CONFIDENCE_LEVEL, compute_mean, get_counted_cells
from labrig.sessions.storage.audit_records import MIN_DIRECT_DELTA_E, AttackRun, load_attack_runs
from labrig.sessions.storage.records import Result
from labrig.sessions.storage.results import MAIN_RESULTS, load_results
from labrig.sessions.storage.store import SessionStore

GREY, RANDOM = "grey", "random"


def has_half_failed(cells: Sequence[Result]) -> bool:
    """Return whether at least half of the correctly read poses fail."""
    counted_cells = get_counted_cells(cells)
    return 2 * sum(bool(cell.success) for cell in counted_cells) >= len(counted_cells) > 0


@dataclass(frozen=True)
class CurvePoint:
    """One pattern. `cells` has a result for each correctly read pose."""

    attack: str
    delta_e: float
    delta_e_p99: float | None
    cells: Sequence[Result]

    @property
    def success_rate(self) -> float:
        return sum(bool(cell.success) for cell in self.cells) / len(self.cells)


class Bracket(NamedTuple):
    """A threshold lies above `low` and at most at `high`, which is infinite if nothing reached it."""

    low: float
    high: float


@dataclass(frozen=True)
class Threshold:
    """With `is_lower_bound`, nothing up to `delta_e` broke the model."""

    delta_e: float
    is_lower_bound: bool
    interval: Bracket
    confidence: float
    interval_over: str


@dataclass(frozen=True)
class SceneAudit:
    """One model on one object."""

    store: SessionStore
    clean_cells: Sequence[Result]  # The grey control, at every pose.
    attack_runs: Sequence[AttackRun]
    points: Sequence[CurvePoint]  # By increasing ΔE.

    @property
    def correct_poses(self) -> list[Pose]:
        return [cell.pose for cell in self.clean_cells if cell.clean_label == cell.true_label]

    @property
    def breaking_point(self) -> CurvePoint | None:
        return next((point for point in self.points if has_half_failed(point.cells)), None)

    def select_attack(self, name: str) -> SceneAudit:
        return replace(self, points=[point for point in self.points if point.attack == name])

    def get_bracket(self) -> Bracket:
        return self._bracket_point(self.breaking_point)

    def get_pose_brackets(self) -> list[Bracket]:
        def find_first_failure(pose: Pose) -> CurvePoint | None:
            return next((p for p in self.points if any(cell.success and cell.pose == pose for cell in p.cells)), None)

        return [self._bracket_point(find_first_failure(pose)) for pose in self.correct_poses]

    def _bracket_point(self, first_failure: CurvePoint | None) -> Bracket:
        """A model that withstands random light may not withstand an attack, so only attacks give the lower end."""
        high = first_failure.delta_e if first_failure else math.inf
        withstood = [point.delta_e for point in self.points if point.attack != RANDOM and point.delta_e < high]
        return Bracket(max(withstood, default=0.0), high)


def load_scene_audit(store: SessionStore) -> SceneAudit:
    results, runs = load_results(store)[MAIN_RESULTS], load_attack_runs(store)
    grey_cells = [cell for cell in results if cell.method == GREY]
    # Two levels can round to one pattern, and similar patterns share one control.
    unique_cells = {(cell.pattern, cell.pose): cell for cell in get_counted_cells(results) if cell.method != GREY}
    cells_by_pattern = group_by(unique_cells.values(), lambda cell: cell.pattern)
    points = [*_create_points(run, cells_by_pattern) for run in runs]
    delta_e_by_level = {point.cells[0].d_thr: point.delta_e for point in points}
    for cells in cells_by_pattern.values():
        if cells[0].method == RANDOM and cells[0].d_thr in delta_e_by_level:
            measured = compute_mean(cells, "delta_e_denoised") or 0
            delta_e = measured if measured >= MIN_DIRECT_DELTA_E else delta_e_by_level[cells[0].d_thr]
            points.append(CurvePoint(RANDOM, delta_e, None, cells))
    return SceneAudit(store, grey_cells, runs, sorted(points, key=lambda point: point.delta_e))


def compute_threshold(scenes: Sequence[SceneAudit]) -> Threshold | None:
    """Return the median over the objects that could be attacked, or None if there are none."""
    if not (attacked := [scene for scene in scenes if scene.points]):
        return None
    brackets = [scene.get_bracket() for scene in attacked]
    median_index = (len(brackets) - 1) // 2
    high = sorted(bracket.high for bracket in brackets)[median_index]
    delta_e = sorted(b.low if math.isinf(b.high) else b.high for b in brackets)[median_index]
    unit_brackets = brackets if len(attacked) > 1 else attacked[0].get_pose_brackets() or brackets
    interval, confidence = compute_median_interval(unit_brackets)
    interval = Bracket(min(interval.low, delta_e), max(interval.high, high))
    return Threshold(delta_e, delta_e < high, interval, confidence, "objects" if len(attacked) > 1 else "poses")


def compute_median_interval(brackets: Sequence[Bracket]) -> tuple[Bracket, float]:
    """Return the sign test's interval for the median, and its confidence, which is under 95% for under six units."""
    count = len(brackets)
    trimmed_count = max(0, int(binom.ppf((1 - CONFIDENCE_LEVEL) / 2, count, 0.5)) - 1)
    lows, highs = (sorted(ends) for ends in zip(*brackets, strict=True))
    confidence = 1 - 2 * float(binom.cdf(trimmed_count, count, 0.5))
    return Bracket(lows[trimmed_count], highs[-1 - trimmed_count]), confidence


def _create_points(run: AttackRun, cells_by_pattern: dict[str, list[Result]]) -> list[CurvePoint]:
    """Captures cannot resolve a very faint pattern. Its ΔE is the predicted one, calibrated on a stronger copy."""
    predicted = {path: delta_e for path, delta_e in run.predicted_delta_e.items() if path in cells_by_pattern}
    if not predicted:
        return []
    measured = {path: compute_mean(cells_by_pattern[path], "delta_e_denoised") or 0 for path in predicted}
    direct_paths = [path for path in predicted if measured[path] >= MIN_DIRECT_DELTA_E]
    reference = min(direct_paths, key=predicted.__getitem__, default=None)
    gain = measured[reference] / predicted[reference] if reference else 1.0
    return [
        CurvePoint(run.name, measured[path], compute_mean(cells, "delta_e_p99"), cells)
        if path in direct_paths
        else CurvePoint(run.name, gain * predicted[path], None, cells)
        for path in predicted
        for cells in [cells_by_pattern[path]]
    ]
