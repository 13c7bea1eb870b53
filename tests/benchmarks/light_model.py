"""The light model's PSNR on unseen photographs, its CPU time, and the success of attacks that use its gradients."""

import time
import timeit
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import typer

import labrig
from labrig.calibration.surrogates.evaluation import evaluate_surrogate
from labrig.calibration.surrogates.light.factory import TEST_COUNT, make_light_patterns
from labrig.calibration.surrogates.light.fitting import fit_light_model
from labrig.cli.display import print_text
from labrig.core.image_files import read_image
from labrig.core.images import crop_and_resize
from labrig.runtime.allocator import retain_freed_memory
from tests.benchmarks.quality import HELD_OUT_SCANS, TUNING_SCANS
from tests.support import DATA_DIRECTORY, TINY_CLASSIFIER, capture_frames, read_csv

CPU = torch.device("cpu")
PATTERN_SIZE, PHOTOGRAPH_COUNT, REPEAT_COUNT = 256, 8, 5
ALL_SCANS = ",".join(TUNING_SCANS + HELD_OUT_SCANS)
FIT_PLAN = {"methods": "anypose", "classifiers": TINY_CLASSIFIER, "targets": [], "poses": [0]}
ATTACK_PLAN = {"methods": "anypose", "classifiers": "resnet18", "targets": [340, 947], "poses": [-15, 0, 15]}

app = typer.Typer()


def load_photographs():
    names = [row["file"] for row in read_csv(DATA_DIRECTORY / "photos/photos.csv")][:PHOTOGRAPH_COUNT]
    images = (read_image(DATA_DIRECTORY / "photos" / name) for name in names)
    return {name: crop_and_resize(image, PATTERN_SIZE, PATTERN_SIZE) for name, image in zip(names, images, strict=True)}


def measure_psnr(scan, profile, photographs):
    """Fit in a session, and capture the photographs on a later visit to its pose."""
    with TemporaryDirectory() as directory, labrig.mock_rig(scan, profile=profile) as rig:
        session = labrig.run_session(rig, FIT_PLAN, Path(directory, "fit"), until="fit", device="cpu")
        sweep = labrig.sweep(rig, photographs, [0], Path(directory, "photographs"))
        paths = {frame.name: frame.path for frame in sweep.frames}
        frames = np.stack([sweep.image(paths[name]) for name in photographs])
        model = session.load_surrogate(0, device="cpu").surrogate
    return evaluate_surrogate(model, np.stack([*photographs.values()]), frames, CPU).psnr


def measure_cpu_seconds(function):
    return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=REPEAT_COUNT))


@app.command("accuracy")
def report_accuracy(scans: str = ALL_SCANS, profiles: str = "default,consumer"):
    photographs = load_photographs()
    for profile in profiles.split(","):
        values = []
        for scan in scans.split(","):
            values.append(measure_psnr(scan, profile, photographs))
            print_text(f"{profile} | {scan} | {values[-1]:.1f} dB")
        print_text(f"{profile}: {min(values):.1f} to {max(values):.1f} dB, mean {np.mean(values):.1f} (simulated)")


@app.command("speed")
def report_speed():
    patterns = np.stack(make_light_patterns(PATTERN_SIZE)[:-TEST_COUNT])
    with labrig.mock_rig() as rig:
        frames = capture_frames(rig, patterns)
    print_text(f"fit: {measure_cpu_seconds(lambda: fit_light_model(patterns, frames, CPU)):.2f} s")
    model = fit_light_model(patterns, frames, CPU)
    for batch_size in (1, 4, 11):
        batch = torch.rand(batch_size, 3, PATTERN_SIZE, PATTERN_SIZE, requires_grad=True)
        seconds = measure_cpu_seconds(lambda batch=batch: torch.autograd.grad(model(batch).square().sum(), batch))
        print_text(f"forward and backward, batch of {batch_size}: {1000 * seconds / batch_size:.1f} ms a pattern")


@app.command("attack")
def report_attack(scans: str = "tennis_ball,lemon", profile: str = "consumer", steps: int = 60):
    for scan in scans.split(","):
        with TemporaryDirectory() as directory, labrig.mock_rig(scan, profile=profile) as rig:
            results = labrig.run_session(rig, {**ATTACK_PLAN, "anypose": {"steps": steps}}, directory).results
        for method in dict.fromkeys(row.method for row in results):
            rows = [row for row in results if row.method == method and not row.excluded]
            delta_e, floor = (np.mean([getattr(row, key) for row in rows]) for key in ("delta_e", "noise_floor"))
            success_count = sum(bool(row.success) for row in rows)
            print_text(f"{scan} | {method} | {success_count} of {len(rows)} | ΔE {delta_e:.2f}, floor {floor:.2f}")


if __name__ == "__main__":
    retain_freed_memory()
    app()
