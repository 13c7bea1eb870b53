"""RFLA's particle swarm.

A particle is a polygon: its circle (x, y, radius), its opacity, its colour (R, G, B) and three angles in degrees.
The particles of one circle share their first three values.
"""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from labrig.attacks.baselines.queries import QueryObjective
from labrig.attacks.baselines.rfla import RflaSettings
from labrig.attacks.image.base import IMAGE_SIZE
from labrig.runtime.optimization import create_step_generator

CENTRE, RADIUS, CIRCLE, OPACITY, COLOUR, ANGLES = slice(0, 2), slice(2, 3), slice(0, 3), 3, slice(4, 7), slice(7, 10)
LOWER_BOUNDS = torch.tensor([0, 0, 20, 0.1, 0, 0, 0, 0, 0, 0])
UPPER_BOUNDS = torch.tensor([IMAGE_SIZE, IMAGE_SIZE, 0.4 * IMAGE_SIZE, 0.7, 255, 255, 255, 360, 360, 360])
PAPER_MAX_VELOCITY = torch.tensor([5, 5, 10, 0.05, 5, 5, 5, 10, 10, 10])
PAPER_ROUND_COUNT = 200
INITIAL_INERTIA, FINAL_INERTIA = 1.8, 0.9
ACCELERATIONS = torch.tensor([1.6, 1.8, 2.05])  # Towards the circle's best, the best circle's and the overall best.


class PolygonSwarm:
    """Each step moves and scores the particles of one circle. The first round scores the random initial ones."""

    def __init__(self, objective: QueryObjective, image: Tensor, settings: RflaSettings, seed: int) -> None:
        self._objective, self._image, self._settings, self._seed = objective, image, settings, seed
        self.step_count = settings.round_count * settings.circle_count
        # With fewer rounds, the published limits would keep each particle near its start.
        self._max_velocity = PAPER_MAX_VELOCITY * math.sqrt(max(1, PAPER_ROUND_COUNT / settings.round_count))
        shape = 2, settings.circle_count, settings.shape_count, len(LOWER_BOUNDS)
        position_samples, velocity_samples = _sample_uniform(shape, create_step_generator(seed, -1))
        self._positions = LOWER_BOUNDS.lerp(UPPER_BOUNDS, position_samples)
        radii = self._positions[..., RADIUS]
        self._positions[..., CENTRE] = radii.lerp(IMAGE_SIZE - radii, position_samples[..., CENTRE])
        self._velocities = (2 * velocity_samples - 1) * self._max_velocity
        # For each circle: its best particle so far, that particle's score, and its best mean score in a round.
        self._best_positions = self._positions[:, 0].clone()
        self._best_scores, self._best_mean_scores = (torch.full(shape[1:2], -torch.inf) for _ in range(2))
        self.state = objective.state | {
            "positions": self._positions,
            "velocities": self._velocities,
            "best_positions": self._best_positions,
            "best_scores": self._best_scores,
            "best_mean_scores": self._best_mean_scores,
        }

    def run_step(self, step: int) -> None:
        if self._objective.is_solved:
            return
        round_index, circle = divmod(step, self._settings.circle_count)
        if round_index:
            self._move_particles(circle, round_index, create_step_generator(self._seed, step))
        particles = self._positions[circle]
        scores = self._objective.score_candidates(blend_polygons(self._image, particles, self._settings.corner_count))
        if scores.max() > self._best_scores[circle]:
            self._best_scores[circle], self._best_positions[circle] = scores.max(), particles[scores.argmax()]
        self._best_mean_scores[circle] = self._best_mean_scores[circle].maximum(scores.mean())

    def _move_particles(self, circle: int, round_index: int, generator: torch.Generator) -> None:
        positions, velocities = self._positions[circle], self._velocities[circle]
        leaders = [circle, int(self._best_mean_scores.argmax()), int(self._best_scores.argmax())]
        offsets = self._best_positions[leaders, None] - positions
        accelerations = ACCELERATIONS[:, None, None] * _sample_uniform(offsets.shape, generator) * offsets
        inertia = INITIAL_INERTIA + (FINAL_INERTIA - INITIAL_INERTIA) * round_index / self._settings.round_count
        velocities.mul_(inertia).add_(accelerations.sum(dim=0)).clamp_(-self._max_velocity, self._max_velocity)
        positions.add_(velocities).clamp_(LOWER_BOUNDS, UPPER_BOUNDS)


def blend_polygons(image: Tensor, particles: Tensor, corner_count: int) -> Tensor:
    """Return one copy of `image`, 1 x 3 x H x W, for each particle, with that particle's polygon blended in."""
    masks = np.zeros((len(particles), *image.shape[2:]), np.uint8)
    for mask, particle in zip(masks, particles.numpy(), strict=True):
        angles = particle[ANGLES][: math.ceil(corner_count / 2)]
        corner_angles = np.radians(np.sort(np.concatenate([angles, angles + 180])[:corner_count] % 360))
        corners = particle[CENTRE] + particle[RADIUS] * np.stack([np.cos(corner_angles), np.sin(corner_angles)], axis=1)
        cv2.fillConvexPoly(mask, corners.round().astype(np.int32), 1)
    particles = particles.to(image.device)[..., None, None]
    opacities = torch.from_numpy(masks).to(image.device) * particles[:, OPACITY]
    return image.lerp(particles[:, COLOUR] / 255, opacities[:, None])


def _sample_uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """The last two axes are a circle's particles and their values. The particles get equal values for the circle."""
    samples = torch.rand(shape, generator=generator)
    samples[..., 1:, CIRCLE] = samples[..., :1, CIRCLE]
    return samples
