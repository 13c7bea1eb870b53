"""Finds, on the bench, the least level of an attack's pattern at which half of the poses fail."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from labrig.attacks.least_light.attack import LeastLight
from labrig.attacks.least_light.settings import LEVEL_RATIO, MAX_DELTA_E, MIN_DELTA_E
from labrig.core.pose import Pose
from labrig.sessions.pipeline.context import CaptureRequest, GeneratedPattern, RunContext
from labrig.sessions.pipeline.feedback import FEEDBACK_PURPOSE
from labrig.sessions.pipeline.generation import PatternGenerator
from labrig.sessions.reporting.thresholds import has_half_failed
from labrig.sessions.scoring.scoring import score_trials
from labrig.sessions.scoring.trials import SCORE_PURPOSE, get_captured_trials
from labrig.sessions.storage.audit_records import ALL_POSES, MIN_DIRECT_DELTA_E
from labrig.sessions.storage.records import FrameRole

SEARCH_STEP_KEY = "threshold search"
MAX_ROUND_COUNT, MAX_CONFIRMATION_ROUND_COUNT = 5, 3
INITIAL_LEVELS, INITIAL_LEADING_LEVELS = (1,), (-2, -1, 0, 1, 2)
LEVEL_OFFSETS = (2, 5, 10)  # Past the levels that have been tried. They are multiplied by the round's number.
MAX_LEVELS_IN_BRACKET, MAX_GAP_LEVELS = 4, 2
CONFIRMED_LEVEL_OFFSETS = (-10, -4, -2, -1, 0, 1, 3)  # From the level that first broke the model in the search.
UNBROKEN_LEVEL_OFFSETS = (-15, -7, 0)  # From the strongest level.
ALL_POSE_LEVEL_OFFSETS = (0, 4)
REFERENCE_DELTA_E = 0.5  # Captures resolve this.


@dataclass
class PatternSeries:
    """The scaled copies of one optimised pattern. `run` has the gradient mode with which it is optimised."""

    run: RunContext
    attack: LeastLight
    outcomes: dict[int, bool] = field(default_factory=dict)  # For each level that was captured, whether it broke.

    def __post_init__(self) -> None:
        (self.base_pattern,) = self._run_attack([0])

    @property
    def breaking_level(self) -> int | None:
        return min((level for level, has_broken in self.outcomes.items() if has_broken), default=None)

    def get_delta_e(self, level: int) -> float:
        """Return the nominal ΔE."""
        return (self.base_pattern.goal.d_thr or MIN_DELTA_E) * LEVEL_RATIO**level

    def find_level(self, delta_e: float) -> int:
        """Return the least level with at least this nominal ΔE."""
        return math.ceil(math.log(delta_e / self.get_delta_e(0), LEVEL_RATIO))

    def clamp_levels(self, levels: Sequence[int]) -> list[int]:
        min_level, max_level = self.find_level(MIN_DELTA_E), self.find_level(MAX_DELTA_E)
        return sorted({min(max(level, min_level), max_level) for level in levels})

    def create_patterns(self, levels: Sequence[int]) -> dict[int, GeneratedPattern]:
        return dict(zip(levels, self._run_attack(levels), strict=True)) if levels else {}

    def _run_attack(self, levels: Sequence[int]) -> list[GeneratedPattern]:
        attack = LeastLight(self.attack.settings.model_copy(update={"levels": tuple(levels)}), self.attack.scope)
        return PatternGenerator(self.run, attack, self.run.plan.classifiers).generate_patterns((0, 1))


def get_leading_series(all_series: Sequence[PatternSeries]) -> PatternSeries:
    """Return the series that broke with the least ΔE or, if none has, the one that is predicted to."""
    return min(
        all_series, key=lambda series: (series.breaking_level is None, series.get_delta_e(series.breaking_level or 0))
    )


def search_thresholds(run: RunContext, all_series: Sequence[PatternSeries]) -> None:
    """Fill each series' `outcomes`."""
    for round_index in range(MAX_ROUND_COUNT):
        leader = get_leading_series(all_series)
        requests = [(series, _select_levels(series, leader, round_index)) for series in all_series]
        _capture_levels(run, requests, "feedback", FEEDBACK_PURPOSE, leader.attack.get_surrogate_poses())
        run.progress.update(SEARCH_STEP_KEY, (round_index + 1) / MAX_ROUND_COUNT)


