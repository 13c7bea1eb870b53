"""Estimates of the time and the disk space that capturing takes."""

from dataclasses import dataclass

from labrig.core.progress import Step

FRAME_BYTES = 150_000
SCORED_FRAME_BYTES = 700_000  # With its two averages.


@dataclass(frozen=True)
class BenchCosts:
    diagnostics_s: float
    pipelined_frame_s: float  # A calibration pattern's two captures.
    settled_frame_s: float  # A scored pattern's two captures.
    move_s: float  # With the check of the scene on arrival.
    survey_s: float

    def estimate_capture(
        self,
        key: str,
        label: str,
        frame_count: int,
        frame_s: float,
        move_count: int,
        frame_bytes: int = SCORED_FRAME_BYTES,
    ) -> Step:
        return Step(
            key, label, frame_count * frame_s + move_count * self.move_s, frame_count, frame_count * frame_bytes
        )


MOCK_BENCH_COSTS = BenchCosts(diagnostics_s=2, pipelined_frame_s=0.03, settled_frame_s=0.08, move_s=0.3, survey_s=0.6)
REAL_BENCH_COSTS = BenchCosts(diagnostics_s=22, pipelined_frame_s=0.25, settled_frame_s=0.55, move_s=3.5, survey_s=3.5)
