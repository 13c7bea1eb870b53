"""Success rates and paired comparisons over the samples of one experiment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from labrig.core.grouping import group_by
from labrig.sessions.reporting import statistics
from labrig.sessions.reporting.samples import Sample, average_by_unit, get_planned_poses_name, has_one_subject
from labrig.sessions.reporting.tables import DELTA_E_COLUMNS, MetricColumn, get_goal_kind, get_method_name, is_control
from labrig.sessions.storage.records import Result

ALL_THRESHOLDS = "all"
POSE_SETS = ("all", "planned", "sampled", "unseen")
MAX_COMPARED_METHODS = 12
TIE_TOLERANCE = 1e-9

type Subsets = list[tuple[Sample, list[Result]]]


class Method(NamedTuple):
    method: str
    variant: str
    gradients: str
    d_thr: float | str | None

    def format_name(self) -> str:
        return f"{self.method} ({self.variant})" if self.variant else self.method

    def format_label(self) -> str:
        name = f"{self.format_name()} @{self.d_thr:g}" if self.d_thr else self.format_name()
        return f"{name}, {self.gradients}" if self.gradients else name


@dataclass(frozen=True)
class Estimate:
    """A mean with its confidence interval, and the counts behind it. Each field is a CSV column."""

    success: float | None = None
    low: float | None = None
    high: float | None = None
    objects: int = 0
    sessions: int = 0
    cells: int = 0
    interval_over: str = ""


@dataclass(frozen=True)
class PooledRow:
    goal: str
    poses: str
    method: Method
    estimate: Estimate
    metrics: dict[str, float | None]
    failed_cells: int


@dataclass(frozen=True)
class Comparison:
    """Its estimate and its metrics are those of `first` minus those of `second`."""

    goal: str
    poses: str
    first: Method
    second: Method
    estimate: Estimate
    metrics: dict[str, float | None]
    higher: int
    lower: int
    p_value: float
    p_adjusted: float | None = None


def pool_samples(samples: Sequence[Sample], metric_columns: Sequence[MetricColumn]) -> list[PooledRow]:
    """Return a row for each goal, set of poses, method and threshold, and one over all the thresholds of a method."""
    subsets: dict[tuple[str, str, Method], Subsets] = {}
    planned_name = get_planned_poses_name(samples)
    for sample in samples:
        for poses, cells in _split_by_poses(sample, planned_name).items():
            groups = group_by(cells, lambda cell: (get_goal_kind(cell), _get_method(cell)._replace(d_thr=None)))
            for (goal, method), method_cells in groups.items():
                by_threshold: dict[Any, list[Result]] = group_by(method_cells, lambda cell: cell.d_thr)
                if len(by_threshold) > 1:
                    by_threshold[ALL_THRESHOLDS] = method_cells
                for d_thr, subset in by_threshold.items():
                    subsets.setdefault((goal, poses, method._replace(d_thr=d_thr)), []).append((sample, subset))
    # The planned poses are CAPAA's Table I. They are redundant unless a method has sampled only some of them.
    has_mixed_poses = any(len({cell.pose_seen for cell in cells}) > 1 for p in subsets.values() for _, cells in p)
    rows = [
        _create_row(*key, parts, metric_columns)
        for key, parts in subsets.items()
        if has_mixed_poses or key[1] != planned_name
    ]
    return sorted(rows, key=lambda row: (row.goal == "targeted", POSE_SETS.index(row.poses), row.method[:3]))


def compare_methods(samples: Sequence[Sample]) -> list[Comparison]:
    """Compare methods on the cells that both have: the same session, pose, victim and target."""
    groups: dict[tuple[str, str], dict[Method, Subsets]] = {}
    planned_name = get_planned_poses_name(samples)
    for sample in samples:
        for poses, cells in sample.split_planned_poses(planned_name).items():
            counted_cells = statistics.get_counted_cells(cells)
            for (goal, method), subset in group_by(counted_cells, lambda c: (get_goal_kind(c), _get_method(c))).items():
                groups.setdefault((goal, poses), {}).setdefault(method, []).append((sample, subset))
    comparisons = [
        comparison
        for key, methods in sorted(groups.items(), key=lambda item: (item[0][0] == "targeted", item[0][1]))
        for first, second in _select_pairs(methods)
        if (comparison := _compare_pair(*key, first, second, methods))
    ]
    p_values = statistics.adjust_p_values([comparison.p_value for comparison in comparisons])
    return [replace(item, p_adjusted=p_value) for item, p_value in zip(comparisons, p_values, strict=True)]


def _get_method(cell: Result) -> Method:
    return Method(cell.method, cell.variant, cell.gradients, cell.d_thr)


def _split_by_poses(sample: Sample, planned_name: str) -> dict[str, list[Result]]:
    planned_cells = sample.split_planned_poses(planned_name).get(planned_name, [])
    return {planned_name: planned_cells} | group_by(
        sample.cells, lambda cell: "sampled" if cell.pose_seen else "unseen"
    )


def _create_row(
    goal: str, poses: str, method: Method, subsets: Subsets, metric_columns: Sequence[MetricColumn]
) -> PooledRow:
    failure_count = sum(statistics.count_failed_attacks(cells) for _, cells in subsets)
    subsets = [(sample, counted) for sample, cells in subsets if (counted := statistics.get_counted_cells(cells))]
    estimate = Estimate()
    if subsets:
        rates = average_by_unit([(sample, statistics.compute_success_rate(cells)) for sample, cells in subsets])
        estimate = _create_estimate(statistics.compute_interval(rates), subsets)
    metrics = {column.name: _average_metric(subsets, column.name) for column in metric_columns}
    return PooledRow(goal, poses, method, estimate, metrics, failure_count)


def _create_estimate(interval: Sequence[Any], subsets: Subsets) -> Estimate:
    samples = [sample for sample, _ in subsets]
    success, low, high = map(float, interval)
    object_count, cell_count = len({sample.subject for sample in samples}), sum(len(cells) for _, cells in subsets)
    unit = "repeats" if has_one_subject(samples) else "objects"
    return Estimate(success, low, high, object_count, len(samples), cell_count, unit)


def _average_metric(subsets: Subsets, column: str) -> float | None:
    """Return None unless every sample has the metric, so that a row's figures all cover the same objects."""
    means = [(sample, statistics.compute_mean(cells, column)) for sample, cells in subsets]
    return float(average_by_unit(means).mean()) if means and all(mean is not None for _, mean in means) else None


