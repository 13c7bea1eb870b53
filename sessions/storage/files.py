"""Content-addressed files that are confined to one directory."""

import hashlib
from pathlib import Path, PurePosixPath
from typing import Literal

import cv2
import numpy as np

from labrig.core.errors import InputError
from labrig.core.files import write_atomically
from labrig.core.image_files import read_image
from labrig.core.images import Image, encode_image

NAME_HASH_LENGTH = 20
AVERAGE_STEPS_PER_LEVEL = 16
PATTERN_PREFIX, PICTURE_PREFIX, INPUT_PREFIX, MODEL_PREFIX = "patterns/", "pictures/", "inputs/", "models/"


class ContentStore:
    """Paths in its methods' arguments and results are relative to `root`, and use forward slashes."""

    def __init__(self, root: Path | str) -> None:
        self.root = Path(root).expanduser().resolve()

    def resolve_path(self, relative_path: str) -> Path:
        path = (self.root / relative_path).resolve()
        if "\\" in relative_path or not path.is_relative_to(self.root):
            raise InputError(f"{self.root} refers to {relative_path!r}, which is outside it. Get an intact copy of it.")
        return path

    def require_file(self, relative_path: str) -> Path:
        if not (path := self.resolve_path(relative_path)).is_file():
            raise InputError(f"{path} is missing. `labrig verify` lists the damage, and `labrig resume` repairs it.")
        return path

    def save_bytes(self, prefix: str, data: bytes, suffix: str) -> str:
        relative_path = f"{prefix}{hashlib.sha256(data).hexdigest()[:NAME_HASH_LENGTH]}{suffix}"
        if self.get_integrity_error(relative_path):
            write_atomically(self.resolve_path(relative_path), data)
        return relative_path

    def save_image(self, prefix: str, image: Image) -> str:
        return self.save_bytes(prefix, encode_image(image), ".png")

    def copy_file(self, source: ContentStore, relative_path: str) -> str:
        if error := source.get_integrity_error(relative_path):
            raise InputError(f"{source.resolve_path(relative_path)} is {error}. Repair it with `labrig resume`.")
        write_atomically(self.resolve_path(relative_path), source.load_bytes(relative_path))
        return relative_path

    def load_bytes(self, relative_path: str) -> bytes:
        return self.require_file(relative_path).read_bytes()

    def load_image(self, relative_path: str) -> Image:
        return read_image(self.require_file(relative_path))

    def save_average(self, prefix: str, levels: np.ndarray) -> str:
        """Save the mean of several frames, H x W x 3 in grey levels, as a 16-bit PNG."""
        steps = (levels * AVERAGE_STEPS_PER_LEVEL).round().astype(np.uint16)
        return self.save_image(prefix, steps * (256 // AVERAGE_STEPS_PER_LEVEL))

    def load_average(self, relative_path: str) -> np.ndarray:
        """Return float32 grey levels. Pillow would drop the low byte."""
        data = np.frombuffer(self.load_bytes(relative_path), np.uint8)
        return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH).astype(np.float32) / 256

    def compute_checksum(self, relative_path: str) -> str | None:
        if not (path := self.resolve_path(relative_path)).is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def get_integrity_error(
        self, relative_path: str, expected_checksum: str | None = None
    ) -> Literal["missing", "altered"] | None:
        """By default, the expected checksum is the end of the file's name."""
        if (checksum := self.compute_checksum(relative_path)) is None:
            return "missing"
        expected_checksum = expected_checksum or PurePosixPath(relative_path).stem[-NAME_HASH_LENGTH:]
        return None if checksum.startswith(expected_checksum) else "altered"
