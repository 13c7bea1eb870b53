"""The stored frames that define each pose's scene. Every later visit and batch must match them."""

from dataclasses import dataclass

import cv2

from labrig.calibration.agreement import FrameDifference, measure_difference
from labrig.calibration.registration import Registration, register_frames, register_scene
from labrig.core.images import Image
from labrig.core.pose import Pose
from labrig.sessions.acquisition.scene import PROBE_TEXTURE, Observation
from labrig.sessions.storage.store import SessionStore

TEXTURE_CANDIDATE_COUNT = 4
MIN_TEXTURE_DETAIL_LEVELS = 10
RETURN_TOLERANCE_SCALE = 2  # A stage's positioning error moves edges within the blocks.


@dataclass(frozen=True)
class Anchor:
    grey: Image
    texture: Image | None = None
    texture_pattern: Image | None = None
    path: str = ""  # Of `grey`, if it is stored.

    @classmethod
    def from_observation(cls, observation: Observation) -> Anchor:
        return cls(observation.grey.image, observation.texture.image)

    def register_observation(self, observation: Observation) -> Registration:
        if self.texture is None:
            return register_frames(observation.grey.image, self.grey)
        return register_scene(observation.grey.image, observation.texture.image, self.grey, self.texture)

    def is_identical(self, observation: Observation, tolerance: FrameDifference) -> bool:
        """Return whether the match is too close to hide a faint shadow, which a registration's limits allow."""
        difference = measure_difference(observation.grey.image, self.grey)
        edge_ratio = max(difference.band / tolerance.band, difference.coarse / tolerance.coarse)
        return edge_ratio <= RETURN_TOLERANCE_SCALE and difference.region <= tolerance.region


def load_anchor(store: SessionStore, pose: Pose, grey_pattern: Image) -> Anchor | None:
    """Use the pose's survey. Without one, as in format 1, use its first grey frame and a calibration texture."""
    if survey := store.index.surveys.get(pose):
        grey, texture, pattern = map(store.load_image, (survey.grey, survey.texture, survey.texture_pattern))
        return Anchor(grey, texture, pattern, survey.grey)
    grey_frames = store.index.grey_frames.get(pose, {}).values()
    matching_frames = (frame for frame in grey_frames if store.load_image(frame.pattern).shape == grey_pattern.shape)
    if (grey_frame := next(matching_frames, None)) is None:
        return None
    grey = store.load_image(grey_frame.path)
    samples = [frame for frame in store.index.get_pattern_frames() if (frame.pose, frame.role) == (pose, "calibration")]
    for sample in reversed(samples[-TEXTURE_CANDIDATE_COUNT:]):
        pattern = store.load_image(sample.pattern)
        if cv2.Laplacian(pattern, cv2.CV_32F).std() > MIN_TEXTURE_DETAIL_LEVELS:
            return Anchor(grey, store.load_image(sample.path), pattern, grey_frame.path)
    return Anchor(grey, path=grey_frame.path)


def get_texture_pattern(anchor: Anchor | None) -> Image:
    return PROBE_TEXTURE if anchor is None or anchor.texture_pattern is None else anchor.texture_pattern
