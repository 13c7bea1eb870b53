"""Success and stealth on the ten scans, from captured frames. A second run continues where the first stopped."""

from pathlib import Path

import numpy as np
import typer

import labrig
from labrig.calibration.surrogates.evaluation import evaluate_surrogate
from labrig.cli.display import print_table, print_text
from labrig.core.grouping import group_by
from labrig.core.image_files import read_image
from labrig.core.images import crop_and_resize
from labrig.core.progress import Progress
from labrig.runtime.allocator import retain_freed_memory
from labrig.sessions.acquisition.controller import CaptureController
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.pipeline.inputs import load_components
from labrig.sessions.pipeline.models import ModelCache, resolve_class_names
from labrig.sessions.pipeline.phases.fit import FitPhase
from labrig.sessions.pipeline.runner import run_phases, select_phases
from labrig.sessions.plan.presets import PAPER_TARGETS, PRESETS
from labrig.sessions.plan.trust import TrustPolicy
from labrig.sessions.reporting import tables
from labrig.sessions.reporting.statistics import compute_mean, compute_success_rate, get_counted_cells
from labrig.sessions.storage.directory import reopen_session
from labrig.sessions.storage.results import MAIN_RESULTS, load_results, save_results
from tests.support import DATA_DIRECTORY, read_csv

TUNING_SCANS = ("coffee_mug", "teapot", "baseball", "golf_ball", "pill_bottle")
HELD_OUT_SCANS = ("tennis_ball", "lemon", "soccer_ball", "banana", "hammer")
PCNET_SCANS = ("teapot", "tennis_ball", "lemon")
UNSEEN_CLASSIFIERS = ["efficientnet_b0.ra_in1k", "mobilenetv3_large_100.ra_in1k"]
BENCHES = {
    "default": {},
    "rough": {"flicker": 0.03, "stage_error_deg": 0.3, "jpeg_quality": 90},
    "glossy": {"gloss": 0.6, "projector_gamma": 2.8, "contrast": 0.7, "projector_azimuth_deg": -25},
    "soft": {"defocus": 2.2, "camera_blur": 0.9, "projector_gamma": 1.6, "camera_gamma": 1.8, "projector_lift_deg": 20},
    "noisy": {"noise": 2.0, "ambient": 0.4},
}
COLUMNS = ["method", "poses", "classifiers", "success", "ΔE", "floor"]


def create_plans(scan, target_count):
    """With one target a scan, the ten scans together cover the paper's ten targets."""
    scan_index = (TUNING_SCANS + HELD_OUT_SCANS).index(scan)
    capaa = {"surrogate": "pcnet" if scan in PCNET_SCANS else "light"}
    both = {"methods": "capaa,anypose", "capaa": capaa}
    targeted = {"untargeted": False, "targets": [PAPER_TARGETS[(scan_index + i) % 10] for i in range(target_count)]}
    transfer = {"budget": 3.05, "transfer": True, "helpers": ["resnet50"], "steps": 56, "rounds": 0}
    return {
        "targeted": {**both, **targeted, "anypose": {"budget": 2.1}, "scoring_poses": "-22.5:22.5:15"},
        "untargeted": {**both, "targets": [], "anypose": {"above_floor": 0.25, "steps": 70}},
        "transfer": {"methods": "anypose", "targets": [], "victims": UNSEEN_CLASSIFIERS, "anypose": transfer},
        "anypose": {"methods": "anypose", **targeted},
        "rfcoa": {"methods": "rfcoa", "classifiers": "rfcoa", "untargeted": False},
        "table": {
            "methods": [*PRESETS["paper"]["methods"][:4], "anypose"],
            "targets": [],
            "capaa": {**capaa, "d_thr": [2, 3, 4, 5], "iterations": 30},
            "anypose": {"above_floor": 0.25, "steps": 70},
        },
    }


