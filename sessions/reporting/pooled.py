"""Renders pooled results as CAPAA's Table I and Fig. 6, with confidence intervals and paired comparisons."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from labrig.core.csv_export import encode_csv
from labrig.core.grouping import group_by
from labrig.sessions.reporting import tables
from labrig.sessions.reporting.curves import Curve, compute_success_curves, render_pdf, render_svg
from labrig.sessions.reporting.html import encode_data_url, render_template
from labrig.sessions.reporting.latex import render_latex
from labrig.sessions.reporting.pooling import (
    MAX_COMPARED_METHODS,
    Comparison,
    Estimate,
    PooledRow,
    compare_methods,
    pool_samples,
)
from labrig.sessions.reporting.samples import Experiment, Sample, has_placeholder_subject
from labrig.sessions.reporting.tables import DELTA_E_COLUMNS, MISSING_VALUE, MetricColumn, Table

POOLED_FILES = ("table.csv", "table.tex", "curves.csv", "curves.pdf", "report.html")  # Every release writes these.
DISTANCE_COLUMNS = (MetricColumn("linf", "Linf", ".2f"), MetricColumn("l2", "L2", ".2f"))
ESTIMATE_COLUMNS = tuple(field.name for field in fields(Estimate))
# New columns go at the end, so that existing ones keep their positions.
ROW_COLUMNS = (
    *("goal", "method", "d_thr", "linf", "l2", "delta_e", "ssim", "success", "low", "high", "objects", "cells"),
    *("simulated", "delta_e_denoised", "delta_e_p99", "poses", "variant", "gradients", *Experiment._fields),
    *("sessions", "interval_over", "failed_cells"),
)
COMPARISON_COLUMNS = (
    *("goal", "poses", "first", "second", *ESTIMATE_COLUMNS, "higher", "lower", "p_value", "p_adjusted"),
    *(*(column.name for column in DELTA_E_COLUMNS), *Experiment._fields, "simulated"),
)
CURVE_COLUMNS = (
    *("panel", "method", "delta_e", "success", "low", "high", "delta_e_denoised", "delta_e_p99", "metric"),
    *Experiment._fields,
)
LINF_NOTE = "Linf is the papers' measure: the mean over pixels of the largest channel difference, not the maximum."
POSE_NOTES = {
    "all": "This averages sampled and unseen poses, as CAPAA's Table I does.",
    "planned": "This averages sampled and unseen poses, as CAPAA's Table I does, but no scoring poses.",
    "sampled": "Each row covers the poses that its method sampled, which may differ between methods.",
    "unseen": "Each row covers the poses that its method did not sample, which may differ between methods.",
}
COMPARISON_NOTE = (
    "Each row is the first method minus the second, on the cells that both have. Higher and lower count the objects, "
    "or a single object's repeats; p is their exact sign test, and adjusted is Holm's correction over this table."
)
PER_OBJECT_SETTINGS = ("scene", "seed", "directory", "exemplars")


@dataclass(frozen=True)
class _Section:
    experiment: Experiment
    title: str
    samples: Sequence[Sample]
    metric_columns: Sequence[MetricColumn]
    rows: list[PooledRow]
    rows_by_classifier: dict[str, list[PooledRow]]
    comparisons: list[Comparison]
    curves: list[Curve]


def render_pooled_report(
    experiments: Mapping[Experiment, Sequence[Sample]], is_simulated: bool
) -> tuple[dict[str, bytes], list[Table]]:
    """Return the report's files by name, and its main tables."""
    sections = [_create_section(experiment, samples, is_simulated) for experiment, samples in experiments.items()]
    page_sections: list[dict[str, Any]] = [
        {
            "title": section.title,
            "tables": [*_create_success_tables(section), *_create_comparison_tables(section)],
            "detail_tables": _create_classifier_tables(section),
            "curves": section.curves and encode_data_url(render_svg(section.curves, section.title), "svg+xml"),
            "samples": group_by(section.samples, lambda sample: sample.subject),
        }
        for section in sections
    ]
    main_tables = [*section["tables"] for section in page_sections]
    detail_tables = [*section["detail_tables"] for section in page_sections]
    metric_names = (column.name for section in sections for column in section.metric_columns)
    row_columns = list(dict.fromkeys([*ROW_COLUMNS, *metric_names]))

    def encode_rows(columns: Sequence[str], get_rows: Callable[[_Section], Iterable[dict[str, Any]]]) -> bytes:
        rows = (
            {**section.experiment._asdict(), "simulated": is_simulated, **_round_values(row)}
            for section in sections
            for row in get_rows(section)
        )
        return encode_csv(columns, rows)

    files = {
        "table.csv": encode_rows(row_columns, lambda section: map(_flatten_row, section.rows)),
        "classifiers.csv": encode_rows([*row_columns, "ensemble"], _flatten_classifier_rows),
        "comparisons.csv": encode_rows(
            COMPARISON_COLUMNS, lambda section: map(_flatten_comparison, section.comparisons)
        ),
        "curves.csv": encode_rows(CURVE_COLUMNS, lambda section: (*_flatten_curve(c) for c in section.curves)),
        "table.tex": "\n".join(map(render_latex, [*main_tables, *detail_tables])).encode(),
        "curves.pdf": render_pdf({section.title: section.curves for section in sections}),
        "report.html": render_template("pooled.html", sections=page_sections, is_simulated=is_simulated).encode(),
    }
    return files, main_tables


