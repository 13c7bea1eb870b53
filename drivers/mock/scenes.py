"""Builds the object on the mock bench from an asset: a built-in ball, a mesh or a print."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
lazy import trimesh

from labrig.core.images import Image
from labrig.drivers.mock.balls import BallShader, shade_golf_ball, shade_soccer_ball, shade_tennis_ball
from labrig.drivers.mock.geometry import make_icosphere, normalize_vectors

OBJECT_SIZE_M = 0.15
TEXTURE_GAMMA = 2.2
BALL_SUBDIVISION_COUNT = 4
MAX_MESH_ALBEDO, MAX_MESH_TEXTURE_SIZE = 0.9, 2048
INK_ALBEDO, PRINT_ALBEDO_RANGE, MAX_PRINT_TEXTURE_SIZE = 0.03, 0.85, 640
CARD_THICKNESS = 0.01  # A fraction of its shorter side.
NO_TEXTURE = -1

# Sessions store these keys. A ball has `name`, and a print `photo`. A mesh has `name`, `vertices`, `faces` and
# `normals`, and the factors of its albedo: vertex `colours`, and textures with `uv` and `texture_indices` by face.
type Asset = dict[str, np.ndarray]

type Mesh = trimesh.Trimesh | BallMesh  # An alias is evaluated lazily, and a dataclass's annotation is not.

# From points and their face indices to linear albedos and unit normals.
type Surface = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class BallMesh:
    triangles: np.ndarray  # Face x corner x coordinate, as in a Trimesh. The ray tracer reads nothing else.


@dataclass(frozen=True)
class Framing:
    """The default viewpoint, at which classifiers recognise the clean object as the ImageNet class `label`."""

    fill: float = 0.6
    elevation_deg: float = 18.0
    yaw_deg: float = 0.0
    label: int | None = None


@dataclass(frozen=True)
class Scene:
    """A mesh that rests on z = 0, centred on the z axis."""

    mesh: Mesh
    surface: Surface
    framing: Framing


PRINT_FRAMING = Framing(fill=0.92, elevation_deg=4)
BALLS: dict[str, tuple[BallShader, Framing]] = {
    "tennis": (shade_tennis_ball, Framing(label=852)),
    "soccer": (shade_soccer_ball, Framing(label=805)),
    "golf": (shade_golf_ball, Framing(label=574)),
}
SCANS = {
    "coffee_mug": Framing(label=504),
    "pill_bottle": Framing(label=720),
    "teapot": Framing(label=849),
    "baseball": Framing(label=429),
    "golf_ball": Framing(label=574),
    "tennis_ball": Framing(yaw_deg=270, label=852),
    "lemon": Framing(elevation_deg=40, label=951),
    "soccer_ball": Framing(yaw_deg=300, label=805),
    "banana": Framing(fill=0.9, elevation_deg=35, yaw_deg=60, label=954),
    "hammer": Framing(fill=0.95, elevation_deg=40, yaw_deg=20, label=587),
}


def get_framing(asset: Asset) -> Framing:
    if "photo" in asset:
        return PRINT_FRAMING
    return SCANS.get(str(asset["name"]), Framing()) if "faces" in asset else BALLS[str(asset["name"])][1]


def get_texture_key(texture_index: int) -> str:
    return f"texture_{texture_index}" if texture_index else "texture"


def build_scene(asset: Asset) -> Scene:
    if "photo" in asset:
        mesh, surface = _build_print(asset["photo"])
    elif "faces" in asset:
        mesh, surface = _build_mesh(asset)
    else:
        mesh, surface = _build_ball(BALLS[str(asset["name"])][0])
    return Scene(mesh, surface, get_framing(asset))


def _build_ball(shader: BallShader) -> tuple[Mesh, Surface]:
    centre = np.array([0, 0, OBJECT_SIZE_M / 2])
    mesh = BallMesh(centre + OBJECT_SIZE_M / 2 * make_icosphere(BALL_SUBDIVISION_COUNT))
    return mesh, lambda points, _: shader(normalize_vectors(points - centre))


def _build_print(photo: Image) -> tuple[Mesh, Surface]:
    """The photograph is on an upright card that faces the camera."""
    height, width = photo.shape[:2]
    extents = np.array([width / min(width, height), CARD_THICKNESS, height / min(width, height)]) * OBJECT_SIZE_M
    mesh = trimesh.creation.box(extents).apply_translation([0, 0, extents[2] / 2])
    texture = _linearize_texture(photo, MAX_PRINT_TEXTURE_SIZE)

    def sample_surface(points: np.ndarray, face_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        uv = np.stack([points[:, 0] / extents[0] + 0.5, points[:, 2] / extents[2]], axis=1)
        return INK_ALBEDO + PRINT_ALBEDO_RANGE * _sample_texture(texture, uv), mesh.face_normals[face_indices]

    return mesh, sample_surface


def _build_mesh(asset: Asset) -> tuple[Mesh, Surface]:
    mesh = trimesh.Trimesh(asset["vertices"], asset["faces"], process=False)
    mesh.apply_scale(OBJECT_SIZE_M / mesh.extents.max())
    mesh.apply_translation([*-mesh.bounds.mean(axis=0)[:2], -mesh.bounds[0, 2]])
    texture_indices = asset.get("texture_indices", np.zeros(len(mesh.faces), int))
    textures = {
        texture_index: _linearize_texture(asset[get_texture_key(texture_index)], MAX_MESH_TEXTURE_SIZE)
        for texture_index in np.unique(texture_indices)
        if get_texture_key(texture_index) in asset
    }

    def sample_surface(points: np.ndarray, face_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = trimesh.triangles.points_to_barycentric(mesh.triangles[face_indices], points)
        weights = np.nan_to_num(weights, nan=1 / 3)  # Degenerate triangles.

        def interpolate_attribute(name: str) -> np.ndarray:
            return np.einsum("nv,nvc->nc", weights, asset[name][mesh.faces[face_indices]])

        albedo = np.ones_like(points, np.float32)
        uv = interpolate_attribute("uv") % 1 if textures else np.empty((0, 2))
        for texture_index, texture in textures.items():
            has_texture = texture_indices[face_indices] == texture_index
            albedo[has_texture] = _sample_texture(texture, uv[has_texture])
        if "colours" in asset:
            albedo = albedo * (interpolate_attribute("colours").clip(0) / 255) ** TEXTURE_GAMMA
        return MAX_MESH_ALBEDO * albedo, normalize_vectors(interpolate_attribute("normals"))

    return mesh, sample_surface


def _linearize_texture(image: Image, max_size: int) -> np.ndarray:
    scale = min(1.0, max_size / max(image.shape))
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return (resized / np.float32(255)) ** TEXTURE_GAMMA


def _sample_texture(texture: np.ndarray, uv: np.ndarray) -> np.ndarray:
    rows = np.clip(((1 - uv[:, 1]) * texture.shape[0]).astype(int), 0, texture.shape[0] - 1)
    columns = np.clip((uv[:, 0] * texture.shape[1]).astype(int), 0, texture.shape[1] - 1)
    return texture[rows, columns]
