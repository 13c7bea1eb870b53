"""Reads a mesh file into the arrays of an asset, with z up."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import trimesh

from labrig.core.errors import InputError
from labrig.core.file_names import require_utf_8
from labrig.drivers.mock.mesh_resolver import MeshResolver
from labrig.drivers.mock.scenes import NO_TEXTURE, TEXTURE_GAMMA, Asset, get_texture_key

MAX_MESH_BYTES = 200_000_000
MAX_FACE_COUNT = 2_000_000
GLTF_SUFFIXES = (".glb", ".gltf")
WHITE = 255
Y_TO_Z_UP = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
Y_AXIS, Z_AXIS = 1, 2
GROUND_TOLERANCE = 0.03  # A fraction of the extent along an axis.
MIN_BASE_AREA = 0.03  # A fraction of the convex hull's area.
MIN_BASE_NORMAL = 0.999  # The cosine of the largest tilt of a face in a flat base.
HEADER_BYTES = 1000
# The comments of exporters that write y up by default. The last is Maya's.
Y_UP_EXPORTERS = re.compile(
    rb"^#.*(blender|3ds max|cinema 4d|sketchup|zbrush|this file uses \w+ as units)", re.I | re.M
)


@dataclass(frozen=True)
class _Part:
    """Triangles with one material. The albedo is the product of `colours` and `texture`, which are gamma-encoded."""

    vertices: np.ndarray
    faces: np.ndarray
    colours: np.ndarray
    uv: np.ndarray
    texture: PIL.Image.Image | None


def read_mesh(path: Path, up_axis: str) -> Asset:
    if path.stat().st_size > MAX_MESH_BYTES:
        raise InputError(f"scene: {path} is over the limit of {MAX_MESH_BYTES // 10**6} MB. Decimate the mesh.")
    require_utf_8(str(path))  # trimesh encodes it too.
    resolver = MeshResolver(path)
    try:
        asset = _merge_parts(_read_parts(path, resolver))
    except InputError:
        raise
    except Exception as error:  # trimesh's parsers raise many exception types.
        raise InputError(f"scene: {path} cannot be read as a mesh ({error}). Export it again.") from error
    if not (np.isfinite(asset["vertices"]).all() and np.ptp(asset["vertices"], axis=0).max() > 0):
        raise InputError(f"scene: {path} has no extent, or vertices that are not numbers. Export it again.")
    if (_infer_up_axis(path, asset) if up_axis == "auto" else up_axis) == "y":
        asset["vertices"] = asset["vertices"] @ Y_TO_Z_UP.T
    mesh = trimesh.Trimesh(asset["vertices"], asset["faces"], process=False)
    return {**asset, "normals": np.array(mesh.vertex_normals)}


def _read_parts(path: Path, resolver: MeshResolver) -> list[_Part]:
    suffix = path.suffix.lower()
    # STL has no vertex normals, and merging its vertices would round off every edge.
    scene = trimesh.load_scene(path, file_type=suffix[1:], resolver=resolver, process=suffix != ".stl")
    if resolver.errors:
        raise resolver.errors[0]
    nodes = [scene.graph[node] for node in scene.graph.nodes_geometry]
    instances = [(scene.geometry[name], transform) for transform, name in nodes]
    instances = [(mesh, transform) for mesh, transform in instances if len(getattr(mesh, "faces", ()))]
    face_count = sum(len(mesh.faces) for mesh, _ in instances)
    if not 0 < face_count <= MAX_FACE_COUNT:
        raise InputError(f"scene: {path} has {face_count:,} triangles. Use a mesh of 1 to {MAX_FACE_COUNT:,}.")
    return [_convert_part(mesh, transform, path) for mesh, transform in instances]


def _convert_part(mesh: trimesh.Trimesh, transform: np.ndarray, path: Path) -> _Part:
    if mesh.visual.kind == "face":
        mesh.unmerge_vertices()  # So that no vertex averages the colours of several faces.
    colours, texture = _get_gltf_albedo(mesh) if path.suffix.lower() in GLTF_SUFFIXES else _get_albedo(mesh)
    uv = getattr(mesh.visual, "uv", None)
    if texture is not None and uv is None:
        raise InputError(f"scene: {path} has a texture, but no UV coordinates. Export it again with them.")
    is_mirrored = np.linalg.det(transform) < 0
    return _Part(
        vertices=trimesh.transform_points(mesh.vertices, transform),
        faces=mesh.faces[:, ::-1] if is_mirrored else mesh.faces,
        colours=np.broadcast_to(colours, mesh.vertices.shape),
        uv=np.zeros((len(mesh.vertices), 2)) if uv is None else uv,
        texture=texture,
    )


def _get_albedo(mesh: trimesh.Trimesh) -> tuple[np.ndarray, PIL.Image.Image | None]:
    """A texture replaces the diffuse colour, for which exporters then write an arbitrary grey."""
    if (material := getattr(mesh.visual, "material", None)) is None:
        return mesh.visual.vertex_colors[:, :3], None
    return material.main_color[:3] if material.image is None else np.full(3, WHITE), material.image


def _get_gltf_albedo(mesh: trimesh.Trimesh) -> tuple[np.ndarray, PIL.Image.Image | None]:
    """In glTF, the colour factor and the vertex colours are linear, and both multiply the texture."""
    if not mesh.visual.defined:
        return _get_albedo(mesh)
    material = getattr(mesh.visual, "material", None)
    vertex_colours = mesh.visual.vertex_colors if material is None else mesh.visual.vertex_attributes.get("color")
    albedo = np.ones(3)
    for factor in (getattr(material, "baseColorFactor", None), vertex_colours):
        if factor is not None:
            albedo = albedo * factor[..., :3] / (np.iinfo(factor.dtype).max if factor.dtype.kind == "u" else 1)
    return WHITE * albedo ** (1 / TEXTURE_GAMMA), getattr(material, "baseColorTexture", None)


def _merge_parts(parts: list[_Part]) -> Asset:
    vertex_offsets = np.cumsum([0, *(len(part.vertices) for part in parts[:-1])])
    asset = {"vertices": np.concatenate([part.vertices for part in parts])}
    asset["faces"] = np.concatenate([part.faces + offset for part, offset in zip(parts, vertex_offsets, strict=True)])
    colours = np.concatenate([part.colours for part in parts])
    if (colours != WHITE).any():
        asset["colours"] = colours
    if textures := {id(part.texture): part.texture for part in parts if part.texture is not None}:
        indices_by_id = {texture_id: index for index, texture_id in enumerate(textures)}
        part_indices = [indices_by_id.get(id(part.texture), NO_TEXTURE) for part in parts]
        asset["texture_indices"] = np.repeat(part_indices, [len(part.faces) for part in parts])
        asset["uv"] = np.concatenate([part.uv for part in parts])
        asset |= {get_texture_key(i): np.asarray(image.convert("RGB")) for i, image in enumerate(textures.values())}
    return asset


def _infer_up_axis(path: Path, asset: Asset) -> str:
    """Only glTF specifies an up axis. For other formats, the first test that holds for just one axis decides."""
    if path.suffix.lower() in GLTF_SUFFIXES:
        return "y"
    minima, extents = asset["vertices"].min(axis=0), np.ptp(asset["vertices"], axis=0)
    is_grounded = np.abs(minima) < GROUND_TOLERANCE * extents
    if is_grounded[Y_AXIS] != is_grounded[Z_AXIS]:
        return "y" if is_grounded[Y_AXIS] else "z"
    with path.open("rb") as file:
        if path.suffix.lower() == ".obj" and Y_UP_EXPORTERS.search(file.read(HEADER_BYTES)):
            return "y"
    if np.linalg.matrix_rank(asset["vertices"] - asset["vertices"][0]) < 3:  # A planar mesh has no convex hull.
        return "z"
    hull = trimesh.convex.convex_hull(asset["vertices"])
    has_flat_base = hull.area_faces @ (hull.face_normals < -MIN_BASE_NORMAL) > MIN_BASE_AREA * hull.area
    return "y" if has_flat_base[Y_AXIS] and not has_flat_base[Z_AXIS] else "z"