def _create_section(experiment: Experiment, samples: Sequence[Sample], is_simulated: bool) -> _Section:
    cells = [*sample.cells for sample in samples]
    columns = [*DISTANCE_COLUMNS, *tables.get_metric_columns(cells)]
    rows_by_classifier = {
        name: pool_samples([replace(s, cells=[c for c in s.cells if c.classifier == name]) for s in samples], columns)
        for name in dict.fromkeys(cell.classifier for cell in cells)
    }
    title = f"{experiment.format_title()} (simulated)" if is_simulated else experiment.format_title()
    rows, comparisons, curves = (
        pool_samples(samples, columns),
        compare_methods(samples),
        compute_success_curves(samples),
    )
    return _Section(experiment, title, samples, columns, rows, rows_by_classifier, comparisons, curves)


def _flatten_row(row: PooledRow) -> dict[str, Any]:
    return {**row.metrics, **vars(row), **row.method._asdict(), **vars(row.estimate)}


def _flatten_classifier_rows(section: _Section) -> Iterator[dict[str, Any]]:
    for name, rows in section.rows_by_classifier.items():
        yield from (_flatten_row(row) | {"classifier": name, "ensemble": section.experiment.classifier} for row in rows)


def _flatten_comparison(item: Comparison) -> dict[str, Any]:
    names = {"first": item.first.format_label(), "second": item.second.format_label()}
    return {**vars(item), **names, **vars(item.estimate), **item.metrics}


def _flatten_curve(curve: Curve) -> Iterator[dict[str, Any]]:
    """A point's threshold is in the column that its `metric` names."""
    columns = {curve.metric.name: curve.thresholds, "success": curve.success}
    columns |= dict(zip(("low", "high"), curve.interval or (), strict=False))
    for point in zip(*columns.values(), strict=True):
        values = dict(zip(columns, point, strict=True))
        yield {"panel": curve.panel, "method": curve.method, "metric": curve.metric.name, **values}


def _round_values(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: float(f"{value:.5g}") if isinstance(value, float) else value for name, value in row.items()}


def _create_success_tables(section: _Section) -> Iterator[Table]:
    notes = [*_describe_intervals(row.estimate for row in section.rows), LINF_NOTE, *_create_section_notes(section)]
    for (goal, poses), rows in group_by(section.rows, lambda row: (row.goal, row.poses)).items():
        formatted_rows = [_format_row(row, section.metric_columns) for row in rows]
        title = f"{goal.capitalize()}, {poses} poses: {section.title}"
        yield tables.create_table(title, formatted_rows, [POSE_NOTES[poses], *notes])


def _create_classifier_tables(section: _Section) -> list[Table]:
    if len(section.rows_by_classifier) == 1:
        return []
    items = [(name, row) for name, rows in section.rows_by_classifier.items() for row in rows]
    return [
        tables.create_table(
            f"{goal.capitalize()}, {poses} poses, by classifier: {section.title}",
            [{"classifier": name, **_format_row(row, DELTA_E_COLUMNS)} for name, row in group],
            _describe_intervals(row.estimate for _, row in group),
        )
        for (goal, poses), group in group_by(items, lambda item: (item[1].goal, item[1].poses)).items()
    ]


