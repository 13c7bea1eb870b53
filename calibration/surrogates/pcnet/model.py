"""PCNet's networks. Sessions store their state dicts, so the attribute names may not change."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from labrig.calibration.surrogates.pcnet.upsampling import MatrixGradientUpsampling
from labrig.calibration.surrogates.warping import WarpingSurrogate
from labrig.runtime.backend import Backend
from labrig.runtime.winograd import use_winograd

SPLINE_GRID_SIZE = 6
REFINEMENT_SCALE = 0.1


def _create_convolution(input_channels: int, output_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(input_channels, output_channels, 3, stride, 1)


def _append_one(points: Tensor) -> Tensor:
    return F.pad(points, (0, 1), value=1.0)


def _compute_spline_basis(points: Tensor) -> Tensor:
    """Return the thin-plate basis at `points`, solved so that each coefficient is one knot's displacement."""
    knots = torch.cartesian_prod(*[torch.linspace(-1, 1, SPLINE_GRID_SIZE)] * 2)

    def compute_terms(positions: Tensor) -> Tensor:
        squared_distances = torch.cdist(positions, knots).square()
        return torch.cat([squared_distances * squared_distances.clamp(min=1e-9).log(), _append_one(positions)], dim=1)

    system = torch.cat([compute_terms(knots), F.pad(_append_one(knots).T, (0, 3))])
    return compute_terms(points) @ torch.linalg.inv(system)[:, : len(knots)]


class WarpingNet(nn.Module):
    """An affine map, a thin-plate spline and a learned refinement, combined into one sampling grid."""

    pixels: Tensor  # H x W x 3: homogeneous coordinates, from -1 to 1.
    basis: Tensor
    offset: Tensor  # The measured correspondence minus the initial affine map.

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        positions = F.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=False)[0]
        basis = _compute_spline_basis(positions.flatten(0, 1)).unflatten(0, (height, width))
        self.register_buffer("pixels", _append_one(positions), persistent=False)
        self.register_buffer("basis", basis, persistent=False)
        self.register_buffer("offset", torch.zeros(height, width, 2))
        self.affine = nn.Parameter(torch.eye(3, 2))
        self.spline = nn.Parameter(torch.zeros(SPLINE_GRID_SIZE**2, 2))
        self.refine = nn.Sequential(
            *(_create_convolution(2, 32, 2), nn.ReLU(), _create_convolution(32, 64, 2), nn.ReLU()),
            *(nn.ConvTranspose2d(64, 32, 2, 2), nn.ReLU(), nn.ConvTranspose2d(32, 2, 2, 2)),
        )
        for parameter in self.refine[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self) -> Tensor:
        coarse_grid = (self.pixels @ self.affine + self.basis @ self.spline + self.offset)[None]
        return coarse_grid + REFINEMENT_SCALE * self.refine(coarse_grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ShadingNet(nn.Module):
    def __init__(self, base_channels: int, uses_x86_kernels: bool) -> None:
        super().__init__()
        channels = [base_channels, 2 * base_channels, 4 * base_channels, 8 * base_channels]
        strides = (2, 2, 1, 1)
        self.pattern, self.scene = (
            nn.ModuleList(map(_create_convolution, [input_channels, *channels[:-1]], channels, strides, strict=True))
            for input_channels in (3, 6)
        )
        self.middle = _create_convolution(channels[3], channels[2])
        upsampling = MatrixGradientUpsampling if uses_x86_kernels else nn.ConvTranspose2d
        self.up = nn.ModuleList(
            [upsampling(channels[2], channels[1], 3, 2, 1, 1), upsampling(channels[1], channels[0], 2, 2)]
        )
        self.last = _create_convolution(channels[0], 3)
        self.skips = nn.ModuleList([nn.Conv2d(channels[0], channels[1], 1), _create_convolution(*channels[1:3])])
        scene_layers = [_create_convolution(3, 3) for _ in range(3)]
        self.scene_skip = nn.Sequential(*(*(layer, nn.ReLU()) for layer in scene_layers))
        for layer in scene_layers:  # With only three channels, a random initialisation often leaves a dead ReLU.
            nn.init.dirac_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))

    def get_main_weights(self) -> list[Tensor]:
        """Return the convolutions' weights, except those of `scene_skip`, which start as the identity."""
        return [
            value for name, value in self.named_parameters() if value.ndim > 1 and not name.startswith("scene_skip")
        ]

    def forward(self, warped: Tensor, scene: Tensor) -> Tensor:
        features, encoder_outputs = warped, []
        scene_features = torch.cat([scene.expand_as(warped), warped * scene], dim=1)
        for pattern_layer, scene_layer in zip(self.pattern, self.scene, strict=True):
            scene_features = scene_layer(scene_features).relu_()
            features = pattern_layer(features).add_(scene_features).relu_()
            encoder_outputs.append(features)
        features = self.middle(features).add_(self.skips[1](encoder_outputs[1])).relu_()
        features = self.up[0](features).add_(self.skips[0](encoder_outputs[0])).relu_()
        residual = self.last(self.up[1](features).relu_()).float()
        with torch.autocast(scene.device.type, enabled=False):  # bfloat16 would lose the scene's lowest bit.
            return (residual + self.scene_skip(scene)).clamp(0, 1)


class PCNet(WarpingSurrogate):
    scene: Tensor

    def __init__(self, height: int, width: int, base_channels: int, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        uses_x86_kernels = backend.uses_x86_kernels and backend.dtype == torch.float32
        self.warping, self.shading = WarpingNet(height, width), ShadingNet(base_channels, uses_x86_kernels)
        self.register_buffer("scene", torch.zeros(1, 3, height, width))
        self.register_buffer("confidence", torch.zeros(height, width))  # The direct-light mask.
        self.register_buffer("grid", torch.zeros(1, height, width, 2))  # WarpingNet's output after training.
        self.to(backend.device)
        self.shading.to(memory_format=backend.memory_format)
        if uses_x86_kernels:
            use_winograd(self.shading)

    def forward(self, patterns: Tensor) -> Tensor:
        return self.apply_shading(self.warp_patterns(patterns) * self.confidence, self.scene)

    def apply_shading(self, warped: Tensor, scene: Tensor) -> Tensor:
        with self.backend.autocast():
            inputs = (tensor.contiguous(memory_format=self.backend.memory_format) for tensor in (warped, scene))
            return self.shading(*inputs)
