"""Renders the sections of the live page from a session directory."""

import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from jinja2 import Environment, PackageLoader
from pydantic import TypeAdapter

from labrig.core.pose import Pose
from labrig.core.progress import format_duration
from labrig.core.shell import quote_argument
from labrig.sessions.live.follower import UNFINISHED, LogFollower, LogSummary
from labrig.sessions.live.grid import MAX_COLUMN_COUNT, create_grid
from labrig.sessions.live.status import GRID_FILE, STATUS_FILE, Grid, GridCell, LiveStatus, read_live_file
from labrig.sessions.storage.files import ContentStore
from labrig.sessions.storage.metadata import read_metadata
from labrig.sessions.storage.records import Result

HEARTBEAT_TIMEOUT_S = 15
SECTIONS = ("status", "images", "health", "grid")

_ENVIRONMENT = Environment(loader=PackageLoader("labrig.sessions.live"), autoescape=True)


class SessionView:
    def __init__(self, directory: Path | str) -> None:
        self.files = ContentStore(directory)
        self.metadata = read_metadata(self.files)
        self._follower, self._lock = LogFollower(self.files), threading.Lock()

    def render_page(self) -> str:
        return _ENVIRONMENT.get_template("page.html").render(name=self.metadata.name, sections=self.render_sections())

    def render_sections(self) -> dict[str, str]:
        with self._lock:
            log, live = self._follower.read_summary(), read_live_file(self.files, STATUS_FILE, LiveStatus)
            if live and (log.status != UNFINISHED or time.time() > live.heartbeat + HEARTBEAT_TIMEOUT_S):
                live = None
            grid = self._get_grid(log)
            variables = {
                "metadata": self.metadata,
                "log": log,
                "live": live,
                "time_left": format_duration(live.seconds_left) if live and 0 < live.seconds_left < 1e9 else "",
                "resume_command": f"labrig resume {quote_argument(self.files.root)}",
                "recent_frames": log.get_recent_frames(),
                "grid": grid,
                "poses": _get_poses(grid),
            }
            return {name: _ENVIRONMENT.get_template(f"{name}.html").render(variables) for name in SECTIONS}

    def _get_grid(self, log: LogSummary) -> Grid:
        """Until a run is complete, its own grid is newer than the stored results. The log adds unscored frames."""
        grid = None if log.status == "complete" else read_live_file(self.files, GRID_FILE, Grid)
        if grid is None:
            return _load_results_grid(self.files, log.results_path)
        for row in grid.rows:
            scored_poses, frames = {cell.pose for cell in row.cells}, log.scoring_frames.get(row.pattern, {})
            row.cells += [
                GridCell(pose=pose, frame=entry["path"]) for pose, entry in frames.items() if pose not in scored_poses
            ]
        return grid


@lru_cache(maxsize=1)
def _load_results_grid(files: ContentStore, results_path: str) -> Grid:
    with suppress(ValueError):  # There are no results yet, or they are damaged.
        return create_grid(TypeAdapter(list[Result]).validate_json(files.load_bytes(results_path)))
    return Grid()


def _get_poses(grid: Grid) -> list[Pose]:
    poses = {cell.pose for row in grid.rows for cell in row.cells}
    return sorted(poses, key=lambda pose: (pose.distance_mm, abs(pose.zoom_mm), pose.zoom_mm, pose.angle_deg))[
        :MAX_COLUMN_COUNT
    ]
