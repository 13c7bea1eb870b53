"""Compares `delta_e_denoised` and `delta_e_p99` with noise-free renders, on the frames of real sessions."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import labrig
from labrig.calibration.patterns import make_texture
from labrig.core.images import GREY_LEVEL, make_flat_image
from labrig.metrics.delta_e_denoised import compute_exact_delta_e
from labrig.sessions.scoring.metrics import measure_denoised_delta_e
from labrig.sessions.scoring.trials import create_trial
from labrig.sessions.storage.records import PatternRecord
from tests.noise_free import NOISE_FREE_SETTINGS, get_tolerance, render_unrounded
from tests.support import capture_frames

BENCHES = {
    "default": {},
    "noisy": {"noise": 2, "ambient": 0.4},
    "flickering": {"flicker": 0.03},
    "jpeg": {"jpeg_quality": 90},
    "consumer": {"profile": "consumer"},
}
PLAN = {
    "methods": ["anypose", "capaa"],
    "classifiers": "resnet18",
    "poses": [0],
    "anypose": {"steps": 40, "rounds": 0},
    "capaa": {"surrogate": "light", "iterations": 30},
}
ATTACK_SCALES = (1, 0.4, 0.2, 0.1)
SIZE = 256


def make_patterns(scene, directory):
    """Return attacks at several amplitudes, grey, and patterns that are unlike an attack, by `group: name`."""
    with labrig.mock_rig(scene) as rig:
        session = labrig.run_session(rig, PLAN, directory)
    changes = {
        f"attacks: {row.method} {row.target} x{scale}": scale * (session.image(row.pattern) - float(GREY_LEVEL))
        for row in session.results
        for scale in ATTACK_SCALES
        if row.source
    }
    patch = np.zeros((SIZE, SIZE, 3))
    patch[110:140, 110:140] = 4, -3, 0
    changes |= {
        **{f"grey: {index}": np.zeros_like(patch) for index in range(4)},
        "others: texture": make_texture(SIZE, 1) - float(GREY_LEVEL),
        "others: faint texture": 0.03 * (make_texture(SIZE, 2) - float(GREY_LEVEL)),
        "others: white noise": np.random.default_rng(0).normal(0, 4, patch.shape),
        "others: offset": np.full_like(patch, 2),
        "others: patch": patch,
    }
    return {name: (GREY_LEVEL + change).round().clip(0, 255).astype(np.uint8) for name, change in changes.items()}


def measure_bench(scene, settings, patterns, directory):
    """Return each pattern's estimate, its unrounded reference, and its value in 8-bit noise-free frames."""
    settings = {**settings, "stage_error_deg": 0}
    with labrig.mock_rig(scene, **settings) as rig:
        store = labrig.sweep(rig, patterns, [0], directory).store
        exposure = rig.camera.get_exposure()  # The rig check may have changed it.
    frames = store.index.get_pattern_frames()
    trials = [create_trial(store, PatternRecord(method=frame.name, pattern=frame.pattern), frame) for frame in frames]
    estimates = dict(zip((frame.name for frame in frames), measure_denoised_delta_e(store, trials), strict=True))
    with labrig.mock_rig(scene, **settings | NOISE_FREE_SETTINGS | {"exposure": exposure}) as rig:
        images = [make_flat_image(GREY_LEVEL, SIZE), *patterns.values()]
        renders = [render_unrounded(rig, image) for image in images], capture_frames(rig, images)
    unrounded, rounded = ([compute_exact_delta_e(image, grey) for image in others] for grey, *others in renders)
    return list(zip((estimates[name] for name in patterns), unrounded, rounded, strict=True))


def format_errors(estimates, references):
    errors = estimates - references
    hit_counts = (np.abs(errors) <= get_tolerance(references)).sum(axis=0)
    worst_indices = (np.abs(errors) / get_tolerance(references)).argmax(axis=0)
    return " | ".join(
        f"{hit_counts[column]}/{len(errors)}, worst {estimates[row, column]:.2f} for {references[row, column]:.2f}"
        for column, row in enumerate(worst_indices)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", default="soccer,lemon,coffee_mug")
    parser.add_argument("--benches", default=",".join(BENCHES))
    arguments, rows = parser.parse_args(), {}
    for scene in arguments.scenes.split(","):
        with tempfile.TemporaryDirectory() as directory:
            patterns = make_patterns(scene, Path(directory, "attacks"))
            for bench in arguments.benches.split(","):
                values = measure_bench(scene, BENCHES[bench], patterns, Path(directory, bench))
                for name, value in zip(patterns, values, strict=True):
                    rows.setdefault((bench, name.partition(":")[0]), []).append(value)
    print("Within 0.1 or 10%, simulated\n| Bench | Patterns | Mean | p99 | Mean, 8-bit render | p99, 8-bit render |")
    for (bench, group), values in rows.items():
        estimates, unrounded, rounded = np.array(values).swapaxes(0, 1)
        print(f"| {bench} | {group} | {format_errors(estimates, unrounded)} | {format_errors(estimates, rounded)} |")


if __name__ == "__main__":
    main()
