"""Times each feature, with its peak memory. With `--released`, it times that checkout too, and prints the ratios."""

import csv
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import typer
lazy import numpy as np

from labrig.cli.display import print_text
from labrig.core.grouping import group_by
from tests.benchmarks.processes import ROOT, measure_cli, measure_python, occupy_one_core
lazy from labrig.core.images import encode_image
lazy from labrig.core.pose import PAPER_POSES
lazy from labrig.sessions.live.status import STATUS_FILE
lazy from labrig.sessions.session import Session
lazy from labrig.sessions.storage.directory import create_session
lazy from labrig.sessions.storage.records import Unit
lazy from labrig.sessions.storage.results import save_results

STEP_SIZES = {"pcnet": 24, "capaa": 11, "rfcoa": 1}
PAPER_FRAMES = 3500
ESTIMATE_MARGIN_S, ESTIMATE_TOLERANCE = 20, 0.25
ELEVEN_PLAN = """methods = ["anypose"]
    targets = [1, 7, 21, 207, 340, 745, 779, 846, 947, 950]
    anypose = { budget = 2.1 }"""
# Every kind of loop in the default session, cut short.
SHORT_PLAN = """poses = [0]
    methods = ["capaa", "anypose"]
    classifiers = ["resnet18"]
    pcnet = { train = 40, steps = 100, batch = 8, width = 16 }
    capaa = { iterations = 20 }
    anypose = { budget = 2.1, steps = 20, rounds = 0 }"""


def compare_checkouts(title, checkouts, measure):
    """`measure` takes a checkout's name and path, and returns its Measurement. Each starts with no cached features."""
    measurements = {}
    for name, checkout in checkouts.items():
        with tempfile.TemporaryDirectory() as cache_directory, patch.dict(os.environ, XDG_CACHE_HOME=cache_directory):
            measurements[name] = measure(name, checkout)
        print_text(f"{title}, {name}: {measurements[name]}")
    if released := measurements.get("released"):
        current = measurements["current"]
        print_text(
            f"{title}: {released.wall_s / current.wall_s:.2f}x, {released.cpu_s / current.cpu_s:.2f}x in CPU time"
        )


