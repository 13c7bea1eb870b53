"""Fits each camera pixel's bounce, kernel and colour weights by alternating least squares.

Each pixel has only about a hundred observations, so it shares what it can with its block. One row of blocks, a band, is
solved at a time. Its tensors are rows x columns x channel x frame, which keeps each pixel's regression contiguous.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.calibration.surrogates.light.least_squares import center_and_weight, solve_products, solve_with_block_prior
from labrig.calibration.surrogates.light.model import (
    AMBIENT_TERM,
    BOUNCE_TERM,
    MAX_OFFSET,
    NEIGHBOUR_OFFSETS,
    TAP_COUNT,
    LightModel,
    compute_cell_light,
)
from labrig.calibration.surrogates.light.response import Response, compute_level_weights
from labrig.calibration.surrogates.light.tables import interpolate_table

BLOCK_SIZE = 8
TAP_RIDGE, BOUNCE_RIDGE, CROSS_TALK_RIDGE, WEAK_RIDGE = 3e3, 1e4, 3e4, 1.0  # In squared grey levels.
CELL_RIDGE, UNIFORM_BOUNCE_RIDGE = 5e5, 1e4
MEAN_LIGHT_WEIGHT = 0.2


@dataclass(frozen=True)
class _Observations:
    light: Tensor
    weight: Tensor  # Grey levels per unit of light.

    def compute_tint(self) -> Tensor:
        """Return each pixel's mean colour at unit brightness."""
        mean_light = self.light.mean(dim=3, keepdim=True)
        return mean_light / mean_light.mean(dim=2, keepdim=True).clamp(min=1e-6)


class PixelWeightSolver:
    """Call `estimate_frames`, which finds each pixel's albedo, and then `fit_weights`."""

    def __init__(self, model: LightModel, patterns: Tensor, frames: Tensor, response: Response, mixing: Tensor) -> None:
        self._model, self._frames, self._response, self._mixing = model, frames, response, mixing
        light = model.compute_projector_light(patterns)
        self._cell_light = compute_cell_light(light).permute(1, 2, 0)  # Channel x cell x frame.
        # With the typical mixing applied, a pixel's colour matrix is nearly diagonal.
        mixed_light = torch.tensordot(mixing, light, dims=([1], [1]))
        sharp_tap, *self._blurred_taps = (tap.permute(2, 3, 0, 1) for tap in model.compute_central_taps(mixed_light))
        self._padded_tap = F.pad(sharp_tap, [0] * 4 + [MAX_OFFSET] * 4)
        self._bands = [slice(top, top + BLOCK_SIZE) for top in range(0, frames.shape[2], BLOCK_SIZE)]
        self._albedo = torch.zeros_like(sharp_tap[..., :1])

    def estimate_frames(self) -> Tensor:
        """Return the frames, N x 3 x H x W, as fitted by just two blurs and the mean of the pattern."""
        estimate = torch.empty_like(self._frames)
        for rows in self._bands:
            observed, direct = self._load_band(self._frames, rows), self._compute_nominal_tap(rows)
            terms = direct, self._blurred_taps[-1][rows] - direct, self._cell_light.mean(dim=1).expand_as(direct)
            columns = torch.stack([*terms, observed.light], dim=3)
            means = center_and_weight(columns, observed.weight)
            solution = solve_products(columns @ columns.mT, WEAK_RIDGE)
            self._albedo[rows] = solution[..., :1]
            light = means[..., -1:] + (solution[..., None] * columns[..., :-1, :]).sum(dim=3) / observed.weight
            levels = interpolate_table(self._model.tone, light * self._response.gain, knot_exponent=2)
            estimate[:, :, rows] = levels.permute(3, 2, 0, 1)
        return estimate

    def fit_weights(self, frames: Tensor) -> None:
        """Set the model's `bounce`, `kernel` and `colour`, so that it renders `frames` before its camera filter."""
        model, bands = self._model, [(rows, self._load_band(frames, rows)) for rows in self._bands]
        block_weights = torch.stack([self._fit_bounce(*band) for band in bands]).permute(2, 0, 1)
        model.bounce[:] = F.interpolate(block_weights[None], frames.shape[2:], mode="bilinear")[0]
        for rows, observed in bands:
            tint, taps = observed.compute_tint(), self._get_taps(rows)
            bounce = tint * torch.einsum("kyx,ckn->yxcn", model.bounce[:, rows], self._cell_light).contiguous()
            kernel = _fit_kernel(taps, self._albedo[rows], bounce, observed)
            direct = torch.zeros_like(bounce)
            for tap, tap_weight in zip(taps, kernel.unbind(dim=2), strict=True):
                direct.addcmul_(tap, tap_weight[..., None, None])
            colour = _fit_colour(direct, bounce, observed)
            colour[..., :BOUNCE_TERM] = colour[..., :BOUNCE_TERM] @ self._mixing
            colour[..., BOUNCE_TERM] *= tint[..., 0]
            model.kernel[:, rows], model.colour[:, :, rows] = kernel.permute(2, 0, 1), colour.permute(3, 2, 0, 1)

    def _load_band(self, frames: Tensor, rows: slice) -> _Observations:
        """The weights come from the captured frames, which show where the camera clipped."""
        values, captured = (images[:, :, rows].permute(2, 3, 1, 0).contiguous() for images in (frames, self._frames))
        return _Observations(
            light=interpolate_table(self._response.camera, values).div_(self._response.gain),
            weight=compute_level_weights(self._response.camera, captured.mul(255).round_().int()),
        )

    def _get_taps(self, rows: slice) -> list[Tensor]:
        height, width = self._albedo.shape[:2]
        sharp_tap, *neighbour_taps = (
            self._padded_tap.narrow(0, MAX_OFFSET + y, height).narrow(1, MAX_OFFSET + x, width)
            for y, x in ((0, 0), *NEIGHBOUR_OFFSETS)
        )
        return [tap[rows] for tap in (sharp_tap, *self._blurred_taps, *neighbour_taps)]

    def _compute_nominal_tap(self, rows: slice) -> Tensor:
        sharp_tap, blurred_tap, *_ = self._get_taps(rows)
        return (sharp_tap + blurred_tap) / 2

    def _fit_bounce(self, rows: slice, observed: _Observations) -> Tensor:
        """Return blocks x cells. Indirect light is smooth, so a block of pixels shares one weight for each cell."""
        cells = _pool_blocks(observed.compute_tint())[:, :, None] * self._cell_light
        direct = _pool_blocks(self._albedo[rows] * self._compute_nominal_tap(rows))
        other_columns = torch.stack([cells.sum(dim=2), direct, _pool_blocks(observed.light)], dim=2)
        columns, cell_count = torch.cat([cells, other_columns], dim=2), cells.shape[2]
        center_and_weight(columns, _pool_blocks(observed.weight))
        ridge = columns.new_tensor([CELL_RIDGE] * cell_count + [UNIFORM_BOUNCE_RIDGE, WEAK_RIDGE])
        solution = solve_products((columns @ columns.mT).sum(dim=1), ridge)
        return solution[:, :cell_count] + solution[:, cell_count, None]


