"""The state of a session, rebuilt from its log."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from pydantic import ValidationError

from labrig.core.errors import InputError
from labrig.core.pose import Pose
from labrig.sessions.storage.event_log import EVENT_LOG_FILE, LogEntry
from labrig.sessions.storage.events import Event, ExtendEvent, PoseEvent, RetireEvent, StartEvent, StopEvent
from labrig.sessions.storage.records import SURVEY_TOPIC, Frame, Survey, Unit

FRAME_KIND, UNIT_KIND = "frame", "unit"
STATUS_KINDS = (StartEvent.kind, StopEvent.kind, RetireEvent.kind, ExtendEvent.kind)


def serialize_unit(unit: Unit) -> list[LogEntry]:
    """A unit's entry follows those of its frames, and holds their count. Frames without it are ignored."""
    frame_entries = [{"kind": FRAME_KIND, "unit": unit.key, **vars(frame)} for frame in unit.frames]
    return [*frame_entries, {"kind": UNIT_KIND, **vars(unit), "frames": len(unit.frames)}]


class SessionIndex:
    def __init__(self, entries: Iterable[tuple[int, LogEntry | None]] = ()) -> None:
        self.units: dict[str, Unit] = {}
        self.events: list[LogEntry] = []  # Every entry but frames and units.
        self.grey_frames: dict[Pose, dict[str, Frame]] = {}  # Each pose's first frame of each grey pattern.
        self.surveys: dict[Pose, Survey] = {}
        self.measured_poses: dict[Pose, PoseEvent] = {}
        self._frames_by_pose: dict[Pose, list[Frame]] = defaultdict(list)
        self._applied_event_count = 0
        self._reference_averages: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._named_frames: dict[tuple[str, Pose], dict[str, Frame]] = defaultdict(dict)
        self._corrupt_lines: list[int] = []
        for unit in self._replay_entries(entries):
            self.add_unit(unit)

    @property
    def status(self) -> str:
        status_entries = (entry for entry in reversed(self.events) if entry["kind"] in STATUS_KINDS)
        return str(next(status_entries, {}).get("status", "unfinished"))

    @property
    def corrupt_lines(self) -> list[int]:
        """The numbers of the corrupt lines that no run has yet recovered from."""
        acknowledged_lines = {*event.lines for event in self.get_events(RetireEvent)}
        return [line for line in self._corrupt_lines if line not in acknowledged_lines]

    def add_unit(self, unit: Unit) -> None:
        self.units.pop(unit.key, None)
        self.units[unit.key] = unit
        if unit.topic == SURVEY_TOPIC:
            survey = Survey(**unit.result)
            self.surveys[survey.pose] = survey
        self._apply_pose_events()
        for frame in unit.frames:
            self._frames_by_pose[pose := frame.pose].append(frame)
            self._set_measured_pose(pose, [frame])
            if frame.name:
                self._named_frames[frame.purpose, pose][frame.name] = frame
            else:
                self.grey_frames.setdefault(pose, {}).setdefault(frame.pattern, frame)
        if averages := tuple(*frame.averages for frame in unit.frames if not frame.name):
            self._reference_averages[unit.frames[0].references] = averages

    def get_reference_averages(self, frame: Frame) -> tuple[str, ...]:
        """Return the averages of all grey references in the batch of `frame`."""
        return self._reference_averages.get(frame.references, ())

    def get_frames(self, purpose: str, pose: Pose) -> Mapping[str, Frame]:
        """Return the frames of patterns, without grey references, by name."""
        return self._named_frames.get((purpose, pose), {})

    def get_pattern_frames(self) -> list[Frame]:
        return [*frames.values() for frames in self._named_frames.values()]

    def find_units_by_topic(self, topic: str) -> list[Unit]:
        return [unit for unit in self.units.values() if unit.topic == topic]

    def get_events[Kind: Event](self, *event_types: type[Kind]) -> list[Kind]:
        types_by_kind = {event_type.kind: event_type for event_type in event_types}
        try:
            return [types_by_kind[entry["kind"]](**entry) for entry in self.events if entry["kind"] in types_by_kind]
        except ValidationError as error:
            raise InputError(f"{EVENT_LOG_FILE} has an invalid {error.title}. Restore it from a copy.") from None

    def get_last_event[Kind: Event](self, event_type: type[Kind]) -> Kind | None:
        return next(reversed(self.get_events(event_type)), None)

    def _apply_pose_events(self) -> None:
        """A pose can be measured after its frames are logged. Each measurement is committed with a unit."""
        for entry in self.events[self._applied_event_count :]:
            if entry["kind"] == PoseEvent.kind:
                event = PoseEvent(**entry)
                self.measured_poses[event.pose] = event
                self._set_measured_pose(event.pose, self._frames_by_pose[event.pose])
        self._applied_event_count = len(self.events)

    def _set_measured_pose(self, pose: Pose, frames: Iterable[Frame]) -> None:
        """Update the frames in place, which is safe because these fields are not hashed."""
        if event := self.measured_poses.get(pose):
            for frame in frames:
                vars(frame).update(event.get_measured_values())

    def _replay_entries(self, entries: Iterable[tuple[int, LogEntry | None]]) -> Iterable[Unit]:
        """Collect the events, and return the units that are complete and not retired."""
        units: dict[str, Unit] = {}
        pending_frames: list[Frame] = []
        for line_number, entry in entries:
            try:
                if entry is None:
                    self._corrupt_lines.append(line_number)
                elif entry["kind"] == FRAME_KIND:
                    pending_frames.append(Frame(**entry))
                    continue
                elif entry["kind"] == UNIT_KIND:
                    if (first_index := len(pending_frames) - entry["frames"]) >= 0:
                        units.pop(entry["key"], None)
                        units[entry["key"]] = Unit(**{**entry, "frames": pending_frames[first_index:]})
                else:
                    if entry["kind"] == PoseEvent.kind:
                        PoseEvent(**entry)  # Validates it.
                    for key in RetireEvent(**entry).units if entry["kind"] == RetireEvent.kind else ():
                        units.pop(key, None)
                    self.events.append(entry)
            except ValidationError, KeyError, TypeError:
                self._corrupt_lines.append(line_number)
            pending_frames = []
        return units.values()
