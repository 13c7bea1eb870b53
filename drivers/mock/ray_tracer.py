"""Ray-traces one pose of the mock bench into maps, after which a frame is a look-up.

Vectors are float32 arrays of 3 x N, so that every operation runs along contiguous memory.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
from embreex.mesh_construction import TriangleMesh
from embreex.rtcore_scene import EmbreeScene

from labrig.core.pose import Pose
from labrig.drivers.mock.geometry import compute_face_normals, make_rotation, normalize_vectors
from labrig.drivers.mock.scenes import OBJECT_SIZE_M, Scene
from labrig.drivers.mock.settings import MockSettings

FOCAL_MM = 35.0
SENSOR_HEIGHT_MM = 17.5
PROJECTOR_SLOPE = 0.27  # The half-width of the projected square at unit distance.
PANEL_SIZE = 512  # The projector's pixels along that square.
PATCH_GRID_SIZE = 16  # The lit patches along it that reflect light to other surfaces.
WALL_M = 0.24
SUPERSAMPLE = 2
BOUNCE_STRIDE = 4  # Bounce light is computed at every fourth supersampled pixel.
FORM_FACTOR_BATCH_SIZE = 256
RAY_BATCH_SIZE = 40_000  # Keeps a batch's arrays in the CPU's cache.
DAYLIGHT = normalize_vectors(np.array([-0.5, -0.45, 0.75], np.float32))[:, None]
AMBIENT_TINT = np.array([[1.08], [1.0], [0.86]], np.float32)
TABLE_NORMAL, WALL_NORMAL = np.array([[[0], [0], [1]], [[0], [-1], [0]]], np.float32)
WOOD_ALBEDO, PLASTER_ALBEDO = np.array([[[0.52], [0.4], [0.28]], [[0.66], [0.66], [0.64]]], np.float32)
TABLE_GLOSS, WALL_GLOSS = np.float32(0.5), np.float32(0.05)  # Relative to the object's.
NOISE_TEXTURE_SIZE = 512


@dataclass(frozen=True)
class LightTransportMaps:
    """How light reaches each supersampled pixel."""

    panel_x: np.ndarray  # The projector pixel that lights it.
    panel_y: np.ndarray
    sharp_response: np.ndarray  # Its diffuse and glossy response to that pixel, in focus.
    soft_response: np.ndarray  # The same, out of focus.
    ambient: np.ndarray
    albedo: np.ndarray
    form_factors: np.ndarray  # Coarse rows x coarse columns x patches.
    patch_albedo: np.ndarray


@dataclass(frozen=True)
class _Hits:
    points: np.ndarray
    normals: np.ndarray
    albedo: np.ndarray
    gloss: np.ndarray


@dataclass(frozen=True)
class _Viewpoint:
    position: np.ndarray
    axes: np.ndarray  # Its rows are right, down and forward.

    def make_rays(self, slopes: np.ndarray) -> np.ndarray:
        return _normalize_columns(self.axes[:2].T @ slopes + self.axes[2:].T)


class RayTracer:
    def __init__(self, scene: Scene, settings: MockSettings, is_turntable: bool = False) -> None:
        overrides = settings.model_dump(include={"fill", "elevation_deg", "yaw_deg"}, exclude_none=True)
        self._framing = replace(scene.framing, **overrides)
        self._scene, self._settings, self._is_turntable = scene, settings, is_turntable
        self._triangles = np.asarray(scene.mesh.triangles)
        vertices = self._triangles.reshape(-1, 3)
        centre = (vertices.min(axis=0) + vertices.max(axis=0)) / 2
        self._centre = centre.astype(np.float32)[:, None]
        self._radius = float(np.linalg.norm(vertices - centre, axis=1).max())
        self._face_normals = compute_face_normals(self._triangles)
        self.distance_m = OBJECT_SIZE_M / self._framing.fill * FOCAL_MM / SENSOR_HEIGHT_MM
        elevation_deg = self._framing.elevation_deg + settings.projector_lift_deg
        self._projector = self._compute_viewpoint(settings.projector_azimuth_deg, elevation_deg, self.distance_m)

    def trace_pose(self, pose: Pose) -> LightTransportMaps:
        yaw_deg = self._framing.yaw_deg - (pose.angle_deg if self._is_turntable else 0)
        rotation = make_rotation((0, 0, np.radians(yaw_deg))).astype(np.float32)
        orbit_deg, distance = 0 if self._is_turntable else pose.angle_deg, self.distance_m + pose.distance_mm / 1000
        camera = self._compute_viewpoint(orbit_deg, self._framing.elevation_deg, distance)
        width, height = (SUPERSAMPLE * side for side in self._settings.size)
        slopes = _make_pixel_grid(width, height) * (SENSOR_HEIGHT_MM / 2 / (FOCAL_MM + pose.zoom_mm))
        batches = np.array_split(slopes, width * height // RAY_BATCH_SIZE + 1, axis=1)
        panel_xy, sharp, soft, ambient, albedo, points, normals = (
            np.concatenate(parts).reshape(height, width, -1)
            for parts in zip(*(self._trace_pixels(camera, batch, rotation) for batch in batches), strict=True)
        )
        patch_rays = self._projector.make_rays(_make_pixel_grid(PATCH_GRID_SIZE, PATCH_GRID_SIZE) * PROJECTOR_SLOPE)
        patches = self._cast_rays(self._projector.position, patch_rays, rotation)
        coarse = np.s_[1::BOUNCE_STRIDE, 1::BOUNCE_STRIDE]
        form_factors = self._compute_form_factors(points[coarse], normals[coarse], patches)
        panel_x, panel_y = cv2.split(panel_xy)
        return LightTransportMaps(panel_x, panel_y, sharp, soft, ambient, albedo, form_factors, patches.albedo.T)

    @cached_property
    def _embree_scene(self) -> EmbreeScene:
        scene = EmbreeScene()
        TriangleMesh(scene, self._triangles.astype(np.float32))
        return scene

    def _trace_pixels(self, camera: _Viewpoint, slopes: np.ndarray, rotation: np.ndarray) -> list[np.ndarray]:
        """Return, as N x channels, the per-pixel maps of LightTransportMaps, and the hits' points and normals."""
        squared_radius = _dot(slopes, slopes)
        rays = camera.make_rays(slopes * (1 - self._settings.distortion * squared_radius))
        hits = self._cast_rays(camera.position, rays, rotation)
        albedo = hits.albedo / (1 + squared_radius) ** 2  # The lens's vignetting.

        offset = self._projector.position - hits.points
        squared_distance = _dot(offset, offset)
        to_projector = offset / np.sqrt(squared_distance)
        local = -self._projector.axes @ offset
        depth = np.maximum(local[2], 1e-3)
        panel = local[:2] / (depth * PROJECTOR_SLOPE)
        incidence = self._compute_incidence(hits, to_projector, rotation)
        falloff = self.distance_m**2 / squared_distance * (1 - 0.08 * _dot(panel, panel).clip(max=2))
        highlight = _dot(hits.normals, _normalize_columns(to_projector - rays)).clip(0.1) ** 30
        response = (albedo * incidence + np.where(incidence > 0, hits.gloss * highlight, 0)) * falloff
        defocus = (3 * np.abs((self.distance_m - 0.04) / depth - 1)).clip(max=1)

        sun = self._compute_incidence(hits, np.broadcast_to(DAYLIGHT, rays.shape), rotation)
        ambient = albedo * (0.55 + 0.2 * hits.normals[2] + 0.5 * sun) * (self._settings.ambient * AMBIENT_TINT)
        panel_xy = (panel.clip(-2, 2) + 1) * (PANEL_SIZE / 2) - 0.5
        maps = panel_xy, response * (1 - defocus), response * defocus, ambient, albedo, hits.points, hits.normals
        return [cv2.transpose(values) for values in maps]

    def _compute_viewpoint(self, azimuth_deg: float, elevation_deg: float, distance: float) -> _Viewpoint:
        """Return a viewpoint that faces the object."""
        azimuth, elevation = np.radians([azimuth_deg, elevation_deg])
        back = np.array([np.sin(azimuth) * np.cos(elevation), -np.cos(azimuth) * np.cos(elevation), np.sin(elevation)])
        right = np.array([np.cos(azimuth), np.sin(azimuth), 0])
        position = (self._centre + distance * back[:, None]).astype(np.float32)
        return _Viewpoint(position, np.array([right, np.cross(right, back), -back], np.float32))

    def _find_object_hits(
        self, origins: np.ndarray, rays: np.ndarray, rotation: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the rays that hit the object, and the index of the first face on each."""
        to_centre = self._centre - origins
        squared_miss_distance = _dot(to_centre, to_centre) - _dot(to_centre, rays).clip(0) ** 2
        near = np.flatnonzero(squared_miss_distance < self._radius**2 * 1.01)
        near_origins, near_rays = (vectors.take(near, axis=1).T @ rotation for vectors in (origins, rays))
        faces = self._embree_scene.run(near_origins, near_rays) if len(near) else near
        return near[faces >= 0], faces[faces >= 0]

    def _compute_incidence(self, hits: _Hits, directions: np.ndarray, rotation: np.ndarray) -> np.ndarray:
        """Return the cosine of the angle of incidence from `directions`, which is 0 in shadow."""
        incidence = _dot(hits.normals, directions).clip(0)
        origins = hits.points + 4e-4 * hits.normals + 1e-3 * directions
        occluded, _ = self._find_object_hits(origins, directions, rotation)
        incidence[occluded] = 0
        return incidence

    def _cast_rays(self, origin: np.ndarray, rays: np.ndarray, rotation: np.ndarray) -> _Hits:
        to_table = origin[2] / np.maximum(-rays[2], 0.02)
        to_wall = (WALL_M - origin[1]) / np.maximum(rays[1], 0.02)
        is_table = to_table < to_wall
        points = x, y, z = origin + rays * np.minimum(to_table, to_wall)
        wood = 1 + 0.06 * _sample_noise(90 * x, 1500 * y) + 0.04 * _sample_noise(25 * x, 200 * y)
        plaster = 1 + 0.02 * _sample_noise(1200 * x, 1200 * z)
        albedo = np.where(is_table, WOOD_ALBEDO * wood, PLASTER_ALBEDO * plaster)
        normals, gloss = np.where(is_table, TABLE_NORMAL, WALL_NORMAL), np.where(is_table, TABLE_GLOSS, WALL_GLOSS)

        hit, faces = self._find_object_hits(np.repeat(origin, rays.shape[1], axis=1), rays, rotation)
        if len(hit):
            start, direction = rotation.T @ origin, rotation.T @ rays.take(hit, axis=1)
            face_normals = self._face_normals.take(faces, axis=0).T
            facing = _dot(direction, face_normals)
            local = start + direction * (_dot(self._triangles[faces, 0].T - start, face_normals) / (facing + 1e-12))
            object_albedo, smooth_normals = self._scene.surface(local.T, faces)
            outward = np.where(facing > 0, -1, 1)  # An open mesh shows its inner side.
            points[:, hit], normals[:, hit] = rotation @ local, outward * (rotation @ smooth_normals.T)
            albedo[:, hit], gloss[hit] = object_albedo.T, 1
        return _Hits(points, normals, albedo, self._settings.gloss * gloss)

    def _compute_form_factors(self, points: np.ndarray, normals: np.ndarray, patches: _Hits) -> np.ndarray:
        """`points` and `normals` are H x W x 3. Each term is bilinear in pixel and patch, so it is a matrix product."""
        side = self.distance_m * 2 * PROJECTOR_SLOPE / PATCH_GRID_SIZE
        p, n = points.reshape(-1, 3).T, normals.reshape(-1, 3).T
        q, m = patches.points, patches.normals  # The terms are n·(q − p), m·(p − q) and |p − q|² + side².
        pixel_ones, patch_ones = np.ones_like(p[0]), np.ones_like(q[0])
        terms = [
            (np.vstack([n, _dot(n, p)]).T, np.vstack([q, -patch_ones]) * (self._settings.bounce * side**2 / np.pi)),
            (np.vstack([p, pixel_ones]).T, np.vstack([m, -_dot(m, q)])),
            (np.vstack([p, _dot(p, p), pixel_ones]).T, np.vstack([-2 * q, patch_ones, _dot(q, q) + side**2])),
        ]
        form_factors = np.empty((len(pixel_ones), len(patch_ones)), np.float32)
        for start in range(0, len(form_factors), FORM_FACTOR_BATCH_SIZE):
            rows = slice(start, start + FORM_FACTOR_BATCH_SIZE)
            pixel_facing, patch_facing, squared_distance = (pixel[rows] @ patch for pixel, patch in terms)
            np.divide(pixel_facing.clip(0) * patch_facing.clip(0), squared_distance**2, out=form_factors[rows])
        return form_factors.reshape(*points.shape[:2], -1)


def _make_pixel_grid(width: int, height: int) -> np.ndarray:
    """Return x and y of the pixel centres, row by row, in units of half the height."""
    x, y = ((np.arange(side, dtype=np.float32) + 0.5 - side / 2) / (height / 2) for side in (width, height))
    return np.stack(np.meshgrid(x, y)).reshape(2, -1)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("cn,cn->n", first, second)


def _normalize_columns(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(_dot(vectors, vectors))


_NOISE_TEXTURE = cv2.resize(
    np.random.default_rng(0).normal(size=(64, 64)), (NOISE_TEXTURE_SIZE,) * 2, interpolation=cv2.INTER_CUBIC
).astype(np.float32)


def _sample_noise(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Sample a noise texture that repeats in both directions."""
    row, column = (
        (np.floor(values).astype(np.int32) + 100_000) & (NOISE_TEXTURE_SIZE - 1) for values in (rows, columns)
    )
    return _NOISE_TEXTURE.take(row * NOISE_TEXTURE_SIZE + column)
