"""An audit's ranking, its card for each model, and its CSV files."""

import io
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from statistics import fmean
from typing import Any

lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure

from labrig.core.csv_export import encode_csv
from labrig.core.grouping import group_by
from labrig.core.images import encode_image
from labrig.sessions.reporting.curves import PLOT_SETTINGS
from labrig.sessions.reporting.html import encode_data_url, render_template
from labrig.sessions.reporting.page_images import PageImages
from labrig.sessions.reporting.tables import MISSING_VALUE, Table, create_table
from labrig.sessions.reporting.thresholds import RANDOM, SceneAudit, compute_threshold
from labrig.sessions.storage.audit_records import ALL_POSES, QUERIES, TRANSFER, WHITE_BOX, get_audit_job

ATTACK_COLOURS = {WHITE_BOX: "C3", ALL_POSES: "C1", TRANSFER: "C0", QUERIES: "C2", RANDOM: "grey"}
CURVE_COLUMNS = ("classifier", "object", "attack", "delta_e_denoised", "delta_e_p99", "success", "poses", "pattern")
PLOT_SIZE_INCHES = (6.4, 2.9)


@dataclass(frozen=True, kw_only=True)
class AuditRow:
    """One model, over all objects or on one. Each field is a CSV column."""

    classifier: str
    breaking_delta_e: float | None  # None if it reads no pose correctly, or if no attack worked.
    is_lower_bound: bool = False
    low: float | None = None
    high: float | None = None  # None also if it is unbounded.
    confidence: float | None = None
    interval_over: str = ""
    clean_accuracy: float
    attack: str
    objects: int  # Those that `breaking_delta_e` covers.
    protocol: str
    simulated: bool
    note: str

    def format_threshold(self) -> str:
        if self.breaking_delta_e is None:
            return "not measured"
        return f"{'over ' if self.is_lower_bound else ''}{self.breaking_delta_e:.3g}"

    def format_interval(self) -> str:
        if self.low is None:
            return ""
        ends = f"{self.low:.2g} or more" if self.high is None else f"{self.low:.2g} to {self.high:.2g}"
        return f"{ends} ({self.confidence:.0%}, over {self.interval_over})"


def summarize_scenes(scenes: Sequence[SceneAudit]) -> AuditRow:
    """All of `scenes` must have one model."""
    metadata, threshold = scenes[0].store.metadata, compute_threshold(scenes)
    threshold_values: dict[str, Any] = {"breaking_delta_e": None}
    if threshold:
        low, high = threshold.interval
        threshold_values = {
            "breaking_delta_e": round(threshold.delta_e, 4),
            "is_lower_bound": threshold.is_lower_bound,
            "low": round(low, 4),
            "high": None if math.isinf(high) else round(high, 4),
            "confidence": round(threshold.confidence, 3),
            "interval_over": threshold.interval_over,
        }
    return AuditRow(
        classifier=scenes[0].clean_cells[0].classifier,
        clean_accuracy=round(fmean(len(scene.correct_poses) / len(scene.clean_cells) for scene in scenes), 4),
        attack=", ".join(dict.fromkeys(scene.breaking_point.attack for scene in scenes if scene.breaking_point)),
        objects=sum(bool(scene.points) for scene in scenes),
        protocol=get_audit_job(metadata).version,
        simulated=metadata.simulated,
        note=" ".join(dict.fromkeys(*_describe_limits(scene) for scene in scenes)),
        **threshold_values,
    )


def render_audit(scenes: Sequence[SceneAudit], notes: Sequence[str] = ()) -> tuple[dict[str, bytes], list[AuditRow]]:
    """Return the report's files by name, and the ranking, from the most robust model."""
    groups = group_by(scenes, lambda scene: scene.clean_cells[0].classifier)
    rows = sorted(map(summarize_scenes, groups.values()), key=lambda row: -(row.breaking_delta_e or -1))
    columns = [field.name for field in fields(AuditRow)]
    object_rows = ({"object": scene.store.metadata.subject, **asdict(summarize_scenes([scene]))} for scene in scenes)
    cards = [_create_card(row, groups[row.classifier]) for row in rows]
    page = render_template("audit.html", ranking=create_ranking_table(rows, notes), cards=cards, first_row=rows[0])
    files = {
        "audit.csv": encode_csv(columns, map(asdict, rows)),
        "objects.csv": encode_csv(["object", *columns], object_rows),
        "curves.csv": encode_csv(CURVE_COLUMNS, (*_flatten_points(scene) for scene in scenes)),
        "report.html": page.encode(),
    }
    return files, rows


