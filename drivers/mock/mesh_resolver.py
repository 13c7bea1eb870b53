"""Finds the materials, textures and buffers that a mesh file names, as they were written on another system."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from trimesh.resolvers import FilePathResolver

from labrig.core.errors import InputError
from labrig.core.image_files import read_image
from labrig.core.images import encode_image

NON_IMAGE_SUFFIXES = (".mtl", ".bin")
TEXTURE_DIRECTORIES = ("textures", "../textures")
MTL_OPTION = re.compile(r"-([a-z]+)((?:\s+(?:on|off|[-+]?[\d.]+)(?=\s))+)\s+", re.I)
IDENTITY_OPTION_VALUES = {"s": 1.0, "o": 0.0}  # The scale and the offset of the texture coordinates.


class MeshResolver(FilePathResolver):
    """trimesh ignores a resolver's exceptions and renders the mesh in grey, so the caller must raise `errors`."""

    def __init__(self, mesh_path: Path) -> None:
        super().__init__(str(mesh_path))
        self.errors: list[InputError] = []
        self._mesh_path = mesh_path
        self._directories = [mesh_path.resolve().parent]

    def get(self, name: str) -> bytes:
        try:
            path = self._find_file(self._remove_options(name.strip()))
            if path.suffix.lower() not in NON_IMAGE_SUFFIXES:
                return encode_image(read_image(path), ".bmp")
        except InputError as error:
            self.errors.append(error)
            raise
        self._directories.insert(0, path.parent)  # Textures are relative to their material library.
        return path.read_bytes()

    def _remove_options(self, reference: str) -> str:
        while option := MTL_OPTION.match(reference):
            identity = IDENTITY_OPTION_VALUES.get(option[1].lower())
            if identity is not None and any(float(value) != identity for value in option[2].split()[:2]):
                raise InputError(
                    f"scene: {self._mesh_path} transforms a texture with {option[0].strip()!r}, which is "
                    "unsupported. Apply the transform to the UV coordinates, and export it again."
                )
            reference = reference[option.end() :]
        return reference

    def _find_file(self, reference: str) -> Path:
        for directory in self._directories:
            for parts in _get_candidates(reference.strip('"')):
                if path := _match_ignoring_case(directory, parts):
                    return path
        raise InputError(
            f"scene: {self._mesh_path} needs the file {reference}, which is missing. "
            "Copy it beside the mesh, or remove the line that names it."
        )


def _get_candidates(reference: str) -> Iterator[tuple[str, ...]]:
    """Yield the path, then ever shorter tails of it. None ascends by more than one directory."""
    for text in dict.fromkeys([reference, unquote(reference)]):
        path = PureWindowsPath(text)  # It accepts both separators.
        parts = path.parts[1:] if path.anchor else path.parts
        yield from (parts[index:] for index in range(len(parts)) if ".." not in parts[index + 1 :])
        yield from ((*directory.split("/"), path.name) for directory in TEXTURE_DIRECTORIES)


def _match_ignoring_case(path: Path, parts: tuple[str, ...]) -> Path | None:
    for part in parts:
        if not path.is_dir():
            return None
        matches = (entry for entry in sorted(path.iterdir()) if entry.name.casefold() == part.casefold())
        path = path / part if (path / part).exists() else next(matches, path / part)
    return path if path.is_file() else None
