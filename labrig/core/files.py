"""Atomic file writes."""

import os
from pathlib import Path

TEMPORARY_FILE_GLOB = ".*.part"


def write_atomically(path: Path, data: bytes) -> None:
    """Write and fsync a temporary file, then rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    temporary_path.unlink(missing_ok=True)
    try:
        with temporary_path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
