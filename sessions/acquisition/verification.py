"""Captures each pattern twice, and accepts it only if independent evidence confirms every frame.

A block is: probes, its patterns, probes, and its patterns in another order. The probes are the textured pattern and
grey, and must agree with the baseline. A disturbance that affects one capture of a pattern makes its captures
disagree. One that lasts through both also covers the probes between them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from labrig.core.errors import DeviceError
from labrig.sessions.acquisition.anchors import Anchor
from labrig.sessions.acquisition.scene import MAX_DISTURBANCE_S, Observation, SceneObserver
from labrig.sessions.acquisition.sequencer import Capture, FrameRequest

PASS_FRAME_COUNT = 96  # About 3 s at 30 fps: the most that one disturbance invalidates.
MAX_ISOLATED_MISMATCHES = 2
# After this many consecutive failed blocks: measure the latency again, stop pipelining, and stop the run.
RETIMING_FAILURE_COUNT, SETTLED_FAILURE_COUNT, MAX_FAILURE_COUNT = 3, 4, 12
RESTORE_TIMEOUT_S = 10.0  # For a scene that is constant, but outside the limits.
MARGIN_BLOCK_COUNT = 8  # The blocks after a mismatch that discard an extra frame on each side of a transition.


class SceneChangedError(Exception):
    """The baseline has been replaced, so captures that were verified against the previous one are invalid."""


@dataclass(frozen=True)
class _BlockResult:
    accepted: dict[int, tuple[Capture, Capture]]  # By index in the block.
    reason: str = ""  # Why the others were rejected.
    probes: Observation | None = None


type RetakeCallback = Callable[[str, int], None]  # Takes the reason and the number of patterns.


class FrameVerifier:
    """Captures during one visit to a pose. `baseline` must match `anchor`, or becomes it after MAX_DISTURBANCE_S."""

    def __init__(
        self, observer: SceneObserver, baseline: Observation, anchor: Anchor | None, log_retake: RetakeCallback
    ) -> None:
        self.baseline = baseline
        self._observer, self._anchor, self._log_retake = observer, anchor, log_retake
        self._margin_block_count = 0

    def capture_verified(self, requests: Sequence[FrameRequest]) -> Iterator[tuple[int, tuple[Capture, Capture]]]:
        """Yield each request's index and two captures, in any order. They are valid only if no exception follows."""
        start_time, failure_count, latest = self._observer.clock.now(), 0, self.baseline
        pending = list(range(len(requests)))
        while pending:
            block = pending[: self._count_block_requests([requests[i] for i in pending], failure_count)]
            result = self._capture_block([requests[index] for index in block], failure_count)
            yield from ((block[position], captures) for position, captures in result.accepted.items())
            rejected = [index for position, index in enumerate(block) if position not in result.accepted]
            pending = rejected + pending[len(block) :]
            if rejected:
                self._log_retake(result.reason, len(rejected))
            if result.accepted and result.probes:
                failure_count, latest = 0, result.probes
                if latest.grey.arrival_time > start_time + MAX_DISTURBANCE_S:
                    self._confirm_baseline()
            else:
                failure_count += 1
                self._recover_from_failure(failure_count, result.reason)
        if self._anchor is None:
            self._wait_for_baseline((self.baseline, start_time))
        elif failure := self._find_scene_change(latest):
            raise _create_scene_error(failure)
        self.baseline = latest  # It follows slow drift, which the anchor limits.

    def _confirm_baseline(self) -> None:
        self._anchor = self._anchor or Anchor.from_observation(self.baseline)

    def _find_scene_change(self, observation: Observation) -> str:
        return self._anchor.register_observation(observation).describe_failures() if self._anchor else ""

    def _count_block_requests(self, requests: Sequence[FrameRequest], failure_count: int) -> int:
        """Each failure halves the block, so that it can fit between frequent disturbances."""
        totals = accumulate(request.frame_count + 1 for request in requests)
        return max(1, sum(total <= PASS_FRAME_COUNT >> failure_count for total in totals))

    def _capture_block(self, requests: Sequence[FrameRequest], failure_count: int) -> _BlockResult:
        observer, order = self._observer, _shuffle_halves(len(requests), seed=failure_count)
        probes = [FrameRequest(observer.texture_pattern), FrameRequest(observer.grey_pattern)]
        sequence = [*probes, *requests, *probes, *(replace(requests[i], keeps_full_image=False) for i in order)]
        if failure_count >= SETTLED_FAILURE_COUNT:
            captures = observer.sequencer.capture_settled(sequence)
        else:
            captures = observer.sequencer.capture_pipelined(sequence, margin_count=min(1, self._margin_block_count))
        self._margin_block_count = max(0, self._margin_block_count - 1)
        first_pass, second_pass = captures[: len(sequence) // 2], captures[len(sequence) // 2 :]
        for texture, grey, *_ in (first_pass, second_pass):
            if not (texture and grey):
                return _BlockResult({}, "the camera dropped frames")
            observation = Observation(grey[0], texture[0], grey[0])
            if change := observer.describe_change(observation, self.baseline):
                self._margin_block_count = MARGIN_BLOCK_COUNT
                return _BlockResult({}, f"the scene or the latency changed ({change})")
        repeats = dict(zip(order, second_pass[len(probes) :], strict=True))
        pairs = [(capture, repeats[index]) for index, capture in enumerate(first_pass[len(probes) :])]
        accepted_indices, reason = self._compare_passes(requests, pairs, order)
        return _BlockResult({index: pairs[index] for index in accepted_indices}, reason, observation)

    def _compare_passes(
        self, requests: Sequence[FrameRequest], pairs: Sequence[tuple[Capture, Capture]], order: Sequence[int]
    ) -> tuple[list[int], str]:
        """Return the indices of the accepted requests, and why the others were rejected.

        Two alike disturbances can hit both captures of one pattern. Its neighbours then disagree, so a mismatch also
        rejects the adjacent patterns of both passes, and several reject the block.
        """
        mismatches = {}
        for index, pair in enumerate(pairs):
            disagreements = (self._observer.describe_disagreement(*frames) for frames in zip(*pair, strict=False))
            if disagreement := next(filter(None, disagreements), ""):
                mismatches[index] = f"two captures of a pattern disagree ({disagreement})"
        rejected = {index for index, pair in enumerate(pairs) if min(map(len, pair)) < requests[index].frame_count}
        if mismatches:
            self._margin_block_count = MARGIN_BLOCK_COUNT
        if len(mismatches) > MAX_ISOLATED_MISMATCHES:
            rejected.update(order)
        for index in mismatches:
            position = order.index(index)
            rejected.update(range(index - 1, index + 2), order[max(0, position - 1) : position + 2])
        accepted_indices = [index for index in range(len(requests)) if index not in rejected]
        return accepted_indices, next(iter(mismatches.values()), "the camera dropped frames")

    def _recover_from_failure(self, failure_count: int, reason: str) -> None:
        if failure_count >= MAX_FAILURE_COUNT:
            raise DeviceError(
                f"{failure_count} consecutive attempts to capture failed, because {reason}. None of the batch was "
                "kept. Check for motion, vibration or flicker, then resume."
            )
        self._wait_for_baseline()
        if failure_count == RETIMING_FAILURE_COUNT:
            self._observer.remeasure_timing()

    def _wait_for_baseline(self, previous: tuple[Observation, float] | None = None) -> None:
        """Return once the baseline is observed and confirmed, or adopt a lasting change that is within the limits."""
        failure = "it does not stay constant"
        for observation, stable_s in self._observer.observe_scene(previous):
            if not (change := self._observer.describe_change(observation, self.baseline)):
                if self._anchor or stable_s > MAX_DISTURBANCE_S:
                    self._confirm_baseline()
                    return
            elif stable_s > MAX_DISTURBANCE_S and not (failure := self._find_scene_change(observation)):
                self.baseline = observation
                self._confirm_baseline()
                raise SceneChangedError(f"the scene changed ({change})")
            elif stable_s > RESTORE_TIMEOUT_S:
                break
        raise _create_scene_error(failure)


def _create_scene_error(failure: str) -> DeviceError:
    return DeviceError(
        f"The scene changed during a batch: {failure}. None of it was kept. "
        "Let the projector warm up, put back whatever moved, and resume."
    )


def _shuffle_halves(count: int, seed: int) -> list[int]:
    """Return an order with new neighbours, in which a pattern's two captures stay at least half a pass apart."""
    rng = np.random.default_rng([count, seed])
    return [*rng.permutation(half).tolist() for half in np.array_split(np.arange(count), 2)]
