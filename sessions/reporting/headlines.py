"""The sentences at the top of a session's report."""

from collections.abc import Sequence

from labrig.core.grouping import group_by
from labrig.sessions.reporting import tables
from labrig.sessions.reporting.statistics import (
    compute_mean,
    compute_success_rate,
    count_failed_attacks,
    get_counted_cells,
)
from labrig.sessions.storage.records import Result


def create_headlines(results: Sequence[Result]) -> list[str]:
    """Return a sentence for each kind of goal."""
    return [
        f"{goal.capitalize()}: {outcome}."
        for goal, goal_results in sorted(group_by(results, tables.get_goal_kind).items(), reverse=True)
        if (outcome := _describe_outcome(goal_results))
    ]


def _describe_outcome(results: Sequence[Result]) -> str:
    """Name the most successful method. Of methods that tie, that is the least visible one."""
    attack_results = [result for result in results if not tables.is_control(result)]
    cells, failure_count = get_counted_cells(attack_results), count_failed_attacks(attack_results)
    if not cells:
        return "the attack failed, so this says nothing about the model's robustness" if failure_count else ""
    if not compute_success_rate(cells):
        failures = f", and the attack failed in {failure_count} more" if failure_count else ""
        return f"no pattern succeeded in {len(cells)} cells{failures}. That does not show that the model is robust"
    column = "delta_e" if compute_mean(cells, "delta_e_denoised") is None else "delta_e_denoised"
    method, method_results = max(
        group_by(attack_results, tables.format_method).items(),
        key=lambda item: (compute_success_rate(item[1]) or 0, -round(compute_mean(item[1], column) or 0, 2)),
    )
    best_cells = get_counted_cells(method_results)
    outcome = f"{method} did best, with {tables.format_success(best_cells)} cells at {_describe_stealth(best_cells)}"
    if method_failure_count := count_failed_attacks(method_results):
        outcome += f"; it failed to attack {method_failure_count} more"
    matched = tables.get_method_name(best_cells[0]), best_cells[0].d_thr
    controls = [
        row for row in get_counted_cells(results) if tables.is_control(row) and (row.variant, row.d_thr) == matched
    ]
    if controls:
        outcome += (
            f". Random noise at {tables.DENOISED_COLUMN.format_mean(controls)} got {tables.format_success(controls)}"
        )
    return outcome


def _describe_stealth(cells: Sequence[Result]) -> str:
    if compute_mean(cells, "delta_e_denoised") is not None:
        mean, p99 = tables.DENOISED_COLUMN.format_mean(cells), tables.P99_COLUMN.format_mean(cells)
        return f"a denoised ΔE of {mean} (99th percentile {p99})"
    text, noise_floor = f"ΔE {tables.DELTA_E_COLUMN.format_mean(cells)}", compute_mean(cells, "noise_floor")
    return text if noise_floor is None else f"{text} over a noise floor of {noise_floor:.2f}"
