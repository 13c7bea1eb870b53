"""Records the scene with the first batch at each pose: its anchor frames, its lighting and its fringe tracks."""

import io
from collections.abc import Sequence
from functools import cache

import numpy as np

from labrig.calibration.decoding import decode_fringes
from labrig.calibration.patterns import DEFAULT_FRINGES, FringeSet, make_fringes, make_phase_offsets
from labrig.calibration.tracks import Tracks, locate_tracks
from labrig.core.hashing import compute_key
from labrig.core.images import Image
from labrig.core.pose import Pose
from labrig.sessions.acquisition.findings import select_pose_findings
from labrig.sessions.acquisition.lighting import HIGH_CLIPPED_FRACTION, check_exposure, check_field_of_view
from labrig.sessions.acquisition.scene import Observation
from labrig.sessions.acquisition.sequencer import FrameRequest
from labrig.sessions.acquisition.timing import WHITE
from labrig.sessions.storage.events import CheckResult
from labrig.sessions.storage.files import PATTERN_PREFIX
from labrig.sessions.storage.records import SURVEY_TOPIC, Unit
from labrig.sessions.storage.store import SessionStore

REDUCED_FRINGES = FringeSet(periods=(1.25, 0.125), phase_offsets_deg=make_phase_offsets(3))
REDUCED_FRINGE_SIZE = 256

_get_fringes = cache(make_fringes)


class SurveyRequests:
    """A batch's `requests`, followed by those that a survey adds. A batch that has the full fringes needs no others."""

    def __init__(self, requests: Sequence[FrameRequest]) -> None:
        self.requests = [*requests, FrameRequest(WHITE)]
        self._white_index = len(requests)
        if fringe_indices := _find_full_fringes([request.pattern for request in requests]):
            self._fringes, self._fringe_indices = DEFAULT_FRINGES, fringe_indices
        else:
            self.requests += map(FrameRequest, _get_fringes(REDUCED_FRINGE_SIZE, REDUCED_FRINGES))
            self._fringes = REDUCED_FRINGES
            self._fringe_indices = list(range(self._white_index + 1, len(self.requests)))

    def check_lighting(self, images: dict[int, Image], baseline: Observation, pose: Pose) -> list[CheckResult]:
        """`images` holds a frame for each index of `requests`."""
        grey, white = baseline.grey.image, images[self._white_index]
        exposure = check_exposure(grey, white, white_clipping_limit=HIGH_CLIPPED_FRACTION)
        return select_pose_findings([exposure, check_field_of_view(grey, white)], pose)

    def locate_tracks(self, images: dict[int, Image], baseline: Observation) -> Tracks:
        frames = np.stack([images[index] for index in self._fringe_indices])
        return locate_tracks(decode_fringes(frames, self._fringes), baseline.grey.image)


def save_survey(store: SessionStore, pose: Pose, baseline: Observation, texture_pattern: Image, tracks: Tracks) -> Unit:
    np.save(buffer := io.BytesIO(), tracks)
    prefix = f"surveys/{pose.slug}/"
    paths = {
        "grey": store.save_image(f"{prefix}grey-", baseline.grey.image),
        "texture": store.save_image(f"{prefix}texture-", baseline.texture.image),
        "texture_pattern": store.save_image(PATTERN_PREFIX, texture_pattern),
        "tracks": store.save_bytes(f"{prefix}tracks-", buffer.getvalue(), ".npy"),
    }
    result = {**vars(pose), **paths}
    return Unit(key=compute_key(SURVEY_TOPIC, pose), topic=SURVEY_TOPIC, files=tuple(paths.values()), result=result)


def load_tracks(store: SessionStore, pose: Pose) -> Tracks:
    return np.load(store.require_file(store.index.surveys[pose].tracks), allow_pickle=False)


def _find_full_fringes(patterns: Sequence[Image]) -> list[int]:
    """Return the indices of a run of patterns that equals the default fringes, or an empty list."""
    if len(patterns) < DEFAULT_FRINGES.frame_count:
        return []
    fringes = _get_fringes(len(patterns[0]), DEFAULT_FRINGES)
    for start in range(len(patterns) - len(fringes) + 1):
        if all(map(np.array_equal, patterns[start:], fringes, strict=False)):
            return list(range(start, start + len(fringes)))
    return []
