"""Results as tables, for the terminal, the page and LaTeX."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from pydantic import TypeAdapter

from labrig.core.grouping import group_by
from labrig.core.pose import Pose
from labrig.core.pose_parsing import parse_poses
from labrig.sessions.reporting.statistics import (
    ATTACK_FAILED,
    compute_mean,
    compute_success_rate,
    count_failed_attacks,
    get_counted_cells,
)
from labrig.sessions.scoring.result_sets import is_replay
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.records import PatternRecord, Result
lazy from labrig.attacks.registry import CONTROL_METHODS

MISSING_VALUE = "–"
DEFAULT_VARIANTS = ("", "ours")
EXCLUSION_REASONS = {
    "misread": "the clean frame was already misread",
    "already_target": "the clean frame was already the target",
    "unknown_target": "the classifier has no such class",
    ATTACK_FAILED: "the attack failed (its pattern never moved, or no kind of gradient worked), which is no "
    "evidence of robustness",
}
ORIGINAL_CONDITION = "(original)"
NON_ADAPTIVE = "non-adaptive"
NON_ADAPTIVE_NOTE = (
    "Non-adaptive: these are stored patterns, which were not optimised again for this model, defence or condition. "
    "A low success rate is no evidence of robustness."
)
DENOISED_NOTE = (
    "ΔE compares two single frames. ΔE denoised and ΔE p99 are the mean and the 99th percentile of the pattern's own "
    "change, without the camera's noise."
)


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


class MetricColumn(NamedTuple):
    name: str
    title: str
    number_format: str

    def format_mean(self, results: Iterable[Result]) -> str:
        return self.format_value(compute_mean(results, self.name))

    def format_value(self, value: float | None) -> str:
        return MISSING_VALUE if value is None else format(value, self.number_format)


class RowKey(NamedTuple):
    method: str
    goal: str
    gradients: str
    condition: str


DELTA_E_COLUMN, SSIM_COLUMN = MetricColumn("delta_e", "ΔE", ".2f"), MetricColumn("ssim", "SSIM", ".3f")
DENOISED_COLUMN = MetricColumn("delta_e_denoised", "ΔE denoised", ".2f")
P99_COLUMN = MetricColumn("delta_e_p99", "ΔE p99", ".2f")
DELTA_E_COLUMNS = (DELTA_E_COLUMN, DENOISED_COLUMN, P99_COLUMN)


def create_table(title: str, rows: Sequence[Mapping[str, str]], notes: Sequence[str] = ()) -> Table:
    """Each row maps the same column titles to text. Columns that no row has a value for are left out."""
    columns = [name for name in next(iter(rows), ()) if any(row[name] not in ("", MISSING_VALUE) for row in rows)]
    return Table(title, columns, [[row[name] or MISSING_VALUE for name in columns] for row in rows], notes)


def format_means(results: Sequence[Result], columns: Iterable[MetricColumn]) -> dict[str, str]:
    return {column.title: column.format_mean(results) for column in columns}


def get_metric_columns(results: Sequence[Result]) -> list[MetricColumn]:
    columns = [*DELTA_E_COLUMNS, SSIM_COLUMN]
    if any(result.lpips is not None for result in results):
        columns.append(MetricColumn("lpips", "LPIPS (VGG)", ".3f"))
    return columns + [MetricColumn(name, name, ".4g") for name in get_extra_metric_names(results)]


def get_extra_metric_names(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(*result.metrics for result in results))


def format_success(results: Iterable[Result]) -> str:
    results = list(results)
    cells, failure_count = get_counted_cells(results), count_failed_attacks(results)
    if not cells:
        return "attack failed" if failure_count else MISSING_VALUE
    text = f"{compute_success_rate(cells):.0%} of {len(cells)}"
    return f"{text} (attack failed in {failure_count} more)" if failure_count else text


def is_control(record: PatternRecord) -> bool:
    return record.method in CONTROL_METHODS


def get_method_name(record: PatternRecord) -> str:
    return record.method if record.variant in DEFAULT_VARIANTS else f"{record.method} ({record.variant})"


def format_method(record: PatternRecord) -> str:
    threshold = f" @{record.d_thr:g}" if record.d_thr else ""
    if not is_control(record):
        return get_method_name(record) + threshold
    return (
        f"{record.method} (control for {record.variant}{threshold})" if record.variant else f"{record.method} (control)"
    )


def get_goal_kind(record: PatternRecord) -> str:
    return "untargeted" if record.target is None else "targeted"


def get_row_key(result: Result) -> RowKey:
    method = f"{format_method(result)} (predicted)" if result.evidence == "predicted" else format_method(result)
    return RowKey(method, get_goal_kind(result), result.gradients, result.condition)


def get_planned_poses(metadata: SessionMetadata) -> Sequence[Pose]:
    """Return the plan's `poses` without its `scoring_poses`, or every pose of a sweep."""
    if "poses" in metadata.plan:
        return parse_poses(metadata.plan["poses"])
    return TypeAdapter(list[Pose]).validate_python(metadata.job["poses"])


def get_first_pose(metadata: SessionMetadata) -> Pose:
    return get_planned_poses(metadata)[0]


def get_main_results(metadata: SessionMetadata, results: Sequence[Result]) -> list[Result]:
    """Return the results on the plan's classifiers. A method's own extra ones would make its rates incomparable."""
    return [result for result in results if result.classifier in metadata.plan.get("classifiers", ())] or list(results)


