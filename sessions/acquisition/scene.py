"""Observes the scene under a grey and a textured pattern, and waits for disturbances to end."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from labrig.calibration.agreement import (
    CONSISTENT_ROUND_COUNT,
    FrameDifference,
    describe_disagreement,
    estimate_tolerance,
    find_consistent_rounds,
    measure_difference,
)
from labrig.core.errors import DeviceError
from labrig.core.images import Image
from labrig.sessions.acquisition.sequencer import FrameRequest, FrameSequencer
from labrig.sessions.acquisition.stream import TimestampedFrame
from labrig.sessions.acquisition.timing import BLACK, GREY, WHITE, FlashError, measure_timing

MAX_DISTURBANCE_S = 3.2  # A state that lasts longer is the scene itself.
OBSERVATION_TIMEOUT_S, STABILITY_TIMEOUT_S = 20.0, 60.0
NOISE_FRAME_COUNT, MAX_NOISE_ROUNDS = 2, 10
TEXTURE_SIZE, TEXTURE_CELL_COUNTS, TEXTURE_LEVELS = 256, (16, 64, 128), 32


def make_probe_texture() -> Image:
    """Return random grey cells of three sizes. The finest reveal defocus, and the coarsest survive it."""
    rng = np.random.default_rng(0)
    layers = [rng.choice([-TEXTURE_LEVELS, TEXTURE_LEVELS], (count, count)) for count in TEXTURE_CELL_COUNTS]
    plane = 128 + sum(np.kron(layer, np.ones((TEXTURE_SIZE // len(layer),) * 2)) for layer in layers)
    return cv2.cvtColor(np.uint8(plane), cv2.COLOR_GRAY2RGB)


PROBE_TEXTURE = make_probe_texture()


def measure_noise_round(sequencer: FrameSequencer) -> FrameDifference:
    """Return the largest differences between two captures of each test pattern."""
    requests = [FrameRequest(pattern, NOISE_FRAME_COUNT) for pattern in (BLACK, WHITE, PROBE_TEXTURE, GREY)]
    images = [frame.image for capture in sequencer.capture_complete(requests * 2) for frame in capture]
    differences = map(measure_difference, images[: len(images) // 2], images[len(images) // 2 :], strict=True)
    return FrameDifference(*np.max(list(differences), axis=0).tolist())


def measure_tolerance(
    sequencer: FrameSequencer, first_round: FrameDifference, first_round_time: float
) -> FrameDifference:
    """Measure further rounds until enough agree. No single disturbance is long enough to affect that many."""
    clock, noise_rounds = sequencer.stream.rig.clock, [first_round]
    clock.sleep(first_round_time + MAX_DISTURBANCE_S - clock.now())
    while not (consistent_rounds := find_consistent_rounds(noise_rounds)) and len(noise_rounds) < MAX_NOISE_ROUNDS:
        if len(noise_rounds) >= CONSISTENT_ROUND_COUNT:
            clock.sleep(MAX_DISTURBANCE_S)
        noise_rounds.append(measure_noise_round(sequencer))
    return estimate_tolerance(consistent_rounds or noise_rounds)


@dataclass(frozen=True)
class Observation:
    grey: TimestampedFrame
    texture: TimestampedFrame
    grey_after: TimestampedFrame


class SceneObserver:
    def __init__(self, sequencer: FrameSequencer, tolerance: FrameDifference, grey_pattern: Image) -> None:
        self.sequencer, self.tolerance, self.clock = sequencer, tolerance, sequencer.stream.rig.clock
        self.grey_pattern, self.texture_pattern = grey_pattern, PROBE_TEXTURE

    def describe_disagreement(self, first: TimestampedFrame, second: TimestampedFrame) -> str:
        return describe_disagreement(first.image, second.image, self.tolerance)

    def describe_change(self, first: Observation, second: Observation) -> str:
        grey_change = self.describe_disagreement(first.grey, second.grey)
        return grey_change or self.describe_disagreement(first.texture, second.texture)

    def observe_scene(self, stable: tuple[Observation, float] | None = None) -> Iterator[tuple[Observation, float]]:
        """Yield self-consistent observations for STABILITY_TIMEOUT_S, each with the time since the last change.

        `stable` is an earlier observation, and the time since which the scene is known to have matched it. Raises
        DeviceError if no observation is consistent within OBSERVATION_TIMEOUT_S.
        """
        start_time = last_valid_time = last_timing_time = self.clock.now()
        flash_failure = ""
        while self.clock.now() < start_time + STABILITY_TIMEOUT_S:
            observation, failure = self._capture_observation(is_settled=last_timing_time > last_valid_time)
            if not failure:
                if stable is None or self.describe_change(stable[0], observation):
                    stable = observation, observation.grey.arrival_time
                last_valid_time = self.clock.now()
                yield observation, observation.grey_after.arrival_time - stable[1]
                continue
            stable = None
            if self.clock.now() > last_valid_time + OBSERVATION_TIMEOUT_S:
                raise DeviceError(flash_failure or f"camera: {failure}. Check for motion or flicker, then resume.")
            if self.clock.now() > max(last_valid_time, last_timing_time) + MAX_DISTURBANCE_S:
                flash_failure, last_timing_time = self.remeasure_timing(), self.clock.now()

    def remeasure_timing(self) -> str:
        """Return why the measurement failed, which a disturbance can cause, or an empty string."""
        try:
            self.sequencer.timing = measure_timing(self.sequencer.stream)
        except FlashError as error:
            return str(error)
        return ""

    def _capture_observation(self, is_settled: bool) -> tuple[Observation, str]:
        """Grey, texture and grey: a changed latency would make the greys differ, or one of them equal the texture."""
        requests = [
            FrameRequest(pattern, 2) for pattern in (self.grey_pattern, self.texture_pattern, self.grey_pattern)
        ]
        capture = self.sequencer.capture_settled if is_settled else self.sequencer.capture_complete
        greys, textures, greys_after = capture(requests)
        observation = Observation(greys[0], textures[0], greys_after[-1])
        for pair in [textures, *zip(greys, greys_after, strict=True)]:
            if disagreement := self.describe_disagreement(*pair):
                return observation, f"frames of one pattern differ ({disagreement})"
        if not self.describe_disagreement(observation.grey, observation.texture):
            return observation, "a textured pattern and grey give the same frame"
        return observation, ""
