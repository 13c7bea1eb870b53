"""The captured attacks that an imported session holds."""

from dataclasses import replace

from pydantic import BaseModel

from labrig.core.pose import Pose
from labrig.sessions.scoring.trials import SCORE_PURPOSE, create_trial
from labrig.sessions.storage.records import PatternRecord, Trial
from labrig.sessions.storage.store import SessionStore


class ImportJob(BaseModel):
    """The `job` in an imported session's metadata."""

    attacks: list[PatternRecord]
    poses: list[Pose]


def get_imported_trials(store: SessionStore) -> list[Trial]:
    job = ImportJob.model_validate(store.metadata.job)
    trials = []
    for record in job.attacks:
        frame_name = record.pattern_name or record.pattern  # Format 1 has neither `pattern_name` nor `resize`.
        frames = (store.index.get_frames(SCORE_PURPOSE, pose).get(frame_name) for pose in job.poses)
        area_record = replace(record, resize="area")
        trials += [create_trial(store, area_record, frame, pose_seen=frame.pose == Pose()) for frame in frames if frame]
    return trials