def run_plan(store, plan_values, models, rig):
    """Replace the session's plan, so that several plans share one set of samples and fits."""
    store.metadata.plan = resolve_class_names(labrig.load_plan(plan_values), models, rig).model_dump(mode="json")
    store.save_metadata()
    run_phases(store, load_components(store, TrustPolicy()), models, rig, select_phases("classify"), Progress())
    return load_results(store)[MAIN_RESULTS]


def describe_photograph_psnr(store, models, rig):
    """Evaluate each surrogate of the first pose on photographs, which are unlike its training patterns."""
    run, pose = RunContext(store, load_components(store, TrustPolicy()), models), labrig.Pose()
    names, size = [row["file"] for row in read_csv(DATA_DIRECTORY / "photos/photos.csv")][:8], run.plan.pattern_size
    patterns = np.stack([crop_and_resize(read_image(DATA_DIRECTORY / "photos" / name), size, size) for name in names])
    paths = {name: store.save_image("patterns/", pattern) for name, pattern in zip(names, patterns, strict=True)}
    CaptureController(rig, store, patterns[0].shape).capture_patterns(
        pose, "calibration", "photos", paths, lambda _: None
    )
    frames = np.stack([store.load_image(store.index.get_frames("photos", pose)[name].path) for name in names])
    FitPhase().run(run)
    descriptions = []
    for key, fit in run.fits.items():
        if key.pose == pose:
            psnr = evaluate_surrogate(run.get_pose_model(key).surrogate, patterns, frames, models.backend.device).psnr
            descriptions.append(
                f"{key.name} {psnr:.1f} dB on photographs, {fit.psnr:.1f} held out, {fit.seconds:.1f} s"
            )
    return "; ".join(descriptions)


def summarize_results(results):
    def get_group(result):
        poses = "7 poses" if result.pose in labrig.PAPER_POSES else "unsampled poses"
        victim = result.classifier if result.classifier in UNSEEN_CLASSIFIERS else "sources"
        return tables.format_method(result), poses, victim

    groups = group_by(results, get_group)
    first_pose_cells = [row for row in results if row.pose == labrig.Pose() and tables.is_white_box(row)]
    groups |= group_by(first_pose_cells, lambda row: (tables.format_method(row), "first pose", "own"))
    return [
        [
            *key,
            f"{compute_success_rate(group) or 0:.1%} of {len(get_counted_cells(group))}",
            tables.DELTA_E_COLUMN.format_mean(group),
            f"{compute_mean(group, 'noise_floor'):.2f}",
        ]
        for key, group in groups.items()
    ]


def main(
    parts: str = "targeted,untargeted,transfer",
    scans: str = ",".join(TUNING_SCANS + HELD_OUT_SCANS),
    benches: str = "default",
    targets: int = 1,
    out: Path = Path("runs/quality"),
):
    retain_freed_memory()
    models = ModelCache()
    for bench in benches.split(","):
        results_by_part = {part: {} for part in parts.split(",")}
        for scan in scans.split(","):
            with labrig.mock_rig(scan, **BENCHES[bench]) as rig:
                if not (directory := out / bench / scan).exists():
                    labrig.run_session(rig, None, directory, until="check")
                with reopen_session(directory) as store:
                    for part, results_by_scan in results_by_part.items():
                        results_by_scan[scan] = results = run_plan(
                            store, create_plans(scan, targets)[part], models, rig
                        )
                        save_results(store, results, part)
                        for row in summarize_results([result for result in results if not tables.is_control(result)]):
                            print_text(" | ".join([bench, scan, part, *row]))
                        if part in ("targeted", "anypose"):
                            print_text(f"{bench} | {scan} | {describe_photograph_psnr(store, models, rig)}")
        for part, results_by_scan in results_by_part.items():
            subsets = {"tuning half": TUNING_SCANS, "held-out half": HELD_OUT_SCANS, "all": results_by_scan}
            for subset, names in subsets.items():
                if results := [*results_by_scan.get(scan, []) for scan in names]:
                    title = f"{part}, {bench} bench, {subset} (simulated)"
                    print_table(tables.Table(title, COLUMNS, summarize_results(results)))


if __name__ == "__main__":
    typer.run(main)