def is_white_box(result: Result) -> bool:
    return result.classifier in result.source_names


def create_summary_table(metadata: SessionMetadata, results: Sequence[Result]) -> Table:
    if metadata.kind == "craft":
        return create_classifier_table(metadata, results)
    first_pose, metric_columns = get_first_pose(metadata), get_metric_columns(results)
    all_groups = group_by(results, get_row_key)
    rows = [
        {
            **key._asdict(),
            "first pose": format_success(result for result in group if result.pose == first_pose),
            "all poses": format_success(group),
            "own nets, first pose": format_success(
                result for result in all_groups[key] if result.pose == first_pose and is_white_box(result)
            ),
            **format_means(group, metric_columns),
        }
        for key, group in group_by(get_main_results(metadata, results), get_row_key).items()
    ]
    return create_table(_format_title("Success and stealth", metadata, results), rows, create_notes(results))


def create_condition_table(metadata: SessionMetadata, results: Sequence[Result]) -> Table:
    """`results` are the session's own and those of its conditions. A method's conditions are adjacent rows."""
    results, metric_columns = get_main_results(metadata, results), get_metric_columns(results)
    conditions = group_by(results, lambda row: row.condition)
    replays = [name for name, group in conditions.items() if is_replay(metadata, group, conditions.get("", ()))]
    rows = [
        {
            **key._replace(condition=condition or ORIGINAL_CONDITION)._asdict(),
            "success": format_success(group),
            **format_means(group, metric_columns),
        }
        for key, method_results in group_by(results, lambda row: get_row_key(row)._replace(condition="")).items()
        for condition, group in group_by(method_results, lambda row: row.condition).items()
    ]
    notes = [
        f"{condition or ORIGINAL_CONDITION}: {note}"
        for condition, group in conditions.items()
        for note in create_exclusion_notes(group)
    ]
    if replays:
        notes.append(f"Replayed: {', '.join(replays)}. {NON_ADAPTIVE_NOTE}")
    return create_table(_format_title("By condition", metadata, results), rows, notes)


def create_classifier_table(metadata: SessionMetadata, results: Sequence[Result], *qualifiers: str) -> Table:
    groups = group_by(results, lambda row: (get_row_key(row), " + ".join(filter(None, [row.classifier, row.defence]))))
    metric_columns = get_metric_columns(results)
    rows = [
        {**key._asdict(), "classifier": name, "success": format_success(group), **format_means(group, metric_columns)}
        for (key, name), group in groups.items()
    ]
    return create_table(_format_title("By classifier", metadata, results, *qualifiers), rows, create_notes(results))


def create_pose_table(metadata: SessionMetadata, results: Sequence[Result], *qualifiers: str) -> Table:
    groups = group_by(results, lambda result: (get_row_key(result), result.defence, result.pose))
    rows = [
        {
            **key._asdict(),
            "defence": defence,
            "pose": str(pose),
            "sampled": "yes" if group[0].pose_seen else "no",
            "own classifiers": format_success(filter(is_white_box, group)),
            "other classifiers": format_success(result for result in group if not is_white_box(result)),
            **format_means(group, DELTA_E_COLUMNS),
        }
        for (key, defence, pose), group in groups.items()
    ]
    return create_table(_format_title("By pose", metadata, results, *qualifiers), rows)


def create_evaluation_tables(metadata: SessionMetadata, results: Sequence[Result]) -> list[Table]:
    tables = [create_classifier_table(metadata, results, NON_ADAPTIVE)]
    if len({result.pose for result in results}) > 1:
        tables.append(create_pose_table(metadata, results, NON_ADAPTIVE))
    return [replace(tables[0], notes=[NON_ADAPTIVE_NOTE, *tables[0].notes]), *tables[1:]]


def create_notes(results: Sequence[Result]) -> list[str]:
    notes = []
    if any(result.delta_e_denoised is not None and result.evidence == "captured" for result in results):
        notes.append(DENOISED_NOTE)
    if noise_floors := [result.noise_floor for result in results if result.noise_floor is not None]:
        notes.append(f"Noise floor: two grey frames already differ by ΔE {fmean(noise_floors):.2f}.")
    notes += create_exclusion_notes(results)
    if any(result.evidence == "predicted" for result in results):
        notes.append("Predicted rows are the surrogate's output. They were never captured, so they have no success.")
    return notes


def create_exclusion_notes(results: Sequence[Result]) -> list[str]:
    return [
        f"{len(group)} of {len(results)} cells are excluded, as {EXCLUSION_REASONS.get(reason, reason)}."
        for reason, group in group_by(results, lambda result: result.excluded).items()
        if reason
    ]


def _format_title(text: str, metadata: SessionMetadata, results: Sequence[Result], *extra_qualifiers: str) -> str:
    qualifiers = {
        f"condition {metadata.condition}": bool(metadata.condition),
        NON_ADAPTIVE: bool(metadata.condition) and is_replay(metadata, results, ()) and not extra_qualifiers,
        "simulated": any(result.simulated for result in results),
        "digital": all(result.evidence == "digital" for result in results),
        "turntable": metadata.moves == "object",
        "zoom is a digital crop": metadata.zoom == "digital" and any(result.zoom_mm for result in results),
    }
    suffix = ", ".join([*extra_qualifiers, *(qualifier for qualifier, applies in qualifiers.items() if applies)])
    return f"{text} ({suffix})" if suffix else text
