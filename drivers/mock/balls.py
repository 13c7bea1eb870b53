"""The procedural surfaces of the built-in balls. Lengths are fractions of the radius, and albedos are linear."""

from collections.abc import Callable

import numpy as np

from labrig.drivers.mock.geometry import (
    compute_face_normals,
    find_nearest_directions,
    make_icosahedron,
    make_rotation,
    normalize_vectors,
)

# From unit vectors out of the centre to albedos and unit normals, all N x 3.
type BallShader = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

GRAIN_WAVE_COUNT, GRAIN_MAX_PHASE, GRAIN_STD = 24, 6.3, 3.5

FELT_ALBEDO, SEAM_ALBEDO = np.array([0.62, 0.75, 0.06]), np.array([0.78, 0.78, 0.68])
SEAM_POINT_COUNT, SEAM_HALF_WIDTH, MAX_SEAM_DISTANCE = 600, 0.04, 0.2
SEAM_EULER_ANGLES = (0.9, 0.5, 0.2)
GROOVE_DISTANCE, GROOVE_WIDTH, GROOVE_DARKENING = 0.05, 0.022, 0.4

PENTAGON_COUNT, PENTAGON_ALBEDO, HEXAGON_ALBEDO = 12, 0.025, 0.8
PENTAGON_DISTANCE = 1.0265  # From the centre of a truncated icosahedron, relative to that of its hexagons.
PANEL_EULER_ANGLES = (0.3, 0.4, 0.2)
STITCH_WIDTH, STITCH_DARKENING = 0.008, 0.75

DIMPLE_COUNT, DIMPLE_RADIUS, DIMPLE_CURVATURE = 380, 0.08, 5.5
DIMPLE_ALBEDO, COVER_ALBEDO = 0.74, 0.8
GOLDEN_AZIMUTH_STEP = np.pi * (1 + 5**0.5)


def shade_tennis_ball(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    phase = np.linspace(0, 2 * np.pi, SEAM_POINT_COUNT)
    seam = np.stack(
        [
            0.72 * np.cos(phase) + 0.28 * np.cos(3 * phase),
            0.72 * np.sin(phase) - 0.28 * np.sin(3 * phase),
            0.9 * np.sin(2 * phase),
        ]
    )
    _, distance = find_nearest_directions(directions, normalize_vectors((make_rotation(SEAM_EULER_ANGLES) @ seam).T))
    distance = distance.clip(max=MAX_SEAM_DISTANCE)
    fibres, wear = _sample_grain(directions, frequency=70), _sample_grain(directions, frequency=12)
    felt = FELT_ALBEDO * (1 + 0.07 * fibres + 0.03 * wear)[:, None]
    groove = 1 - GROOVE_DARKENING * np.exp(-(((distance - GROOVE_DISTANCE) / GROOVE_WIDTH) ** 2))
    return np.where(distance[:, None] < SEAM_HALF_WIDTH, SEAM_ALBEDO, felt) * groove[:, None], directions


def shade_soccer_ball(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    vertices, triangles = make_icosahedron()
    panel_normals = np.vstack([vertices / PENTAGON_DISTANCE, compute_face_normals(triangles)])
    projections = directions @ make_rotation(PANEL_EULER_ANGLES) @ panel_normals.T
    second_largest, largest = np.sort(projections, axis=1)[:, -2:].T
    stitches = 1 - STITCH_DARKENING * np.exp(-(largest - second_largest) / STITCH_WIDTH)
    leather = np.where(projections.argmax(axis=1) < PENTAGON_COUNT, PENTAGON_ALBEDO, HEXAGON_ALBEDO) * stitches
    albedo = leather * (1 + 0.02 * _sample_grain(directions, frequency=25))
    return np.repeat(albedo[:, None], 3, axis=1), directions


def shade_golf_ball(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The dimples lie on a Fibonacci lattice."""
    index = np.arange(DIMPLE_COUNT) + 0.5
    z, azimuth = 1 - 2 * index / DIMPLE_COUNT, GOLDEN_AZIMUTH_STEP * index
    dimples = np.stack([np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z], axis=1)
    nearest_dimples, distance = find_nearest_directions(directions, dimples)
    is_in_dimple = (distance < DIMPLE_RADIUS)[:, None]
    normal_offsets = np.where(is_in_dimple, DIMPLE_CURVATURE * (nearest_dimples - directions), 0)
    albedo = np.where(is_in_dimple, DIMPLE_ALBEDO, COVER_ALBEDO)
    return np.repeat(albedo, 3, axis=1), normalize_vectors(directions + normal_offsets)


def _sample_grain(directions: np.ndarray, frequency: float) -> np.ndarray:
    """Return noise of unit variance that is fixed to the surface."""
    rng = np.random.default_rng(1)
    wave_vectors = (rng.normal(size=(3, GRAIN_WAVE_COUNT)) * frequency).astype(np.float32)
    phases = rng.uniform(0, GRAIN_MAX_PHASE, GRAIN_WAVE_COUNT).astype(np.float32)
    return np.sin(wave_vectors.T @ directions.T.astype(np.float32) + phases[:, None]).sum(axis=0) / GRAIN_STD
