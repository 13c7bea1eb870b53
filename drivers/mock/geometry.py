"""Vectors, rotations and spheres in NumPy alone. Importing trimesh or SciPy would take longer than a rig check."""

import itertools

import cv2
import numpy as np

GOLDEN_RATIO = (1 + 5**0.5) / 2
NEAREST_BATCH_SIZE = 512  # Keeps a batch's dot products in the CPU's cache.


def compute_dot_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("...c,...c->...", first, second)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """A zero vector stays zero."""
    return vectors / np.sqrt(compute_dot_products(vectors, vectors)).clip(1e-30)[..., None]


def compute_face_normals(triangles: np.ndarray) -> np.ndarray:
    first, second, third = triangles.swapaxes(0, 1)
    normals = np.cross(second - first, third - first)
    return normalize_vectors(normals)


def make_rotation(euler_angles: tuple[float, float, float]) -> np.ndarray:
    """Return the matrix that rotates about x, then y, then z, by angles in radians."""
    about_x, about_y, about_z = (cv2.Rodrigues(vector)[0] for vector in np.diag(np.array(euler_angles, float)))
    return about_z @ about_y @ about_x


def make_icosahedron() -> tuple[np.ndarray, np.ndarray]:
    """Return its unit vertices, and its 20 x 3 x 3 triangles, counter-clockwise from outside."""
    corners = [(x, y * GOLDEN_RATIO, 0) for x, y in itertools.product((-1, 1), repeat=2)]
    vertices = normalize_vectors(np.vstack([np.roll(corners, shift, axis=1) for shift in range(3)]))
    triples = np.array(list(itertools.combinations(vertices, 3)))
    triangles = triples[(triples @ triples.mT > 0).all(axis=(1, 2))]  # Only neighbours are under 90° apart.
    is_clockwise = np.linalg.det(triangles) < 0
    return vertices, np.where(is_clockwise[:, None, None], triangles[:, ::-1], triangles)


def make_icosphere(subdivision_count: int) -> np.ndarray:
    """Return the triangles of a unit sphere."""
    _, triangles = make_icosahedron()
    for _ in range(subdivision_count):
        midpoints = normalize_vectors(triangles + np.roll(triangles, -1, axis=1))
        corners = np.stack([triangles, midpoints, np.roll(midpoints, 1, axis=1)], axis=2)
        triangles = np.vstack([corners.reshape(-1, 3, 3), midpoints])
    return triangles


def find_nearest_directions(directions: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest of `candidates` to each of `directions`, and its distance. All are unit vectors."""
    columns = np.ascontiguousarray(candidates.T, np.float32)
    batches = np.array_split(directions.astype(np.float32), len(directions) // NEAREST_BATCH_SIZE + 1)
    nearest = candidates[np.concatenate([(batch @ columns).argmax(axis=1) for batch in batches])]
    return nearest, np.linalg.norm(nearest - directions, axis=1)
