"""anypose's success and denoised ΔE on the ten scans, from captured frames. A second run continues the first."""

import json
import os
import subprocess
import sys
from pathlib import Path

import typer

import labrig
from labrig.cli.display import print_table
from labrig.core.grouping import group_by
from labrig.drivers.mock.settings import MockSettings
from labrig.runtime.allocator import retain_freed_memory
from labrig.sessions.plan.presets import PAPER_TARGETS
from labrig.sessions.reporting import tables
from labrig.sessions.reporting.statistics import compute_mean, get_counted_cells
from tests.benchmarks.quality import HELD_OUT_SCANS, TUNING_SCANS

SCANS = TUNING_SCANS + HELD_OUT_SCANS
FAR_ANGLE_DEG = 45
BRIGHT_AMBIENT = 3 * MockSettings().ambient
PLANS = {
    "default": {},
    "wide": {"untargeted": False, "anypose": {"delta_e_p99": 5.9, "pose_margin_deg": 15}},
    "detector": {"classifiers": "hf:facebook/detr-resnet-50", "targets": [], "anypose": {"delta_e_denoised": 1.5}},
    "released": {},
}
FAR_POSE_PARTS, BRIGHT_PARTS = ("wide", "released"), ("default", "released")
RELEASED_PROGRAM = """
import json, sys, labrig
with labrig.mock_rig(sys.argv[1]) as rig:
    labrig.run_session(rig, json.loads(sys.argv[2]), sys.argv[3])
"""
COLUMNS = ["part", "scans", "condition", "goal", "poses", "method", "wins", "denoised ΔE", "p99"]


def create_plan(part, scan, step_count):
    """With one target a scan, the ten scans together cover CAPAA's ten targets."""
    plan = {"methods": "anypose", "targets": [PAPER_TARGETS[SCANS.index(scan)]], **PLANS[part]}
    if part in FAR_POSE_PARTS:
        plan["scoring_poses"] = [-FAR_ANGLE_DEG, FAR_ANGLE_DEG]
    if step_count:
        plan["anypose"] = {**plan.get("anypose", {}), "steps": step_count}
    return plan


def run_part(part, scan, plan, directory, released_checkout):
    """Return results by condition. Release 0.1.0 has no denoised ΔE, so its patterns are replayed for it."""
    if part == "released" and not directory.exists():
        command = [sys.executable, "-P", "-c", RELEASED_PROGRAM, scan, json.dumps(plan), directory]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": str(released_checkout)}, check=True)
    elif not directory.exists():
        with labrig.mock_rig(scan) as rig:
            labrig.run_session(rig, plan, directory)
    elif labrig.open_session(directory).status != "complete":
        labrig.resume(directory)
    conditions = {"sampled-light": {}} if part == "released" else {}
    conditions |= {"ambient-x3": {"ambient": BRIGHT_AMBIENT}} if part in BRIGHT_PARTS else {}
    for condition, physics in conditions.items():
        if not (condition_directory := directory / "conditions" / condition).exists():
            with labrig.mock_rig(scan, **physics) as rig:
                labrig.replay(directory, rig, condition=condition)
        elif labrig.open_session(condition_directory).status != "complete":
            labrig.resume(condition_directory)
    session = labrig.open_session(directory)
    return {"sampled-light": session.results} | dict(session.conditions)


def summarize_results(results):
    def get_group(result):
        poses = f"±{FAR_ANGLE_DEG}°" if abs(result.angle_deg) == FAR_ANGLE_DEG else "sampled"
        return "untargeted" if result.target is None else "targeted", poses, result.method

    for key, group in sorted(group_by(results, get_group).items()):
        cells = get_counted_cells(group)
        means = (compute_mean(group, column) for column in ("delta_e_denoised", "delta_e_p99"))
        yield [*key, f"{sum(cell.success for cell in cells)}/{len(cells)}", *(f"{mean:.2f}" for mean in means)]


def main(
    parts: str = "default,wide",
    scans: str = ",".join(SCANS),
    steps: int = 0,
    released_checkout: Path | None = None,
    out: Path = Path("runs/anypose"),
):
    retain_freed_memory()
    if "released" in parts and not released_checkout:
        raise typer.BadParameter("the part `released` needs --released-checkout, a checkout of release 0.1.0")
    rows = []
    for part in parts.split(","):
        results = {
            scan: run_part(part, scan, create_plan(part, scan, steps), out / part / scan, released_checkout)
            for scan in scans.split(",")
        }
        for subset, names in {"tuning": TUNING_SCANS, "held-out": HELD_OUT_SCANS, "all": SCANS}.items():
            scan_results = [results[scan] for scan in names if scan in results]
            for condition in scan_results[0] if scan_results else ():
                cells = [cell for by_condition in scan_results for cell in by_condition[condition]]
                rows += [[part, f"{subset} ({len(scan_results)})", condition, *row] for row in summarize_results(cells)]
    print_table(tables.Table("anypose (simulated)", COLUMNS, rows))


if __name__ == "__main__":
    typer.run(main)
