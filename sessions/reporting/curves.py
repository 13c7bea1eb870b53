"""Cumulative success against ΔE: CAPAA's Eq. 9 and Fig. 6."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib import rc_context
lazy from matplotlib.backends.backend_pdf import PdfPages
lazy from matplotlib.figure import Figure
lazy from matplotlib.lines import Line2D

from labrig.core.grouping import group_by
from labrig.sessions.reporting.samples import Sample, average_by_unit, get_planned_poses_name
from labrig.sessions.reporting.statistics import compute_interval, get_counted_cells
from labrig.sessions.reporting.tables import DELTA_E_COLUMNS, MetricColumn, get_goal_kind, get_method_name, is_control
from labrig.sessions.storage.records import Result

PANELS = (
    *("untargeted, all poses", "untargeted, planned poses", "untargeted, scoring poses"),
    *("targeted, first pose", "targeted, all poses", "targeted, planned poses", "targeted, scoring poses"),
)
THRESHOLD_COUNT = 201
MAX_PLOTTED_METHODS = 10  # The length of matplotlib's colour cycle.
PANEL_WIDTH_INCHES, PANEL_HEIGHT_INCHES, LEGEND_WIDTH_INCHES, TITLE_HEIGHT_INCHES = 2.8, 2.1, 2.4, 0.5
# Names are never parsed as mathtext, and equal curves give equal bytes.
PLOT_SETTINGS: Any = {"text.parse_math": False, "svg.hashsalt": "labrig"}


@dataclass(frozen=True)
class Curve:
    metric: MetricColumn
    panel: str
    method: str
    matched_method: str  # For a random control, the method whose ΔE it has.
    thresholds: np.ndarray
    success: np.ndarray
    interval: tuple[np.ndarray, np.ndarray] | None  # None for a single session.


def compute_cumulative_success(
    results: Sequence[Result], thresholds: np.ndarray, column: str = "delta_e"
) -> np.ndarray:
    """Return, for each threshold, the fraction of the cells that are successes with at most that value of `column`."""
    values = np.sort([getattr(result, column) for result in results if result.success])
    return np.searchsorted(values, thresholds, side="right") / len(results)


def compute_success_curves(samples: Sequence[Sample]) -> list[Curve]:
    """A curve is left out if any of its cells lacks its metric."""
    subsets: dict[tuple[str, str, str], list[tuple[Sample, list[Result]]]] = {}
    planned_name = get_planned_poses_name(samples)
    for sample in samples:
        for panel, panel_cells in _split_into_panels(sample, planned_name).items():
            for label, cells in group_by(get_counted_cells(panel_cells), _get_label).items():
                matched_method = cells[0].variant if is_control(cells[0]) else ""
                if matched_method or not is_control(cells[0]):
                    subsets.setdefault((panel, label, matched_method), []).append((sample, cells))
    curves = []
    for metric in DELTA_E_COLUMNS:
        values = {key: [getattr(c, metric.name) for _, cells in parts for c in cells] for key, parts in subsets.items()}
        maxima = {key: max(numbers) for key, numbers in values.items() if None not in numbers}
        thresholds = np.linspace(0, np.ceil(max(maxima.values(), default=1) + 0.2), THRESHOLD_COUNT)
        for key in maxima:
            rates = average_by_unit(
                [(sample, compute_cumulative_success(cells, thresholds, metric.name)) for sample, cells in subsets[key]]
            )
            interval = compute_interval(rates)[1:] if len(rates) > 1 else None
            curves.append(Curve(metric, *key, thresholds, rates.mean(axis=0), interval))
    return curves


def render_svg(curves: Sequence[Curve], title: str) -> bytes:
    buffer = io.BytesIO()
    with rc_context(PLOT_SETTINGS):
        _plot_curves(curves, title).savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def render_pdf(curves_by_title: dict[str, list[Curve]]) -> bytes:
    """Return one page a figure."""
    buffer = io.BytesIO()
    with rc_context(PLOT_SETTINGS), PdfPages(buffer) as pages:
        for title, curves in curves_by_title.items():
            pages.savefig(_plot_curves(curves, title))
    return buffer.getvalue()


def _get_label(cell: Result) -> str:
    return f"{get_method_name(cell)}, {cell.gradients}" if cell.gradients else get_method_name(cell)


def _split_into_panels(sample: Sample, planned_name: str) -> dict[str, list[Result]]:
    panels = {
        f"{goal}, {poses} poses": goal_cells
        for poses, cells in sample.split_planned_poses(planned_name).items()
        for goal, goal_cells in group_by(cells, get_goal_kind).items()
    }
    if len(sample.planned_poses) > 1:
        first_pose = sample.planned_poses[0]
        panels["targeted, first pose"] = [c for c in sample.cells if c.target is not None and c.pose == first_pose]
    return panels


def _plot_curves(curves: Sequence[Curve], title: str) -> Figure:
    """Plot a row for each metric and a column for each panel. A random control is dashed, in its method's colour."""
    curves_by_axes = group_by(curves, lambda curve: (curve.metric, curve.panel))
    metrics = list(dict.fromkeys(curve.metric for curve in curves))
    panels = [panel for panel in PANELS if any(curve.panel == panel for curve in curves)]
    methods = list(dict.fromkeys(curve.method for curve in curves if not curve.matched_method))
    colours = {method: f"C{index}" for index, method in enumerate(methods[:MAX_PLOTTED_METHODS])}
    width = PANEL_WIDTH_INCHES * max(2, len(panels)) + LEGEND_WIDTH_INCHES
    figure = Figure((width, PANEL_HEIGHT_INCHES * len(metrics) + TITLE_HEIGHT_INCHES), layout="constrained")
    figure.supxlabel(title, size="medium", wrap=True)
    if not curves:
        return figure
    grid, lines = figure.add_gridspec(len(metrics), len(panels)), {}
    for (metric, panel), axes_curves in curves_by_axes.items():
        axes = figure.add_subplot(grid[metrics.index(metric), panels.index(panel)])
        for curve in axes_curves:
            if curve.matched_method:
                colour = colours.get(curve.matched_method, "grey")
                axes.step(curve.thresholds, 100 * curve.success, "--", where="post", color=colour)
                lines["random controls"] = Line2D([], [], color="grey", linestyle="--")
            elif colour := colours.get(curve.method, ""):
                (lines[curve.method],) = axes.step(curve.thresholds, 100 * curve.success, where="post", color=colour)
                if curve.interval:
                    low, high = 100 * np.array(curve.interval)
                    axes.fill_between(curve.thresholds, low, high, step="post", color=colour, alpha=0.1, linewidth=0)
        axes.set(xlabel=f"{metric.title} threshold", xlim=(0, axes_curves[0].thresholds[-1]), ylim=(-2, 102))
        axes.set_title(panel if metric == metrics[0] else "", size="medium")
        axes.set_ylabel("success, %" if panel == panels[0] else "")
        axes.grid(alpha=0.3)
    legend_title = f"first {len(colours)} of {len(methods)}" if len(methods) > len(colours) else None
    figure.legend(lines.values(), lines, title=legend_title, loc="outside right upper", frameon=False)
    return figure
