"""The light on the sensor at one pose, for any projector image."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable
from functools import cached_property

import numpy as np

from labrig.core.images import Image, fit_to_screen
from labrig.drivers.mock.optics import Optics
from labrig.drivers.mock.ray_tracer import PANEL_SIZE, LightTransportMaps

CACHE_BYTES = 64_000_000


class ProjectorInput:
    """A copy of an image, which its sender may then reuse."""

    def __init__(self, image: Image) -> None:
        self.image = image.copy()

    @cached_property
    def key(self) -> Hashable:
        return self.image.shape, hashlib.sha256(self.image).digest()

    @property
    def fills_panel_uniformly(self) -> bool:
        height, width = self.image.shape[:2]
        return height == width and bool((self.image == self.image[0, 0]).all())


class PoseRenderer:
    def __init__(self, transport: LightTransportMaps, optics: Optics) -> None:
        self._transport, self._optics = transport, optics
        self._cache: OrderedDict[Hashable, np.ndarray] = OrderedDict()  # From the least recently used.
        self.ambient_light = optics.apply_colour_filters(optics.focus_radiance(transport.ambient))

    def get_sensor_light(self, shown: ProjectorInput) -> np.ndarray:
        """The result is cached, so it must not be modified."""
        if (light := self._cache.pop(shown.key, None)) is None:
            light = self.ambient_light + self._compute_projected_light(shown)
        self._cache[shown.key] = light
        if len(self._cache) * light.nbytes > CACHE_BYTES:
            self._cache.popitem(last=False)
        return light

    def _compute_projected_light(self, shown: ProjectorInput) -> np.ndarray:
        optics = self._optics
        if shown.fills_panel_uniformly:
            colour = optics.compute_panel_light(shown.image[:1, :1])[0, 0]
            return optics.apply_colour_filters(self._uniform_light, channel_gains=colour)
        panel_light = optics.compute_panel_light(fit_to_screen(shown.image, PANEL_SIZE, PANEL_SIZE))
        return optics.apply_colour_filters(self._focus_reflected_light(panel_light))

    @cached_property
    def _uniform_light(self) -> np.ndarray:
        return self._focus_reflected_light(np.ones((PANEL_SIZE, PANEL_SIZE, 3), np.float32))

    def _focus_reflected_light(self, panel_light: np.ndarray) -> np.ndarray:
        return self._optics.focus_radiance(self._optics.reflect_light(panel_light, self._transport))
