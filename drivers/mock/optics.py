"""From a projector image to light on the sensor, and from that light to a frame."""

import cv2
import numpy as np

from labrig.core.images import Image
from labrig.drivers.mock.image_processor import process_frame
from labrig.drivers.mock.ray_tracer import PATCH_GRID_SIZE, SUPERSAMPLE, LightTransportMaps
from labrig.drivers.mock.settings import MockSettings

SENSOR_GAIN = 1.05
TONE_TABLE_SIZE = 4096
SHARP_SIGMA_PX, SOFT_SIGMA_PX = 0.8, 2.4  # The blur on the panel, in and out of focus.
WHITE_SEGMENT_ONSET = 0.1  # The white segment is off until all three channels exceed this light.
WHITE_SEGMENT_TINT = (0.97, 1.04, 0.92)  # The unfiltered lamp is greener than red + green + blue.
WHEEL_HZ = 119.88  # Two turns in each refresh at 59.94 Hz, so at 30 frames a second the bands roll slowly.


class Optics:
    def __init__(self, settings: MockSettings) -> None:
        self._settings = settings
        signal = np.arange(256) / 255
        if settings.limited_range:
            signal = ((signal * 255 - 16) / 219).clip(0, 1)
        output = signal[:, None] ** (settings.projector_gamma * np.array([1.0, 0.97, 1.04]))
        self._response = (settings.black_level + (1 - settings.black_level) * output).astype(np.float32)[None]
        cross_talk = np.array([[-1.3, 1.0, 0.3], [0.6, -1.5, 0.9], [0.2, 1.1, -1.3]])
        self._lamp_mix = np.eye(3) + settings.cross_talk * cross_talk
        self._sensor_mix = SENSOR_GAIN * (np.eye(3) + settings.cross_talk / 2 * cross_talk.T)

        # The tone table is indexed by the square root of the light, which spaces its steps evenly to the eye.
        light = np.linspace(0, 1, TONE_TABLE_SIZE) ** 2
        toe = 0.004
        encoded = (light + toe) ** (1 / settings.camera_gamma) - toe ** (1 / settings.camera_gamma)
        encoded /= encoded[-1]
        tone = 255 * (encoded + settings.contrast * (encoded**2 * (3 - 2 * encoded) - encoded))
        noise = settings.noise * np.sqrt(4.1e-5 * light + 0.0007**2) * np.gradient(tone, light)
        overexposed_count = 2**16 - TONE_TABLE_SIZE  # cv2.LUT needs an entry for every 16-bit index.
        self._tone, self._noise = np.pad(np.array([tone, noise], np.float32), [(0, 0), (0, overexposed_count)], "edge")
        width, height = settings.size
        self._noise_pool = np.random.default_rng(0).standard_normal(width * height * 12, np.float32)

    def compute_panel_light(self, panel: Image) -> np.ndarray:
        """Return the light that the projector emits for each pixel of `panel`."""
        primaries = cv2.LUT(panel, self._response)
        if not (white_share := self._settings.white_segment):
            return cv2.transform(primaries, self._lamp_mix)
        red, green, blue = cv2.split(primaries)
        white = ((np.minimum(np.minimum(red, green), blue) - WHITE_SEGMENT_ONSET) / (1 - WHITE_SEGMENT_ONSET)).clip(0)
        # Full white keeps its brightness, so saturated colours become dimmer.
        mix = np.column_stack([self._lamp_mix, white_share * np.array(WHITE_SEGMENT_TINT)]) / (1 + white_share)
        return cv2.transform(cv2.merge([red, green, blue, white]), mix)

    def reflect_light(self, panel_light: np.ndarray, transport: LightTransportMaps) -> np.ndarray:
        """Return the supersampled radiance that `panel_light` causes. It is linear, and keeps the channels apart."""
        patch_light = cv2.resize(panel_light, (PATCH_GRID_SIZE, PATCH_GRID_SIZE), interpolation=cv2.INTER_AREA)
        bounce = transport.form_factors @ (patch_light.reshape(-1, 3) * transport.patch_albedo)
        radiance = cv2.resize(bounce, transport.albedo.shape[1::-1])
        radiance *= transport.albedo
        for sigma, response in ((SHARP_SIGMA_PX, transport.sharp_response), (SOFT_SIGMA_PX, transport.soft_response)):
            blurred = cv2.GaussianBlur(panel_light, (0, 0), sigma * self._settings.defocus)
            incident = cv2.remap(blurred, transport.panel_x, transport.panel_y, cv2.INTER_LINEAR)
            cv2.accumulateProduct(incident, response, radiance)
        return radiance

    def focus_radiance(self, radiance: np.ndarray) -> np.ndarray:
        """Blur supersampled radiance by the camera's lens, and reduce it to the sensor's pixels."""
        blurred = cv2.GaussianBlur(radiance, (0, 0), self._settings.camera_blur * SUPERSAMPLE)
        return cv2.resize(blurred, self._settings.size, interpolation=cv2.INTER_AREA)

    def apply_colour_filters(self, light: np.ndarray, channel_gains: np.ndarray | float = 1.0) -> np.ndarray:
        return cv2.transform(light, self._sensor_mix * channel_gains)

    def add_banding(self, light: np.ndarray, ambient_light: np.ndarray, row_times: np.ndarray) -> np.ndarray:
        """Each row's exposure ends at another angle of the colour wheel, and so favours another primary."""
        segment_phases = WHEEL_HZ * row_times - np.arange(3) / 3
        modulation = self._settings.banding * np.cos(2 * np.pi * segment_phases)
        return light + modulation.astype(np.float32) * (light - ambient_light)

    def apply_tone_curve(self, light: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each value's mean and standard deviation, in grey levels."""
        index = (np.sqrt(light.clip(0, 1)) * (TONE_TABLE_SIZE - 1) + 0.5).astype(np.uint16)
        return cv2.LUT(index, self._tone), cv2.LUT(index, self._noise)

    def digitize_frame(self, mean: np.ndarray, deviation: np.ndarray, rng: np.random.Generator) -> Image:
        start = rng.integers(len(self._noise_pool) - mean.size)
        noise = self._noise_pool[start : start + mean.size].reshape(mean.shape)
        return process_frame(mean + deviation * noise, self._settings)
