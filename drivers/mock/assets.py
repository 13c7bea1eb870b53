"""Reads a scene's file into plain arrays, which a session can store and reopen without the file."""

import os
from pathlib import Path

import numpy as np

from labrig.core.errors import InputError
from labrig.core.image_files import read_image
from labrig.drivers.mock.scenes import BALLS, SCANS, Asset
lazy from labrig.drivers.mock.mesh_files import read_mesh

MESH_SUFFIXES = (".obj", ".glb", ".gltf", ".ply", ".stl")  # In order of preference.
UNSUPPORTED_MESH_SUFFIXES = (".3ds", ".3mf", ".blend", ".dae", ".fbx", ".off", ".step", ".stp", ".usd", ".usdz")
MESH_FORMAT_NAMES = "OBJ, glTF, PLY or STL"
PAPER_LEVEL = 255


def get_data_directory() -> Path | None:
    """Return the directory of public data that LABRIG_DATA names."""
    return Path(directory).expanduser() if (directory := os.environ.get("LABRIG_DATA")) else None


def load_asset(name: str, up_axis: str = "auto") -> Asset:
    """Load a built-in scene or a scan by name, a mesh file or its directory, or a photograph.

    `up_axis` is a mesh's vertical axis: `y`, `z`, or `auto` to infer it.
    """
    if name.lower() in BALLS:
        return {"name": np.array(name.lower())}
    path = Path(name).expanduser()
    if name.lower() in SCANS and (data_directory := get_data_directory()):
        path, up_axis = data_directory / "objects" / name.lower(), "z" if up_axis == "auto" else up_axis
    if path.is_dir():
        path = _find_mesh(path)
    if not path.is_file():
        raise InputError(
            f"scene: there is no {path}. Use a built-in scene ({', '.join(BALLS)}), an {MESH_FORMAT_NAMES} file, a "
            f"photograph, or, with LABRIG_DATA set to their directory, a scan ({', '.join(SCANS)})."
        )
    if path.suffix.lower() in UNSUPPORTED_MESH_SUFFIXES:
        raise InputError(f"scene: {path} has an unsupported mesh format. Export it as {MESH_FORMAT_NAMES}.")
    if path.suffix.lower() in MESH_SUFFIXES:
        return {**read_mesh(path, up_axis), "name": np.array(path.resolve().parent.name)}
    return {"photo": read_image(path, background_level=PAPER_LEVEL)}


def _find_mesh(directory: Path) -> Path:
    """A scan often has an untextured PLY or STL copy beside its OBJ file."""
    paths = [path for path in directory.iterdir() if not path.name.startswith(".")]
    paths_by_format = ([path for path in paths if path.suffix.lower() == suffix] for suffix in MESH_SUFFIXES)
    meshes = next(filter(None, paths_by_format), [])
    if len(meshes) != 1:
        raise InputError(f"scene: {directory} holds {len(meshes)} {MESH_FORMAT_NAMES} files. Name the one to use.")
    return meshes[0]