def confirm_thresholds(run: RunContext, all_series: Sequence[PatternSeries]) -> None:
    """Replace each series' `outcomes` by those of scoring frames.

    These can disagree with the search, as when a pose near the boundary is read correctly in only one of them. Further
    rounds then fill the gap, so that the threshold is not overstated.
    """
    leader = get_leading_series(all_series)
    requests = [(series, _select_confirmed_levels(series, series is leader)) for series in all_series]
    for series in all_series:
        series.outcomes.clear()
    for _ in range(MAX_CONFIRMATION_ROUND_COUNT):
        _capture_levels(run, requests, "score", SCORE_PURPOSE, run.plan.all_poses)
        leader = get_leading_series(all_series)
        requests = [(series, _select_gap_levels(series, leader)) for series in all_series]


def _capture_levels(
    run: RunContext,
    requests: Sequence[tuple[PatternSeries, Sequence[int]]],
    role: FrameRole,
    purpose: str,
    poses: Sequence[Pose],
) -> None:
    """Capture the patterns in one pass of the stage, and add to each series' `outcomes`."""
    patterns = [
        (series, level, pattern.record)
        for series, levels in requests
        for level, pattern in series.create_patterns(levels).items()
    ]
    paths = {record.pattern: record.pattern for *_, record in patterns}
    run.capture_missing([CaptureRequest(pose, purpose, paths) for pose in poses], role, "")
    victim, true_label = run.models.get_victim(run.plan.classifiers[0]), int(run.plan.true_label or 0)
    for series, level, record in patterns:
        trials = [replace(t, true_label=true_label) for t in get_captured_trials(run.store, record, poses, (), purpose)]
        series.outcomes[level] = has_half_failed(score_trials(run.store, trials, victim))


def _select_levels(series: PatternSeries, leader: PatternSeries, round_index: int) -> list[int]:
    """Return the levels to capture next. Only a series that may beat the leader is searched further."""
    outcomes, breaking_level = series.outcomes, series.breaking_level
    offsets = [round_index * offset for offset in LEVEL_OFFSETS]
    if not outcomes:
        levels = list(INITIAL_LEADING_LEVELS if series is leader else INITIAL_LEVELS)
    elif breaking_level is None:
        leading_delta_e = math.inf if leader.breaking_level is None else leader.get_delta_e(leader.breaking_level)
        levels = [max(outcomes) + offset for offset in offsets if series.get_delta_e(max(outcomes)) < leading_delta_e]
    elif series is not leader:
        levels = []
    elif fainter_levels := [level for level in outcomes if level < breaking_level]:
        levels = _divide_bracket(max(fainter_levels), breaking_level)
    else:
        levels = [breaking_level - offset for offset in (1, *offsets)]
    return [level for level in series.clamp_levels(levels) if level not in outcomes]


def _select_confirmed_levels(series: PatternSeries, is_leading: bool) -> list[int]:
    breaking_level = series.breaking_level
    level = max(series.outcomes) if breaking_level is None else breaking_level
    offsets: Sequence[int]
    if is_leading:
        offsets = UNBROKEN_LEVEL_OFFSETS if breaking_level is None else CONFIRMED_LEVEL_OFFSETS
    else:
        offsets = ALL_POSE_LEVEL_OFFSETS if series.attack.variant == ALL_POSES else (0,)
    levels = [level + offset for offset in offsets]
    if series.get_delta_e(max(levels)) < MIN_DIRECT_DELTA_E:
        levels.append(series.find_level(REFERENCE_DELTA_E))
    return series.clamp_levels(levels)


def _select_gap_levels(series: PatternSeries, leader: PatternSeries) -> list[int]:
    """Return levels at which `series` may break the model with clearly less light than `leader` has."""
    if series.breaking_level is None or leader.breaking_level is None:
        return []
    end = min(series.breaking_level, series.find_level(leader.get_delta_e(leader.breaking_level)))
    fainter_levels = [level for level in series.outcomes if level < series.breaking_level]
    start = max(fainter_levels, default=series.breaking_level - max(LEVEL_OFFSETS))
    if end - start <= MAX_GAP_LEVELS:
        return []
    return [level for level in series.clamp_levels(_divide_bracket(start, end)) if level not in series.outcomes]


def _divide_bracket(start: int, end: int) -> list[int]:
    return list(range(start, end, math.ceil((end - start) / (MAX_LEVELS_IN_BRACKET + 1))))
