"""Writes a captured frame to the session directory."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from labrig.core.images import encode_image
from labrig.core.pose import Pose
from labrig.sessions.acquisition.stream import TimestampedFrame
from labrig.sessions.storage.records import Frame, FrameRole
from labrig.sessions.storage.store import SessionStore


def save_frame(
    store: SessionStore, frame: TimestampedFrame, pose: Pose, role: FrameRole, purpose: str, name: str, pattern: str
) -> Frame:
    """Write the frame's files, and return its record. It counts only once a unit that holds it is committed."""
    data, prefix = encode_image(frame.image), f"frames/{pose.slug}/{purpose}-"
    return Frame(
        path=store.save_bytes(prefix if name else f"{prefix}grey-", data, ".png"),
        full_path=None if frame.full_image is None else store.save_image(f"full/{pose.slug}/", frame.full_image),
        sha256=hashlib.sha256(data).hexdigest(),
        pattern=pattern,
        role=role,
        purpose=purpose,
        name=name,
        shown_s=round(frame.flip_time, 4),
        captured_s=round(frame.arrival_time, 4),
        **vars(pose),
    )


def save_averages(store: SessionStore, record: Frame, captures: Sequence[Sequence[TimestampedFrame]]) -> Frame:
    """Write the mean of each capture's frames, and return `record` with their paths."""
    prefix = f"averages/{record.pose.slug}/{record.purpose}-"
    means = (np.mean([frame.image for frame in frames], axis=0, dtype=np.float32) for frames in captures)
    return replace(record, averages=tuple(store.save_average(prefix, mean) for mean in means))