def print_outcome(directory):
    """Read results.csv, which both checkouts write, so that this process stays small."""
    with (directory / "results.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["source"] and not row["excluded"]]
    for (method, is_targeted), group in group_by(rows, lambda row: (row["method"], bool(row["target"]))).items():
        success_count = sum(row["success"] == "true" for row in group)
        delta_e, goal = fmean(float(row["delta_e"]) for row in group), "targeted" if is_targeted else "untargeted"
        print_text(f"  {method}, {goal}: {success_count}/{len(group)} at ΔE {delta_e:.2f}")


def print_estimate_errors(estimates, duration_s):
    """`estimates` maps elapsed seconds to the estimated seconds left. The first and last 20 s are left out."""
    errors = [
        seconds_left / (duration_s - elapsed_s) - 1
        for elapsed_s, seconds_left in estimates.items()
        if ESTIMATE_MARGIN_S <= elapsed_s <= duration_s - ESTIMATE_MARGIN_S
    ]
    if errors:
        fraction = fmean(abs(error) <= ESTIMATE_TOLERANCE for error in errors)
        print_text(f"  time left: off by {min(errors):+.0%} to {max(errors):+.0%}, within 25% for {fraction:.0%} of it")


def measure_session(directory, plan, *arguments, checkout=ROOT):
    plan_path, estimates = directory.with_suffix(".toml"), {}
    plan_path.write_text(plan)

    def record_estimate(elapsed_s):
        with suppress(OSError):
            if (
                round(elapsed_s) not in estimates
                and (status := json.loads((directory / STATUS_FILE).read_bytes()))["step"]
            ):
                estimates[round(elapsed_s)] = status["seconds_left"]

    options = {"checkout": checkout, "on_poll": record_estimate}
    measurement = measure_cli("run-session", plan_path, "--mock", "--out", directory, *arguments, **options)
    if (directory / "results.csv").exists():
        print_outcome(directory)
    print_estimate_errors(estimates, measurement.wall_s)
    return measurement


def compare_sessions(title, work_directory, checkouts, plan, *arguments):
    compare_checkouts(
        title, checkouts, lambda name, path: measure_session(work_directory / name, plan, *arguments, checkout=path)
    )


def measure_step_seconds(loop, size, precision, checkout=ROOT):
    """On one thread the clock is CPU time, which other processes affect far less."""
    clock = "process_time" if os.environ.get("OMP_NUM_THREADS") == "1" else "perf_counter"
    script = f"""import time, tests.benchmarks.steps as steps
time.perf_counter = time.{clock}
print(steps.time_step({loop!r}, {size}, {precision!r})["seconds"])"""
    return float(measure_python("-c", script, checkout=checkout).output)


def print_step_times(loop, size, seconds):
    times = ", ".join(f"{name} {value:.3f} s" for name, value in seconds.items())
    values = list(seconds.values())
    print_text(f"{loop} step, {size} at once: {times}; {values[0] / values[-1]:.2f}x")


def time_steps(_, checkouts):
    for loop, size in STEP_SIZES.items():
        seconds = {name: measure_step_seconds(loop, size, "auto", path) for name, path in checkouts.items()}
        print_step_times(loop, size, seconds)


def time_baseline(*_):
    for loop, size in (STEP_SIZES | {"anypose": 11, "features": 1}).items():
        print_step_times(loop, size, {name: measure_step_seconds(loop, size, name) for name in ("baseline", "auto")})


def write_textures(directory):
    """Runs in a process of its own, because a child's peak memory starts from its parent's."""
    script = "import sys, tests.support as s; s.write_images(s.Path(sys.argv[1]), s.make_textures(4, 256))"
    measure_python("-c", script, directory)
    return directory


def time_commands(work_directory, checkouts):
    patterns = write_textures(work_directory / "patterns")

    def measure_sweep(name, checkout):
        frame_times = []

        def record_frames(elapsed_s):
            if not frame_times and any(work_directory.glob(f"{name}/frames/*/sweep*.png")):
                frame_times.append(elapsed_s)

        arguments = "sweep", patterns, "--mock", "--out", work_directory / name
        measurement = measure_cli(*arguments, checkout=checkout, on_poll=record_frames)
        print_text(f"  first frame after {frame_times[0]:.2f} s")
        return measurement

    def measure_evaluation(name, checkout):
        return measure_cli("evaluate", work_directory / name, "--classifiers", "resnet18", checkout=checkout)

    compare_checkouts("--help", checkouts, lambda _, checkout: measure_cli("--help", checkout=checkout))
    compare_checkouts("sweep of 28 frames", checkouts, measure_sweep)
    compare_checkouts("evaluate 28 frames", checkouts, measure_evaluation)


def time_craft(work_directory, checkouts):
    image = write_textures(work_directory / "images") / "img_0001.png"

    def measure_craft(name, checkout):
        """The first run caches the target's features."""
        arguments = "craft", image, "--target", "zebra", "--out"
        first = measure_cli(*arguments, work_directory / f"{name}-first", checkout=checkout)
        print_text(f"  first use of the target: {first}")
        measurement = measure_cli(*arguments, work_directory / name, checkout=checkout)
        print_outcome(work_directory / name)
        return measurement

    compare_checkouts("craft, features cached", checkouts, measure_craft)


def time_quick(work_directory, checkouts):
    for name, checkout in checkouts.items():
        summary = measure_cli("run-session", "--mock", "--dry-run", checkout=checkout).output.splitlines()[-1]
        print_text(f"dry run, {name}: {summary}")
    compare_sessions("default session", work_directory, checkouts, "")


def time_eleven(work_directory, checkouts):
    compare_sessions("11 anypose patterns, scored", work_directory, checkouts, ELEVEN_PLAN, "--scene", "soccer")


def time_busy(work_directory, checkouts):
    for name, checkout in checkouts.items():
        idle = measure_session(work_directory / f"{name}-idle", SHORT_PLAN, checkout=checkout)
        with occupy_one_core():
            busy = measure_session(work_directory / f"{name}-busy", SHORT_PLAN, checkout=checkout)
        print_text(f"short session, {name}: idle {idle}; one core occupied {busy}; {busy.wall_s / idle.wall_s:.2f}x")


def time_sweeps(work_directory, _):
    script = """import sys, labrig, labrig.calibration.patterns as p
labrig.sweep(labrig.mock_rig(), (p.make_texture(256, seed) for seed in range(200)), *sys.argv[1:])"""
    for poses in (5, 50):
        measurement = measure_python("-c", script, f"1:{poses}:1", work_directory / f"sweep{poses}")
        print_text(f"labrig.sweep(), {200 * poses} frames: {measurement}")


def time_scale(work_directory, _):
    """Sessions of the paper preset's size and ten times that, filled with small frames of noise."""
    model, rng = Session(Path(__file__).parents[1] / "released/format-1-complete"), np.random.default_rng(0)
    for count in (PAPER_FRAMES, 10 * PAPER_FRAMES):
        with create_session(
            directory := work_directory / f"scale{count}",
            model.metadata.model_copy(update={"inputs": {}}),
            lambda _: None,
        ) as store:
            results = []
            for index in range(count // len(PAPER_POSES)):
                paths = [
                    store.save_bytes("frames/", encode_image(rng.integers(0, 256, (24, 32, 3), np.uint8)), ".png")
                    for _ in PAPER_POSES
                ]
                frames = [
                    replace(model.frames[0], **vars(pose), path=path, pattern=paths[0])
                    for pose, path in zip(PAPER_POSES, paths, strict=True)
                ]
                store.commit_units([Unit(key=str(index), topic="capture", frames=tuple(frames))])
                files = {"pattern": paths[0], "reference": paths[0], "expected": ""}
                results += [
                    replace(model.results[0], **vars(f.pose), **files, frame=f.path) for f in frames for _ in range(3)
                ]
            save_results(store, results)
        script = "import sys, labrig.sessions.reporting.exports as e; e.write_exports(e.SessionStore(sys.argv[1]))"
        measurements = {
            "verify": measure_cli("verify", directory),
            "pooled report": measure_cli("report", directory, "--out", work_directory / f"report{count}"),
            "report.html and results.csv": measure_python("-c", script, directory),
        }
        for title, measurement in measurements.items():
            print_text(f"{title}, {count} frames: {measurement}")


def time_compute(work_directory, _):
    """From captures to 11 patterns, as on a GPU machine away from the bench."""
    measure_session(work_directory / "session", ELEVEN_PLAN, "--scene", "soccer", "--until", "sample")
    print_text(f"compute 11 anypose patterns: {measure_cli('compute', work_directory / 'session')}")


def time_precision(work_directory, _):
    for name in ("baseline", "float32", "auto"):
        plan = f"""precision = "{name}"
            methods = ["capaa", "anypose"]
            poses = [0, 30]
            untargeted = false
            capaa = {{ surrogate = "light", iterations = 40 }}
            anypose = {{ steps = 40 }}"""
        print_text(f"session at precision {name}: {measure_session(work_directory / name, plan, '--scene', 'golf')}")


def time_memory(work_directory, _):
    """The paper preset's shapes, with the loops cut short: their length does not change the peak."""
    plan = """preset = "paper"
        methods = ["capaa", "rfcoa"]
        targets = [1, 7, 21, 207]
        poses = [0]
        pcnet = { steps = 2 }
        capaa = { iterations = 1 }
        rfcoa = { feature_steps = 1, fusion_steps = 2, polish_steps = 1 }"""
    print_text(f"paper preset's peak: {measure_session(work_directory / 'session', plan, '--until', 'generate')}")


PARTS = {
    part.__name__.removeprefix("time_"): part
    for part in (
        *(time_quick, time_eleven, time_steps, time_craft, time_commands, time_busy),
        *(time_baseline, time_precision, time_sweeps, time_scale, time_memory, time_compute),
    )
}


def main(only: str = ",".join(PARTS), released: Path | None = None):
    """`released` is a checkout of commit 074971d, labrig 0.1.0."""
    checkouts = ({"released": released.resolve()} if released else {}) | {"current": ROOT}
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    for name in only.split(","):
        with tempfile.TemporaryDirectory() as work_directory:
            os.environ["XDG_CACHE_HOME"] = work_directory
            PARTS[name](Path(work_directory), checkouts)


if __name__ == "__main__":
    typer.run(main)
