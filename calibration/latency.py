"""Estimates the projector-to-camera latency from timed flashes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

MIN_STEADY_PERIOD_S = 0.004
MIN_JITTER_PERIODS = 0.25


@dataclass(frozen=True)
class FlashResponse:
    """The frames after one flip, up to the first that showed only the new pattern."""

    arrival_times_s: Sequence[float]  # Relative to the flip.
    first_changed_index: int


class Timing(BaseModel):
    """The measured timing of a bench. The aliases are the keys that sessions store."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    frame_period_s: Annotated[float, Field(alias="period")]
    onset_s: Annotated[float, Field(alias="onset")]  # No frame that arrives earlier after a flip has started to change.
    settle_s: Annotated[float, Field(alias="settle")]  # Every frame that arrives later has finished changing.
    jitter_s: Annotated[float, Field(alias="jitter")]
    stale_frame_count: Annotated[int, Field(alias="stale_frames")]  # For cameras whose latency is a queue, not a time.
    is_steady: Annotated[bool, Field(alias="steady")]  # Whether frames arrive evenly enough to pipeline by timestamp.
    tolerance_levels: Annotated[float, Field(alias="tolerance")]  # The largest distance between frames of one pattern.

    @property
    def safe_delay_s(self) -> float:
        """The delay for a pattern whose frame is indistinguishable from the last. Flashes may miss the worst case."""
        return 1.1 * self.settle_s + self.jitter_s / 2 + 1.4 * self.frame_period_s

    @property
    def has_jitter(self) -> bool:
        return self.jitter_s > MIN_JITTER_PERIODS * self.frame_period_s

    @property
    def transition_frame_count(self) -> int:
        """The number of frames after a flip's onset that may blend two patterns."""
        return max(1, round((self.settle_s - self.onset_s) / self.frame_period_s))


def estimate_timing(
    flashes: Sequence[FlashResponse], frame_intervals_s: Sequence[float], tolerance_levels: float
) -> Timing:
    short_interval_s, period_s, long_interval_s = np.percentile(frame_intervals_s, [25, 50, 70]).tolist()
    arrival_times = [flash.arrival_times_s for flash in flashes]
    # The last unsettled frame bounds the latency; the first settled one would count a dropped frame as latency.
    settle_times_s = [times[-2] + period_s if len(times) > 1 else times[0] for times in arrival_times]
    return Timing(
        frame_period_s=period_s,
        onset_s=min(flash.arrival_times_s[flash.first_changed_index] for flash in flashes),
        settle_s=max(settle_times_s),
        jitter_s=float(np.ptp(settle_times_s)),
        stale_frame_count=max(map(len, arrival_times)) - 1,
        is_steady=period_s >= MIN_STEADY_PERIOD_S and long_interval_s - short_interval_s < 0.5 * period_s,
        tolerance_levels=tolerance_levels,
    )
