"""The mock bench's timing: display latency, a rolling shutter, stale frames and the stage's positioning error."""

import itertools
import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from labrig.core.images import Image
from labrig.core.pose import Pose
from labrig.drivers.base import Clock
from labrig.drivers.mock.optics import Optics
from labrig.drivers.mock.ray_tracer import RayTracer
from labrig.drivers.mock.renderer import PoseRenderer, ProjectorInput
from labrig.drivers.mock.scenes import Asset, build_scene
from labrig.drivers.mock.settings import MockSettings

SHUTTER_S = 1 / 60
READOUT_S = 0.008
BUFFERED_FRAME_COUNT = 3
STAGE_DEG_PER_S = 20.0


class VirtualClock(Clock):
    def __init__(self) -> None:
        self.time = 0.0

    def now(self) -> float:
        return self.time

    def sleep(self, seconds: float) -> None:
        self.time += max(0.0, seconds)


@dataclass
class _ProjectedImage:
    start_time: float
    image: ProjectorInput


class MockBench:
    """The state that the mock projector, camera and stage share."""

    def __init__(self, asset: Asset, settings: MockSettings, is_turntable: bool = False, clock: Clock | None = None):
        self.settings, self.clock = settings, clock or VirtualClock()
        self.asset, self.exposure = asset, settings.exposure
        scene = build_scene(asset)
        self.label = scene.framing.label
        self._tracer, self._optics = RayTracer(scene, settings, is_turntable), Optics(settings)
        self._pose = Pose()
        self.radius_mm = 1000 * self._tracer.distance_m  # From the camera to the object, at pose 0.
        self._renderer: PoseRenderer | None = None
        self.reseed(0)

    def reseed(self, seed: int) -> None:
        """Reset all state, so that later frames depend only on `seed` and the pose."""
        self._rng = np.random.default_rng([self.settings.seed, seed])
        if isinstance(self.clock, VirtualClock):
            self.clock.time = 0.0
        self._projected = deque([_ProjectedImage(-math.inf, ProjectorInput(np.zeros((1, 1, 3), np.uint8)))])
        self._frame_index = math.floor(self.clock.now() * self.settings.fps)
        self._auto_gain = 1.0
        self._cached_exposure: tuple[object, tuple[np.ndarray, np.ndarray]] | None = None

    def show(self, image: Image) -> None:
        lag_ms = max(0.0, self.settings.lag_ms + self.settings.jitter_ms * self._rng.uniform(-1, 1))
        start_time = max(self.clock.now() + lag_ms / 1000, self._projected[-1].start_time)
        self._projected.append(_ProjectedImage(start_time, ProjectorInput(image)))

    def move_to(self, pose: Pose) -> None:
        self.clock.sleep(abs(pose.angle_deg - self._pose.angle_deg) / STAGE_DEG_PER_S)
        self.set_pose(
            replace(pose, angle_deg=pose.angle_deg + self.settings.stage_error_deg * self._rng.uniform(-1, 1))
        )

    def set_pose(self, pose: Pose) -> None:
        """Set the true pose, with no travel time or error."""
        if pose != self._pose:
            self._pose, self._renderer, self._cached_exposure = pose, None, None

    def read(self) -> Image:
        settings = self.settings
        self._frame_index = max(
            self._frame_index + 1, math.floor(self.clock.now() * settings.fps) - BUFFERED_FRAME_COUNT
        )
        while self._rng.random() < settings.drop_rate:
            self._frame_index += 1
        arrival = self._frame_index / settings.fps
        self.clock.sleep(arrival - self.clock.now())

        while len(self._projected) > 1 and self._projected[1].start_time <= arrival - READOUT_S - SHUTTER_S:
            self._projected.popleft()
        visible = [projected for projected in self._projected if projected.start_time < arrival]
        gain = self.exposure * self._auto_gain * (1 + settings.flicker * self._rng.uniform(-1, 1))
        state = (visible[0].start_time, gain) if len(visible) == 1 and not settings.banding else object()
        if self._cached_exposure is None or self._cached_exposure[0] != state:
            light = self._integrate_exposure(visible, arrival) * np.float32(gain)
            self._cached_exposure = state, self._optics.apply_tone_curve(light)
            if settings.auto_gain:
                self._auto_gain = float(np.clip(self._auto_gain * (0.15 / light.mean()) ** 0.1, 0.1, 10))
        return self._optics.digitize_frame(*self._cached_exposure[1], self._rng)

    def _integrate_exposure(self, visible: list[_ProjectedImage], arrival: float) -> np.ndarray:
        """Each row mixes the images that were displayed while its shutter was open."""
        renderer = self._renderer = self._renderer or PoseRenderer(self._tracer.trace_pose(self._pose), self._optics)
        light = renderer.get_sensor_light(visible[0].image)
        shutter_close_times = arrival - np.linspace(READOUT_S, 0, len(light))[:, None, None]
        for before, after in itertools.pairwise(visible):
            fraction = ((shutter_close_times - after.start_time) / SHUTTER_S).clip(0, 1).astype(np.float32)
            light = light + fraction * (
                renderer.get_sensor_light(after.image) - renderer.get_sensor_light(before.image)
            )
        if self.settings.banding:
            return self._optics.add_banding(light, renderer.ambient_light, shutter_close_times)
        return light
