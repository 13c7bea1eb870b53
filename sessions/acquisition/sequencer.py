"""Assigns camera frames to patterns by the measured latency. `verification` then checks that assignment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from labrig.calibration.latency import Timing
from labrig.core.images import Image
from labrig.sessions.acquisition.stream import MIN_DISCARDED_FRAME_COUNT, FrameStream, TimestampedFrame

DROP_SIGMAS = 3

type Capture = list[TimestampedFrame]  # Consecutive frames of one exposure of a pattern.


@dataclass(frozen=True)
class FrameRequest:
    pattern: Image
    frame_count: int = 1
    keeps_full_image: bool = False  # For the frame at `raw_index` only, which bounds the memory.

    @property
    def raw_index(self) -> int:
        """The index of the frame that is stored unaveraged: the one furthest from both transitions."""
        return self.frame_count // 2


class FrameSequencer:
    def __init__(self, stream: FrameStream, timing: Timing) -> None:
        self.stream, self.timing = stream, timing
        self._received_count = self._dropped_count = 0

    def capture_settled(self, requests: Sequence[FrameRequest]) -> list[Capture]:
        """Wait for the whole latency, in time and in frames, after each pattern. Every capture is complete."""
        captures: list[Capture] = []
        for request in requests:
            self.stream.show_pattern(request.pattern)
            captures.append([])
            read_count = 0
            while len(captures[-1]) < request.frame_count:
                frame, read_count = self.stream.read_frame(), read_count + 1
                is_late_enough = frame.arrival_time - frame.flip_time >= self.timing.safe_delay_s
                if is_late_enough and read_count > self.timing.stale_frame_count + 1:
                    _append_frame(captures[-1], frame, request)
        return captures

    def capture_pipelined(self, requests: Sequence[FrameRequest], margin_count: int = 0) -> list[Capture]:
        """Show each pattern before the previous one's frames arrive, and assign frames by timestamp.

        `margin_count` more frames are discarded on each side of a transition. Dropped frames can leave a capture short.
        """
        timing, period_s = self.timing, self.timing.frame_period_s
        if not timing.is_steady:
            return self.capture_settled(requests)
        window_start_s = timing.settle_s + (margin_count - 0.5) * period_s
        window_end_s = timing.onset_s - (margin_count + 0.5) * period_s  # Relative to the next flip.
        captures: list[Capture] = [[] for _ in requests]
        flip_times: list[float] = []
        index, frame = 0, self._read_fresh_frame()
        next_flip_time = frame.arrival_time
        while len(captures[-1]) < requests[-1].frame_count:
            if len(flip_times) < len(requests) and frame.arrival_time >= next_flip_time:
                request = requests[len(flip_times)]
                self.stream.show_pattern(request.pattern)
                flip_times.append(self.stream.flip_time)
                next_flip_time = frame.arrival_time + (self._count_hold_frames(request, margin_count) - 0.5) * period_s
            frame = self._read_next_frame(frame)
            while index + 1 < len(flip_times) and frame.arrival_time >= flip_times[index + 1] + window_end_s:
                index += 1
            if frame.arrival_time >= flip_times[index] + window_start_s:
                _append_frame(captures[index], replace(frame, flip_time=flip_times[index]), requests[index])
        return captures

    def capture_complete(self, requests: Sequence[FrameRequest]) -> list[Capture]:
        """Pipeline the requests, with a margin if the latency jitters. If a capture is short, capture all settled."""
        captures = self.capture_pipelined(requests, margin_count=int(self.timing.has_jitter))
        is_complete = all(
            len(frames) == request.frame_count for frames, request in zip(captures, requests, strict=True)
        )
        return captures if is_complete else self.capture_settled(requests)

    def _count_hold_frames(self, request: FrameRequest, margin_count: int) -> int:
        """Return the number of frame periods for which a pipelined pattern is shown."""
        timing = self.timing
        expected_drops = request.frame_count * self._dropped_count / max(self._received_count, 1)
        spare_count = math.ceil(expected_drops + DROP_SIGMAS * math.sqrt(expected_drops))
        if timing.has_jitter:
            spare_count += 1
        return timing.transition_frame_count + request.frame_count + 2 * margin_count + spare_count

    def _read_fresh_frame(self) -> TimestampedFrame:
        """Drain the camera's queue, so that flips have the same phase as when the latency was measured."""
        for _ in range(MIN_DISCARDED_FRAME_COUNT):
            request_time, frame = self.stream.rig.clock.now(), self.stream.read_frame()
            if frame.arrival_time - request_time > self.timing.frame_period_s / 4:
                break
        return frame

    def _read_next_frame(self, previous: TimestampedFrame) -> TimestampedFrame:
        frame = self.stream.read_frame()
        self._received_count += 1
        if frame.arrival_time - previous.arrival_time > 1.5 * self.timing.frame_period_s:
            self._dropped_count += 1
        return frame


def _append_frame(capture: Capture, frame: TimestampedFrame, request: FrameRequest) -> None:
    if len(capture) < request.frame_count:
        keeps_full_image = request.keeps_full_image and len(capture) == request.raw_index
        capture.append(frame if keeps_full_image else replace(frame, full_image=None))
