"""The light model's forward pass.

In linear light, each camera pixel is ambient + colour x direct + tint x bounce. Direct light is a weighted sum of taps:
the pattern at the pixel's own projector position, at three blurs, and at its neighbours' positions. The weights model
defocus, camera blur and mixed surfaces at an edge. Bounce is a weighted sum over a coarse grid of the pattern. The
camera's tone curve and its spatial filter follow.
"""

from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.calibration.surrogates.light.camera_filter import CameraFilter
from labrig.calibration.surrogates.light.linear_maps import NeighbourSum, SparseWarp
from labrig.calibration.surrogates.light.response import compute_projector_light
from labrig.calibration.surrogates.light.tables import LEVEL_COUNT, interpolate_table
from labrig.calibration.surrogates.warping import WarpingSurrogate
from labrig.runtime.tensors import blur_batch

BLUR_SIGMAS = (0.9, 2.2)
NEIGHBOUR_OFFSETS = ((0, 1), (0, -1), (1, 0), (-1, 0), (0, 2), (0, -2), (2, 0), (-2, 0))
MAX_OFFSET = 2
CENTRAL_TAP_COUNT = 1 + len(BLUR_SIGMAS)
TAP_COUNT = CENTRAL_TAP_COUNT + len(NEIGHBOUR_OFFSETS)
BOUNCE_GRID_SIZE = 4
TONE_TABLE_SIZE = 1024
BOUNCE_TERM, AMBIENT_TERM = 3, 4  # Indices in `colour`; 0 to 2 are red, green and blue direct light.


class LightModel(WarpingSurrogate):
    """Sessions store the buffers under these names."""

    projector: Tensor  # The light of each primary, for each pattern level.
    white: Tensor  # The light that a white segment adds, for each level of the pattern's lowest channel.
    white_tint: Tensor
    tone: Tensor  # The frame's value, indexed by the square root of the light.
    kernel: Tensor
    bounce: Tensor
    colour: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        shapes = {
            "grid": (1, height, width, 2),
            "confidence": (height, width),
            "projector": (3, LEVEL_COUNT),
            "white": (LEVEL_COUNT,),
            "white_tint": (3,),
            "tone": (TONE_TABLE_SIZE,),
            "kernel": (TAP_COUNT, height, width),
            "bounce": (BOUNCE_GRID_SIZE**2, height, width),
            "colour": (AMBIENT_TERM + 1, 3, height, width),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.camera_filter = CameraFilter(height, width)
        self._sparse_warps: dict[torch.Size, SparseWarp] = {}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """Format 1 stores no white segment and no camera filter. At zero, they have no effect."""
        model = cls(*state["confidence"].shape)
        zeros = {key: value for key, value in model.state_dict().items() if key.startswith(("white", "camera_filter"))}
        model.load_state_dict({**zeros, **state})
        return model

    def forward(self, patterns: Tensor) -> Tensor:
        light = self.compute_projector_light(patterns)
        taps = [tap.contiguous() for tap in self.compute_central_taps(light)]
        direct = NeighbourSum(self.kernel[CENTRAL_TAP_COUNT:], NEIGHBOUR_OFFSETS)(taps[0])
        for tap, weight in zip(taps, self.kernel[:CENTRAL_TAP_COUNT], strict=True):
            direct.addcmul_(tap, weight)
        bounce = (compute_cell_light(light) @ self.bounce.flatten(1)).view(direct.shape)
        radiance = torch.addcmul(self.colour[AMBIENT_TERM], self.colour[BOUNCE_TERM], bounce)
        for channel, weight in zip(direct.split(1, dim=1), self.colour[:BOUNCE_TERM], strict=True):
            radiance.addcmul_(channel, weight)
        return F.hardtanh(self.camera_filter(interpolate_table(self.tone, radiance, knot_exponent=2)), 0, 1)

    def compute_projector_light(self, patterns: Tensor) -> Tensor:
        return compute_projector_light(patterns.contiguous(), self.projector, self.white, self.white_tint)

    def compute_central_taps(self, light: Tensor) -> list[Tensor]:
        """Return the projector's light at each blur, as camera images."""
        # Blurring and warping vectorise over channels, so the batch becomes the channels of one image.
        merged = light.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
        warp = self._get_sparse_warp(light.shape[2:]) if light.is_cpu else self.warp_patterns
        images = merged, *(blur_batch(merged, sigma) for sigma in BLUR_SIGMAS)
        return [warp(image).view(*light.shape[:2], *self.confidence.shape) for image in images]

    def _get_sparse_warp(self, pattern_shape: torch.Size) -> SparseWarp:
        """`grid` must not change after the first call."""
        if pattern_shape not in self._sparse_warps:
            self._sparse_warps[pattern_shape] = SparseWarp(self.grid, pattern_shape)
        return self._sparse_warps[pattern_shape]


def compute_cell_light(light: Tensor) -> Tensor:
    """Return the mean light in each cell of the bounce grid, as N x 3 x cells."""
    return F.adaptive_avg_pool2d(light, BOUNCE_GRID_SIZE).flatten(2)