def _create_comparison_tables(section: _Section) -> list[Table]:
    rows = [
        {
            "goal": item.goal,
            "poses": item.poses,
            "first": item.first.format_label(),
            "second": item.second.format_label(),
            **_format_estimate(item.estimate, "+"),
            "higher, lower": f"{item.higher}, {item.lower}",
            "p, adjusted": f"{item.p_value:.2g}, {item.p_adjusted:.2g}",
            **{c.title: c._replace(number_format="+.2f").format_value(item.metrics[c.name]) for c in DELTA_E_COLUMNS},
        }
        for item in section.comparisons
    ]
    notes = [COMPARISON_NOTE, *_describe_intervals(item.estimate for item in section.comparisons)]
    attack_names = {
        (cell.method, cell.variant) for s in section.samples for cell in s.cells if not tables.is_control(cell)
    }
    if len(attack_names) > MAX_COMPARED_METHODS:
        notes.append(f"Only the first {MAX_COMPARED_METHODS} methods are compared with each other.")
    return [tables.create_table(f"Paired differences: {section.title}", rows, notes)] if rows else []


def _format_row(row: PooledRow, metric_columns: Sequence[MetricColumn]) -> dict[str, str]:
    d_thr = row.method.d_thr
    return {
        "method": row.method.format_name(),
        "gradients": row.method.gradients,
        "d_thr": f"{d_thr:g}" if isinstance(d_thr, float) else str(d_thr or ""),
        **{column.title: column.format_value(row.metrics[column.name]) for column in metric_columns},
        **_format_estimate(row.estimate),
        "attack failed": f"{row.failed_cells} cells" if row.failed_cells else "",
    }


def _format_estimate(estimate: Estimate, sign: str = "") -> dict[str, str]:
    success = interval = MISSING_VALUE
    if estimate.success is not None and estimate.low is not None:
        success = f"{estimate.success:{sign}.1%}"
        interval = f"{100 * estimate.low:{sign}.0f}{' to ' if sign else '–'}{estimate.high:{sign}.0%}"
    counts = f"{estimate.objects}, {estimate.sessions}, {estimate.cells}"
    return {"success": success, "interval": interval, "objects, sessions, cells": counts}


def _describe_intervals(estimates: Iterable[Estimate]) -> list[str]:
    units = {estimate.interval_over for estimate in estimates}
    notes = {
        "objects": "Intervals are 95%, over objects, each of which counts once.",
        "repeats": "For one object, the interval is 95% over its sessions, and says nothing of other objects.",
    }
    return [note for unit, note in notes.items() if unit in units]


def _create_section_notes(section: _Section) -> list[str]:
    notes = [tables.NON_ADAPTIVE_NOTE] if section.experiment.evaluation == tables.NON_ADAPTIVE else []
    unnamed_sessions = [sample.session_name for sample in section.samples if has_placeholder_subject(sample.metadata)]
    if len(unnamed_sessions) > 1:
        notes.append(
            f"{', '.join(unnamed_sessions)} name no object, so each counts as one. If some show the same object, give "
            "them the same subject in session.json."
        )
    if keys := _find_differing_settings(section.samples):
        notes.append(f"The sessions differ in {', '.join(keys)}.")
    return [*notes, *tables.create_notes([*sample.cells for sample in section.samples])]


def _find_differing_settings(samples: Sequence[Sample]) -> list[str]:
    """Return the keys of the plans' tables, and of the mock bench's, that have several values."""
    values: dict[str, set[str]] = {}
    for sample in samples:
        for table_name, table in (sample.metadata.plan | {"mock": sample.metadata.rig.get("mock")}).items():
            for key, value in table.items() if isinstance(table, dict) else ():
                if key not in PER_OBJECT_SETTINGS:
                    values.setdefault(f"{table_name}.{key}", set()).add(repr(value))
    return [key for key, distinct_values in values.items() if len(distinct_values) > 1]
