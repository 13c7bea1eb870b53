"""Builds the live page's grid of patterns, poses and verdicts."""

from collections.abc import Sequence
from itertools import islice

from labrig.core.grouping import group_by
from labrig.sessions.live.status import CellVerdict, Grid, GridCell, GridRow
from labrig.sessions.reporting.tables import format_method
from labrig.sessions.storage.records import PatternRecord, Result

MAX_ROW_COUNT, MAX_COLUMN_COUNT = 60, 25


def create_grid(records: Sequence[PatternRecord]) -> Grid:
    """Each record gives a row. Those that are results also give its cells."""
    groups = group_by(records, lambda record: (_format_label(record), record.source, record.pattern))
    rows = [
        GridRow(label=label, pattern=pattern, cells=_create_cells([item for item in group if isinstance(item, Result)]))
        for (label, _, pattern), group in islice(groups.items(), MAX_ROW_COUNT)
    ]
    return Grid(rows=rows, total_row_count=len(groups))


def _format_label(record: PatternRecord) -> str:
    goal = "untargeted" if record.target is None else f"→ {record.target_name}"
    return f"{format_method(record)}, {goal}"


def _create_cells(results: list[Result]) -> list[GridCell]:
    return [
        GridCell(pose=pose, frame=group[0].frame, verdicts=list(map(_create_verdict, group)))
        for pose, group in islice(group_by(results, lambda result: result.pose).items(), MAX_COLUMN_COUNT)
    ]


def _create_verdict(result: Result) -> CellVerdict:
    is_excluded = result.excluded or result.success is None
    return CellVerdict(
        victim=result.classifier,
        outcome="excluded" if is_excluded else "success" if result.success else "failure",
        predicted_name=result.predicted_name,
    )
