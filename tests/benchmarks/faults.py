"""Injects disturbances into sweeps on the mock bench, and counts the wrong frames that are kept."""

import argparse
import math
from collections import Counter
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from unittest.mock import patch

import cv2
import numpy as np

import labrig
from labrig.calibration.patterns import make_texture
from labrig.drivers.rig.config import MOCK_DEVICES
from labrig.sessions.acquisition import controller

KINDS = (
    *("hand", "moving hand", "shadow", "faint shadow", "room light", "vibration", "frozen camera"),
    *("message", "blank", "frozen projector", "latency rise", "latency drop"),
)
FRAME_S, MAX_DURATION_S = 1 / 30, 3.0
POSES = (0, 15)
PATTERN_COUNT, PATTERN_SIZE = 24, 128
EXPECTED_FRAME_COUNT = 16
BLOCK_PX, MAX_BLOCK_ERROR_LEVELS, MAX_RMS_RATIO = 8, 2.0, 1.3


@dataclass(frozen=True)
class Disturbance:
    kind: str
    start_s: float
    duration_s: float


class FaultInjector:
    """Applies `disturbances` to a mock rig. `time_s` is bench time, which reseeding does not reset."""

    def __init__(self, rig, disturbances=()):
        self.rig, self.disturbances, self.time_s = rig, list(disturbances), 0.0
        self.on_show = lambda image: None
        self._settings, self._sleep = rig.bench.settings, rig.clock.sleep
        self._pattern = self._shown_pattern = self._frame = self._shown_kinds = None
        rig.clock.sleep, rig.projector.show, rig.camera.read = self._advance_time, self._show_pattern, self._read_frame

    def _advance_time(self, seconds):
        self.time_s += max(0.0, seconds)
        self._sleep(seconds)

    def _get_active_kinds(self):
        return {item.kind for item in self.disturbances if 0 <= self.time_s - item.start_s < item.duration_s}

    def _show_pattern(self, image):
        self.on_show(image)
        self._pattern = image
        self._update_projector(self._get_active_kinds())

    def _update_projector(self, kinds):
        lag_ms = self._settings.lag_ms + (100 if "latency rise" in kinds else -70 if "latency drop" in kinds else 0)
        self.rig.bench.settings = self._settings.model_copy(update={"lag_ms": max(0.0, lag_ms)})
        if "frozen projector" not in kinds or self._shown_pattern is None:
            self._shown_pattern = self._pattern
        image = np.zeros_like(self._shown_pattern) if "blank" in kinds else self._shown_pattern.copy()
        if "message" in kinds:
            height, width = image.shape[:2]
            image[height * 7 // 16 : height // 2, width * 3 // 8 : width * 5 // 8] = 0, 0, 255
        self._shown_kinds = kinds & {"message", "blank", "frozen projector"}
        self.rig.bench.show(image)

    def _read_frame(self):
        kinds = self._get_active_kinds()
        if self._pattern is not None and kinds & {"message", "blank", "frozen projector"} != self._shown_kinds:
            self._update_projector(kinds)
        frame = self.rig.bench.read()
        kinds = self._get_active_kinds()
        if "frozen camera" not in kinds or self._frame is None:
            self._frame = draw_disturbances(frame, kinds, self.time_s)
        return self._frame


def draw_disturbances(frame, kinds, time_s):
    """All but the moving hand look the same each time, so that two of them can make two captures agree."""
    height, width = frame.shape[:2]
    for kind in sorted(kinds):
        if kind.endswith("hand"):
            x = 0.5 + (0.3 * math.sin(5 * time_s) if kind == "moving hand" else 0)
            centre, axes = (int(x * width), height // 2), (width // 5, height // 6)
            frame = cv2.ellipse(frame.copy(), centre, axes, 20, 0, 360, (200, 150, 125), -1)
        elif kind.endswith("shadow"):
            depth = 0.04 if kind == "faint shadow" else 0.3
            gain = 1 - depth * np.exp(-(np.linspace(-2, 4, width) ** 2))
            frame = (frame * gain[:, None]).round().astype(np.uint8)
        elif kind == "room light":
            frame = cv2.convertScaleAbs(frame, beta=3)
        elif kind == "vibration":
            frame = np.roll(frame, 1, axis=1)
    return frame


def schedule_disturbances(rng, mean_gap_s, total_s, kinds=KINDS):
    """Half of the durations are uniform, and half are log-uniform, which makes short ones common."""
    disturbances, time_s = [], 0.0
    while (time_s := time_s + rng.exponential(mean_gap_s)) < total_s:
        short_s = FRAME_S * (MAX_DURATION_S / FRAME_S) ** rng.random()
        duration_s = short_s if rng.random() < 0.5 else rng.uniform(FRAME_S, MAX_DURATION_S)
        disturbances.append(Disturbance(str(rng.choice(kinds)), time_s, duration_s))
        time_s += duration_s
    return disturbances


def make_patterns(count=PATTERN_COUNT):
    """Odd indices are faint: blocks of ±14 or ±5 levels, or fine grain. Even ones are full-contrast textures."""
    rng, patterns = np.random.default_rng(0), []
    for index in range(count):
        cell_count, amplitude = [(8, 14), (8, 5), (64, 14)][index // 2 % 3]
        cells = np.uint8(128 + rng.integers(-amplitude, amplitude + 1, (cell_count, cell_count, 3)))
        faint = cv2.resize(cells, (PATTERN_SIZE, PATTERN_SIZE), interpolation=cv2.INTER_NEAREST)
        patterns.append(faint if index % 2 else make_texture(PATTERN_SIZE, index))
    return patterns


def open_rig(size, **physics):
    return labrig.open_rig({**MOCK_DEVICES, "size": size, "mock": {"size": size, "stage_error_deg": 0, **physics}})


class Oracle:
    """Judges stored frames against long averages from an undisturbed bench. It shares no code with the verifier."""

    def __init__(self, patterns, size, **physics):
        self._patterns, self._size, self._physics = patterns, size, physics
        self._expected = {}

    def find_wrong_frames(self, session):
        """A frame's name must start with its pattern's index. A grey reference has no name."""
        exposure = next(event["exposure"] for event in reversed(session.events) if event["kind"] == "check")
        wrong_frames = []
        for frame in (frame for frame in session.frames if frame.role == "score"):
            means, noise = self._get_expected(frame.angle_deg, exposure)
            index = int(frame.name.split()[0]) if frame.name else len(self._patterns)
            images = [session.image(frame.path), *map(session.store.load_average, frame.averages)]
            if any(self._is_wrong(image, means, index, noise[index]) for image in images):
                wrong_frames.append(frame)
        return wrong_frames

    def _get_expected(self, angle_deg, exposure):
        if (angle_deg, exposure) not in self._expected:
            means, noise = [], []
            with open_rig(self._size, **{**self._physics, "exposure": exposure}) as rig:
                rig.move_to(labrig.Pose(angle_deg))
                for pattern in [*self._patterns, np.full_like(self._patterns[0], 128)]:
                    rig.projector.show(pattern)
                    frames = [rig.clock.sleep(2.3) or rig.camera.read() for _ in range(EXPECTED_FRAME_COUNT)]
                    means.append(np.mean(frames, axis=0, dtype=np.float32))
                    noise.append(np.max([_measure_error(frame - means[-1]) for frame in frames], axis=0))
            self._expected[angle_deg, exposure] = np.stack(means), noise
        return self._expected[angle_deg, exposure]

    @staticmethod
    def _is_wrong(image, means, index, noise):
        rms, block_error = _measure_error(image - means[index])
        nearest_index = np.argmin([cv2.norm(np.float32(image), mean) for mean in means])
        max_block_error = max(MAX_BLOCK_ERROR_LEVELS, 1.5 * noise[1])
        return nearest_index != index or rms > MAX_RMS_RATIO * noise[0] or block_error > max_block_error


def _measure_error(error):
    blocks = cv2.resize(error, None, fx=1 / BLOCK_PX, fy=1 / BLOCK_PX, interpolation=cv2.INTER_AREA)
    return float(np.sqrt(np.mean(error**2))), float(np.abs(blocks).max())


def run_trial(seed, oracle, patterns, size, frame_count, mean_gap_s, kinds=KINDS, **physics):
    """Run one sweep, and count what it kept. With no `mean_gap_s`, the bench is undisturbed."""
    rng = np.random.default_rng(seed)
    indices = np.resize(rng.permutation(len(patterns)), frame_count // len(POSES))
    named_patterns = {f"{index} {number}": patterns[index] for number, index in enumerate(rng.permutation(indices))}
    disturbances = schedule_disturbances(rng, mean_gap_s, 20 * frame_count + 600, kinds) if mean_gap_s else []
    counts = Counter()
    with TemporaryDirectory() as directory, open_rig(size, seed=seed, **physics) as rig:
        injector = FaultInjector(rig, disturbances)
        try:
            labrig.sweep(rig, named_patterns, POSES, directory)
        except labrig.DeviceError as error:
            counts["stopped runs"] += 1
            print(f"Seed {seed} stopped at {injector.time_s:.0f} s: {error}")
        session = labrig.open_session(directory)
        wrong_frames = oracle.find_wrong_frames(session) if session.frames else []
    for frame in wrong_frames:
        print(f"Seed {seed} kept a wrong frame: {frame.name or 'grey'} at {frame.pose}")
    counts["frames"] = sum(bool(frame.name) for frame in session.frames)
    counts["wrong frames"] = len(wrong_frames)
    counts["retaken frames"] = sum(event["frame_count"] for event in session.events if event["kind"] == "retake")
    counts["disturbances"] = sum(item.start_s < injector.time_s for item in disturbances)
    counts["bench seconds"] = round(injector.time_s)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--sweep-frames", type=int, default=100)
    parser.add_argument("--gap", type=float, default=8, help="The mean seconds between disturbances; 0 for none.")
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--size", type=int, nargs=2, default=(160, 120))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--capture-frames", type=int, default=controller.AVERAGED_FRAME_COUNT, help="Calibration has 1."
    )
    parser.add_argument("--mock", nargs="*", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    physics, patterns, size = dict(item.split("=") for item in arguments.mock), make_patterns(), tuple(arguments.size)
    oracle, totals, seed = Oracle(patterns, size, **physics), Counter(), arguments.first_seed
    kinds = arguments.kinds.split(",")
    with patch.object(controller, "AVERAGED_FRAME_COUNT", arguments.capture_frames):
        while totals["frames"] < arguments.frames and totals["stopped runs"] <= totals["sweeps"] / 2 + 2:
            totals.update(
                run_trial(seed, oracle, patterns, size, arguments.sweep_frames, arguments.gap, kinds, **physics)
            )
            totals["sweeps"], seed = totals["sweeps"] + 1, seed + 1
    print(", ".join(f"{count} {name}" for name, count in totals.items()))
    raise SystemExit(totals["wrong frames"] > 0)


if __name__ == "__main__":
    main()
