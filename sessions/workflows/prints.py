"""Photographs crafted images as prints on the mock bench (RFCoA's Table 3)."""

from collections.abc import Sequence
from dataclasses import replace

from labrig.core.hashing import compute_key, derive_seed
from labrig.core.pose import Pose
from labrig.core.progress import ProgressCounter
from labrig.drivers.rig.config import create_mock_config
from labrig.drivers.rig.rig import Rig
from labrig.sessions.acquisition.stream import FrameStream
from labrig.sessions.acquisition.timing import GREY
from labrig.sessions.storage.records import Trial, Unit
from labrig.sessions.storage.store import SessionStore

PRINT_TOPIC = "print"
SETTLE_DELAY_S = 0.3


def capture_prints(
    store: SessionStore, trials: Sequence[Trial], poses: Sequence[Pose], count_trials: ProgressCounter
) -> list[Trial]:
    """Return a trial for each of `trials` at each pose. Its reference is a print of the clean image at that pose."""
    print_trials = []
    for trial in trials:
        frames, references = (_capture_frames(store, image, poses) for image in (trial.frame, trial.reference))
        print_trials += [
            replace(trial, **vars(pose), evidence="captured", simulated=True, frame=frame, reference=reference)
            for pose, frame, reference in zip(poses, frames, references, strict=True)
        ]
        count_trials(1)
    return print_trials


def _capture_frames(store: SessionStore, image: str, poses: Sequence[Pose]) -> list[str]:
    keys = {pose: compute_key(PRINT_TOPIC, image, pose) for pose in poses}
    if missing_poses := [pose for pose in poses if keys[pose] not in store.index.units]:
        with Rig(create_mock_config(), {"photo": store.load_image(image)}) as rig:
            rig.check_poses(missing_poses)
            for pose in missing_poses:
                rig.reseed(derive_seed(compute_key(pose)))
                rig.move_to(pose)
                rig.reseed(derive_seed(keys[pose]))
                (frame,) = FrameStream(rig).capture_after_delay(GREY, SETTLE_DELAY_S)
                path = store.save_image(f"frames/{pose.slug}/print-", frame.image)
                store.commit_units([Unit(key=keys[pose], topic=PRINT_TOPIC, files=(path,))])
    return [store.index.units[keys[pose]].files[0] for pose in poses]