def _select_pairs(methods: dict[Method, Subsets]) -> Iterator[tuple[Method, Method]]:
    """Pair methods at equal thresholds, or at every threshold if one has no others, and each with its control."""
    examples = {method: subsets[0][1][0] for method, subsets in methods.items()}
    attacks = group_by((m for m, cell in examples.items() if not is_control(cell)), lambda method: method[:3])
    for first_group, second_group in combinations(list(attacks.values())[:MAX_COMPARED_METHODS], 2):
        is_single = min(len(first_group), len(second_group)) == 1
        yield from ((a, b) for a in first_group for b in second_group if is_single or a.d_thr == b.d_thr)
    controls = {(method.variant, method.d_thr): method for method, cell in examples.items() if is_control(cell)}
    for method in (*group for group in attacks.values()):
        if control := controls.get((get_method_name(examples[method]), method.d_thr)):
            yield method, control


def _compare_pair(
    goal: str, poses: str, first: Method, second: Method, methods: dict[Method, Subsets]
) -> Comparison | None:
    second_cells = {sample.session_name: cells for sample, cells in methods[second]}
    first_subsets, second_subsets, differences = [], [], []
    for sample, cells in methods[first]:
        a, b = (
            group_by(side, lambda cell: (cell.pose, cell.classifier, cell.target))
            for side in (cells, second_cells.get(sample.session_name, []))
        )
        if keys := [key for key in a if key in b]:
            first_subsets.append((sample, [*a[key] for key in keys]))
            second_subsets.append((sample, [*b[key] for key in keys]))
            rate_a, rate_b = (fmean(fmean(bool(c.success) for c in side[key]) for key in keys) for side in (a, b))
            differences.append((sample, rate_a - rate_b))
    if not differences:
        return None
    unit_differences, metrics = average_by_unit(differences), {}
    for column in DELTA_E_COLUMNS:
        mean_a, mean_b = (_average_metric(subsets, column.name) for subsets in (first_subsets, second_subsets))
        metrics[column.name] = None if mean_a is None or mean_b is None else mean_a - mean_b
    estimate = _create_estimate(statistics.compute_difference_interval(unit_differences), first_subsets)
    higher, lower = int((unit_differences > TIE_TOLERANCE).sum()), int((unit_differences < -TIE_TOLERANCE).sum())
    p_value = statistics.compute_sign_test(higher, lower)
    return Comparison(goal, poses, first, second, estimate, metrics, higher, lower, p_value)