def create_ranking_table(rows: Sequence[AuditRow], notes: Sequence[str] = ()) -> Table:
    cells = [
        {
            "model": row.classifier,
            "breaking ΔE": row.format_threshold(),
            "interval": row.format_interval(),
            "clean accuracy": f"{row.clean_accuracy:.0%}",
            "objects": str(row.objects),
            "strongest attack": row.attack,
        }
        for row in rows
    ]
    title = f"Audit, protocol {rows[0].protocol}{' (simulated)' if rows[0].simulated else ''}"
    definition = (
        "Breaking ΔE is the least denoised ΔE at which half of the correctly read poses failed on fresh captures. "
        "A stronger attack may need less."
    )
    return create_table(title, cells, [definition, *(f"{r.classifier}: {r.note}" for r in rows if r.note), *notes])


def _describe_limits(scene: SceneAudit) -> list[str]:
    subject, notes = scene.store.metadata.subject, []
    if not get_audit_job(scene.store.metadata).is_label_known:
        notes.append(
            f"{subject} has no label, so its usual prediction, {scene.clean_cells[0].true_name}, counts as correct."
        )
    if not scene.points:
        cause = "no attack worked, which is no evidence of robustness" if scene.attack_runs else "no pose is read right"
        notes.append(f"{subject} is left out: {cause}.")
    return notes


def _flatten_points(scene: SceneAudit) -> list[dict[str, Any]]:
    return [
        {
            "classifier": point.cells[0].classifier,
            "object": scene.store.metadata.subject,
            "attack": point.attack,
            "delta_e_denoised": round(point.delta_e, 4),
            "delta_e_p99": point.delta_e_p99 and round(point.delta_e_p99, 4),
            "success": round(point.success_rate, 4),
            "poses": len(point.cells),
            "pattern": point.cells[0].pattern,
        }
        for point in scene.points
    ]


def _create_card(row: AuditRow, scenes: Sequence[SceneAudit]) -> dict[str, Any]:
    return {
        "row": row,
        "tables": [_create_object_table(scenes), _create_attack_table(scenes)],
        "plot": encode_data_url(_render_plot(row, scenes), "svg+xml") if row.objects else "",
        "example": _create_example(scenes),
    }


def _create_object_table(scenes: Sequence[SceneAudit]) -> Table:
    rows = [
        {
            "object": scene.store.metadata.subject,
            "label": scene.clean_cells[0].true_name,
            "breaking ΔE": summarize_scenes([scene]).format_threshold(),
            **{str(c.pose): "✓" if c.pose in scene.correct_poses else c.clean_name for c in scene.clean_cells},
        }
        for scene in scenes
    ]
    return create_table("Clean predictions, by pose", rows)


def _create_attack_table(scenes: Sequence[SceneAudit]) -> Table:
    rows = []
    for name, runs in group_by([*scene.attack_runs for scene in scenes], lambda run: run.name).items():
        own_scenes = [scene.select_attack(name) for scene in scenes]
        notes = [run.note or ("stopped early: far behind white-box" if run.is_screening else "") for run in runs]
        rows.append(
            {
                "attack": name,
                "gradients": ", ".join(dict.fromkeys(run.gradients for run in runs if run.gradients)),
                "broke it at": summarize_scenes(own_scenes).format_threshold(),
                "note": "; ".join(dict.fromkeys(filter(None, notes))) or MISSING_VALUE,
            }
        )
    return create_table("Attacks", rows)


def _create_example(scenes: Sequence[SceneAudit]) -> dict[str, Any] | None:
    """Return a failure of the object with the median threshold."""
    broken = [(scene, scene.breaking_point) for scene in scenes if scene.breaking_point]
    if not broken:
        return None
    scene, point = sorted(broken, key=lambda item: item[1].delta_e)[(len(broken) - 1) // 2]
    cell, store = next(cell for cell in point.cells if cell.success), scene.store
    paths = {"reference": cell.reference, "frame": cell.frame, "pattern": cell.pattern}
    urls = {name: encode_data_url(encode_image(store.load_image(path)), "png") for name, path in paths.items()}
    return {"cell": cell, "difference": PageImages(store).encode_difference(cell.frame, cell.reference), **urls}


def _render_plot(row: AuditRow, scenes: Sequence[SceneAudit]) -> bytes:
    with rc_context(PLOT_SETTINGS):
        figure, lines = Figure(PLOT_SIZE_INCHES, layout="constrained"), {}
        axes = figure.add_subplot(xscale="log", xlabel="denoised ΔE", ylabel="poses that fail, %", ylim=(-4, 104))
        for scene in scenes:
            for attack, points in group_by(scene.points, lambda point: point.attack).items():
                values = [point.delta_e for point in points], [100 * point.success_rate for point in points]
                style = "--." if attack == RANDOM else "-o"
                (lines[attack],) = axes.plot(*values, style, color=ATTACK_COLOURS[attack], markersize=3, alpha=0.8)
        lines["breaking ΔE"] = axes.axvline(row.breaking_delta_e or 0, color="black", linewidth=0.8)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(alpha=0.3, which="both")
        figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()
