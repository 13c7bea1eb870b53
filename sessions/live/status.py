"""The transient files in which a run publishes what its log does not yet hold."""

from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from labrig.core.errors import InputError
from labrig.core.pose import Pose
from labrig.sessions.storage.files import ContentStore

STATUS_FILE, GRID_FILE = ".live-status.json", ".live-grid.json"
MAX_FILE_BYTES = 20_000_000


class LiveStatus(BaseModel):
    heartbeat: float  # Unix time.
    phase: str = ""
    step: str = ""
    fraction: float = 0
    seconds_left: float = 0
    pattern_jpeg: str = ""  # Base64.
    frame_jpeg: str = ""


class CellVerdict(BaseModel):
    victim: str
    outcome: Literal["success", "failure", "excluded"]
    predicted_name: str


class GridCell(BaseModel):
    pose: Pose
    frame: str
    verdicts: list[CellVerdict] = []


class GridRow(BaseModel):
    label: str
    pattern: str
    cells: list[GridCell] = []


class Grid(BaseModel):
    rows: list[GridRow] = []
    total_row_count: int = 0


def write_live_file(files: ContentStore, name: str, content: BaseModel) -> None:
    """The file is disposable, so there is no fsync, and a failure must not stop the run."""
    with suppress(OSError):
        temporary_path = files.root / f"{name}.part"
        temporary_path.unlink(missing_ok=True)
        temporary_path.write_bytes(content.model_dump_json().encode())
        temporary_path.replace(files.root / name)


def read_live_file[Content: BaseModel](files: ContentStore, name: str, model: type[Content]) -> Content | None:
    with suppress(OSError, InputError, ValidationError), files.require_file(name).open("rb") as file:
        return model.model_validate_json(file.read(MAX_FILE_BYTES))
    return None
