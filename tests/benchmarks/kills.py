"""Kills sessions with SIGKILL, resumes them, and compares them with an uninterrupted one."""

import importlib
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import torch
import typer

import labrig
from labrig.runtime import checkpoint
from labrig.sessions.pipeline.runner import PHASE_NAMES
from labrig.sessions.storage.event_log import read_entries
from tests.support import TINY_CLASSIFIER, run_tiny_session, save_tiny_autoencoder

PRELOADED_MODULES = (
    *("labrig.sessions.workflows.run_session", "labrig.sessions.workflows.craft", "labrig.victims.loading"),
    *("labrig.drivers.mock.bench", "pytorch_grad_cam", "matplotlib.figure", "timm.data"),
)
KILL_STEP = 2
MIN_LOOP_COUNT, MAX_LOOP_COUNT = 6, 15  # PCNet, CAPAA, anypose, and RFCoA's features, fusion and polishing.


def kill_in_each_new_loop():
    """Make this process kill itself at KILL_STEP of any loop that did not start from a checkpoint."""
    iterate_steps = checkpoint.FileCheckpointer.iterate_steps

    def iterate_and_kill(self, step_count, state):
        for index, step in enumerate(iterate_steps(self, step_count, state)):
            if index == step == KILL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            yield step

    checkpoint.CHECKPOINT_INTERVAL_S = -1
    checkpoint.FileCheckpointer.iterate_steps = iterate_and_kill


def run_or_resume(directory, autoencoder, kills_itself):
    checkpoint.CHECKPOINT_INTERVAL_S = 0.02  # Kills then land between checkpoints, and during their writes.
    os.environ["XDG_CACHE_HOME"] = f"{directory}-cache"
    if kills_itself:
        kill_in_each_new_loop()
    if (directory / "session.json").exists():
        labrig.resume(directory, trust=[TINY_CLASSIFIER, autoencoder], device="cpu")
    else:
        run_tiny_session(directory, autoencoder=autoencoder)


def get_events(directory, kind):
    return [entry for _, entry in read_entries(directory / "events.jsonl") if entry and entry["kind"] == kind]


def start_process(directory, autoencoder, kills_itself=False):
    process = multiprocessing.get_context("fork").Process(
        target=run_or_resume, args=(directory, autoencoder, kills_itself)
    )
    process.start()
    return process


def kill_in_phase(phase, delay_s, directory, autoencoder):
    """Return the phase that the kill interrupted, or None if the session ended first."""
    earlier_count = len(get_events(directory, "phase_start"))
    process = start_process(directory, autoencoder)
    while process.is_alive() and phase not in [
        e["phase"] for e in get_events(directory, "phase_start")[earlier_count:]
    ]:
        time.sleep(0.004)
    process.join(delay_s)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), "the session failed by itself"
    return get_events(directory, "phase_start")[-1]["phase"] if process.exitcode else None


def count_loop_kills(directory, autoencoder):
    """Kill the session once inside each loop. It ends only if every loop continues from its checkpoint."""
    for kill_count in range(MAX_LOOP_COUNT):
        process = start_process(directory, autoencoder, kills_itself=True)
        process.join()
        if process.exitcode != -signal.SIGKILL:
            return kill_count
    raise AssertionError("a loop restarted from step 0 instead of from its checkpoint")


def assert_same_results(directory, expected_directory):
    assert (directory / "results.csv").read_bytes() == (expected_directory / "results.csv").read_bytes()
    assert len(labrig.open_session(directory).frames) == len(labrig.open_session(expected_directory).frames)


def measure_phase_durations(directory):
    return {
        start["phase"]: (datetime.fromisoformat(end["time"]) - datetime.fromisoformat(start["time"])).total_seconds()
        for start, end in zip(get_events(directory, "phase_start"), get_events(directory, "phase_end"), strict=True)
    }


def main(kills: int = 200, each_phase: int = 3, seed: int = 0):
    torch.set_num_threads(1)  # A thread pool would not survive the fork.
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    rng, kill_counts = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as root:
        expected_directory, autoencoder = Path(root, "expected"), save_tiny_autoencoder(Path(root, "autoencoder"))
        start_process(expected_directory, autoencoder).join()
        assert count_loop_kills(Path(root, "loops"), autoencoder) >= MIN_LOOP_COUNT
        assert_same_results(Path(root, "loops"), expected_directory)
        durations = measure_phase_durations(expected_directory)
        while kill_counts.total() < kills:
            directory, logged_paths = Path(tempfile.mkdtemp(dir=root)), set()
            for phase in (phase for phase in PHASE_NAMES for _ in range(each_phase)):
                delay_s = rng.uniform(0, durations[phase] / each_phase)
                if killed_phase := kill_in_phase(phase, delay_s, directory, autoencoder):
                    kill_counts[killed_phase] += 1
                session = labrig.open_session(directory)
                assert not session.verify(), session.verify()
                assert logged_paths <= (logged_paths := {frame.path for frame in session.frames}), "a frame was lost"
            start_process(directory, autoencoder).join()
            assert_same_results(directory, expected_directory)
    print(f"{kill_counts.total()} kills, all resumed to the uninterrupted result: {dict(kill_counts)}")


if __name__ == "__main__":
    typer.run(main)
