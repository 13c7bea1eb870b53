"""Follows a session's log. Each poll parses only the lines that were appended since the last."""

import json
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from labrig.core.pose import Pose
from labrig.sessions.storage.event_log import EVENT_LOG_FILE, LogEntry
from labrig.sessions.storage.events import (
    CheckResult,
    ExtendEvent,
    FaultEvent,
    NoteEvent,
    PhaseStartEvent,
    PoseEvent,
    RegistrationEvent,
    RetakeEvent,
    RetireEvent,
    StartEvent,
    StopEvent,
)
from labrig.sessions.storage.files import ContentStore
from labrig.sessions.storage.index import FRAME_KIND, UNIT_KIND
from labrig.sessions.storage.records import Frame, PoseFields
from labrig.sessions.storage.results import MAIN_RESULTS, RESULTS_TOPIC

RECENT_FRAME_COUNT, RECENT_EVENT_COUNT = 12, 8
UNFINISHED = "unfinished"


@dataclass
class LogSummary:
    status: str = UNFINISHED
    phase: str = ""
    fault: str = ""
    retake_count: int = 0
    registration_count: int = 0
    max_shift_px: float = 0
    results_path: str = ""
    last_registration: RegistrationEvent | None = None
    unit_frame_counts: Counter[str] = field(default_factory=Counter)
    check_results: dict[str, CheckResult] = field(default_factory=dict)  # By name.
    angle_errors_deg: dict[Pose, float | None] = field(default_factory=dict)  # None if unverified.
    recent_frames: deque[LogEntry] = field(default_factory=lambda: deque(maxlen=RECENT_FRAME_COUNT))
    recent_retakes: deque[RetakeEvent] = field(default_factory=lambda: deque(maxlen=RECENT_EVENT_COUNT))
    recent_notes: deque[str] = field(default_factory=lambda: deque(maxlen=RECENT_EVENT_COUNT))
    scoring_frames: dict[str, dict[Pose, LogEntry]] = field(default_factory=dict)  # By pattern path, then pose.

    @property
    def frame_count(self) -> int:
        return self.unit_frame_counts.total()

    def get_recent_frames(self) -> list[Frame]:
        """Frames are validated only here, because validating every one would make a long log slow to open."""
        frames = []
        for entry in reversed(self.recent_frames):
            with suppress(ValueError):
                frames.append(Frame(**entry))
        return frames

    def add_entry(self, entry: LogEntry) -> None:
        if entry["kind"] == StartEvent.kind:  # A problem stopped the previous run.
            self.check_results = {name: item for name, item in self.check_results.items() if item.level != "problem"}
        if "findings" in entry:
            self.check_results |= {finding["name"]: CheckResult(**finding) for finding in entry["findings"]}
        if entry["kind"] == FRAME_KIND:
            self._add_frame(entry)
        elif entry["kind"] == UNIT_KIND:
            if entry["topic"] == RESULTS_TOPIC and entry["result"]["name"] == MAIN_RESULTS:
                self.results_path = str(entry["files"][0])
        else:
            self._add_event(entry["kind"], entry)

    def _add_frame(self, entry: LogEntry) -> None:
        self.unit_frame_counts[entry["unit"]] += 1
        if entry["name"]:
            self.recent_frames.append(entry)
        if entry["name"] == entry["pattern"] and entry["role"] == "score":
            self.scoring_frames.setdefault(entry["pattern"], {})[PoseFields(**entry).pose] = entry

    def _retire_units(self, keys: set[str]) -> None:
        for key in keys:
            del self.unit_frame_counts[key]
        kept_frames = (entry for entry in self.recent_frames if entry["unit"] not in keys)
        self.recent_frames = deque(kept_frames, RECENT_FRAME_COUNT)
        for pattern, frames in self.scoring_frames.items():
            self.scoring_frames[pattern] = {pose: entry for pose, entry in frames.items() if entry["unit"] not in keys}

    def _add_event(self, kind: str, entry: dict[str, Any]) -> None:
        match kind:
            case StartEvent.kind | ExtendEvent.kind:
                self.status, self.fault = UNFINISHED, ""
            case RetireEvent.kind:
                self.status, self.fault = UNFINISHED, ""
                self._retire_units(set(RetireEvent(**entry).units))
            case PoseEvent.kind:
                event = PoseEvent(**entry)
                measured_deg = event.measured_angle_deg
                self.angle_errors_deg[event.pose] = (
                    None if measured_deg is None else abs(measured_deg - event.angle_deg)
                )
            case StopEvent.kind:
                self.status = StopEvent(**entry).status
            case PhaseStartEvent.kind:
                self.phase = PhaseStartEvent(**entry).phase
            case FaultEvent.kind:
                self.fault = FaultEvent(**entry).message
            case NoteEvent.kind:
                self.recent_notes.append(NoteEvent(**entry).text)
            case RetakeEvent.kind:
                self.recent_retakes.append(RetakeEvent(**entry))
                self.retake_count += 1
            case RegistrationEvent.kind:
                self.last_registration = RegistrationEvent(**entry)
                self.registration_count += 1
                self.max_shift_px = max(self.max_shift_px, self.last_registration.shift_px)


class LogFollower:
    def __init__(self, files: ContentStore) -> None:
        self._files = files
        self._summary, self._offset = LogSummary(), 0

    def read_summary(self) -> LogSummary:
        if not (path := self._files.resolve_path(EVENT_LOG_FILE)).is_file():
            return self._summary
        if path.stat().st_size < self._offset:  # The log was replaced.
            self._summary, self._offset = LogSummary(), 0
        with path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with suppress(ValueError, LookupError, TypeError, RecursionError):  # `labrig verify` reports these.
                    self._summary.add_entry(json.loads(line))
        return self._summary