def _fit_kernel(taps: list[Tensor], albedo: Tensor, bounce: Tensor, observed: _Observations) -> Tensor:
    columns = torch.stack([*taps, bounce, observed.light - bounce], dim=2)
    # At an edge a pixel's own tap can be wrong, so its albedo also includes its mean light.
    columns[:, :, :TAP_COUNT] *= (albedo + MEAN_LIGHT_WEIGHT * observed.light.mean(dim=3, keepdim=True))[:, :, None]
    center_and_weight(columns.transpose(2, 3), observed.weight)
    samples = columns.flatten(3)
    ridge = columns.new_tensor([TAP_RIDGE] * TAP_COUNT + [BOUNCE_RIDGE])
    return solve_with_block_prior(samples @ samples.mT, ridge, BLOCK_SIZE)[..., :TAP_COUNT]


def _fit_colour(direct: Tensor, bounce: Tensor, observed: _Observations) -> Tensor:
    """Return rows x columns x channel x term, with the terms in the order of the model's `colour`."""
    columns = torch.stack(torch.broadcast_tensors(*direct.split(1, dim=2), bounce, observed.light - bounce), dim=3)
    means = center_and_weight(columns, observed.weight)
    ridge = columns.new_full((3, AMBIENT_TERM), CROSS_TALK_RIDGE).fill_diagonal_(WEAK_RIDGE)
    ridge[:, BOUNCE_TERM] = BOUNCE_RIDGE
    solution = solve_products(columns @ columns.mT, ridge)
    ambient = means[..., -1:] - (solution * means[..., :-1]).sum(dim=3, keepdim=True)
    solution[..., BOUNCE_TERM] += 1  # The regression gave its difference from 1, toward which the ridge shrinks it.
    return torch.cat([solution, ambient], dim=3)


def _pool_blocks(values: Tensor) -> Tensor:
    """Average a band over each of its blocks, to blocks x channel x frame."""
    columns = values.mean(dim=0)
    pooled = F.adaptive_avg_pool1d(columns.flatten(1).T, math.ceil(len(columns) / BLOCK_SIZE))
    return pooled.T.unflatten(1, columns.shape[1:])
