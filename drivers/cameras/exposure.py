"""The exposures that a camera may be set to, and the move from one to the next. All values are in milliseconds."""

import math
from collections.abc import Callable, Iterable

REFRESH_PERIOD_MS = 1000 / 60
MAX_STEP_MS = 250.0  # A longer exposure would approach the limits on latency and on a read.
RELATIVE_TOLERANCE = 0.01  # Cameras round an exposure to their own clock.

# A DLP projector mixes its colours over one refresh, so the steps from that length up are whole refresh periods.
REFRESH_STEPS_MS = (
    *(tenths / 10 for tenths in range(1, int(7.5 * REFRESH_PERIOD_MS))),
    *(count * REFRESH_PERIOD_MS for count in range(1, round(MAX_STEP_MS / REFRESH_PERIOD_MS) + 1)),
)
POWER_OF_TWO_STEPS_MS = tuple(1000 * 2.0**exponent for exponent in range(-13, round(math.log2(MAX_STEP_MS / 1000)) + 1))


class ExposureStepper:
    """`write_exposure` sets the device, and returns the exposure that it applied, or None if it refused."""

    def __init__(
        self, write_exposure: Callable[[float], float | None], applied_ms: float, steps_ms: Iterable[float]
    ) -> None:
        self.applied_ms = applied_ms
        self._write_exposure = write_exposure
        self._steps_ms = [applied_ms, *steps_ms]  # The initial exposure can always be restored.

    def set_exposure(self, requested_ms: float) -> None:
        """Move to the step nearest `requested_ms`, and by at least one step unless the device's range ends here."""
        if not 0 < requested_ms < math.inf:
            raise ValueError(f"The exposure must be positive and finite, not {requested_ms}.")
        start_ms = self.applied_ms
        if math.isclose(requested_ms, start_ms):
            return
        direction = 1 if requested_ms > start_ms else -1

        def is_progress(exposure_ms: float) -> bool:
            return direction * math.log(exposure_ms / start_ms) > RELATIVE_TOLERANCE

        if not (candidates_ms := list(filter(is_progress, self._steps_ms))):
            return
        # A device may refuse a step outside its range, or round a small one back. Many have only powers of two.
        for target_ms in (requested_ms, start_ms * 2.0**direction, start_ms * 4.0**direction):
            step_ms = min(candidates_ms, key=lambda candidate_ms: abs(math.log(candidate_ms / target_ms)))
            self.applied_ms = self._write_exposure(step_ms) or self.applied_ms
            if is_progress(self.applied_ms):
                return
