"""Pairs patterns with their stored frames."""

from collections.abc import Sequence
from typing import Any

from labrig.core.pose import Pose
from labrig.sessions.storage.records import Frame, PatternRecord, Trial
from labrig.sessions.storage.store import SessionStore

SCORE_PURPOSE = "score"


def create_trial(store: SessionStore, record: PatternRecord, frame: Frame, **fields: Any) -> Trial:
    return Trial(
        **vars(record),
        **vars(frame.pose),
        simulated=store.metadata.simulated,
        frame=frame.path,
        reference=frame.references[0],
        reference_after=frame.references[-1],
        frame_averages=frame.averages,
        reference_averages=store.index.get_reference_averages(frame),
        **frame.get_measured_values(),
        **fields,
    )


def get_captured_trials(
    store: SessionStore,
    record: PatternRecord,
    poses: Sequence[Pose],
    seen_poses: Sequence[Pose] = (),
    purpose: str = SCORE_PURPOSE,
) -> list[Trial]:
    """Return a trial for each of `poses` at which the pattern was captured. Such frames are named by its path."""
    frames = (store.index.get_frames(purpose, pose).get(record.pattern) for pose in poses)
    return [create_trial(store, record, frame, pose_seen=frame.pose in seen_poses) for frame in frames if frame]
