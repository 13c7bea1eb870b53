"""The events in the log, other than frames and units. Sessions store each `kind` and field name."""

from dataclasses import field
from typing import ClassVar, Literal

from pydantic.dataclasses import dataclass

from labrig.calibration.latency import Timing
from labrig.sessions.storage.outputs import FitOutput
from labrig.sessions.storage.records import MeasuredPoseFields, PoseFields

type RunStatus = Literal["complete", "paused", "needs the bench", "interrupted", "failed"]


@dataclass(frozen=True)
class CheckResult:
    """One measurement of the rig."""

    name: str
    value: str
    level: Literal["ok", "warning", "problem"] = "ok"
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.value}. {self.advice}".strip()


@dataclass(frozen=True, kw_only=True)
class Event:
    kind: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class StartEvent(Event):
    kind = "start"


@dataclass(frozen=True, kw_only=True)
class StopEvent(Event):
    kind = "stop"
    status: RunStatus


@dataclass(frozen=True, kw_only=True)
class PhaseStartEvent(Event):
    kind = "phase_start"
    phase: str


@dataclass(frozen=True, kw_only=True)
class PhaseEndEvent(Event):
    kind = "phase_end"
    phase: str


@dataclass(frozen=True, kw_only=True)
class RetireEvent(Event):
    """Invalidates the `units` that have damaged files, and acknowledges corrupt `lines` of the log."""

    kind = "retire"
    units: tuple[str, ...]
    lines: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CheckEvent(Event):
    kind = "check"
    timing: Timing
    exposure: float | None
    findings: tuple[CheckResult, ...]
    measures_poses: bool = False  # False in format 1.


@dataclass(frozen=True, kw_only=True)
class FindingsEvent(Event):
    """The results of a check that failed, or the warnings and problems of one pose."""

    kind = "findings"
    findings: tuple[CheckResult, ...]


@dataclass(frozen=True, kw_only=True)
class PoseEvent(Event, MeasuredPoseFields):
    """A pose's measurement. The latest applies to all of its frames."""

    kind = "pose"


@dataclass(frozen=True, kw_only=True)
class FitEvent(Event, PoseFields, FitOutput):
    kind = "fit"
    surrogate: str
    factory: str = ""  # The registry name or import path, if it differs from `surrogate`.


@dataclass(frozen=True, kw_only=True)
class RegistrationEvent(Event, PoseFields):
    kind = "registration"
    shift_px: float
    drift: float
    changed: float
    textured: bool
    matches: bool
    projection_shift_px: float = 0.0
    sharpness_change: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RetakeEvent(Event, PoseFields):
    kind = "retake"
    reason: str
    frame_count: int = 0


@dataclass(frozen=True, kw_only=True)
class RealignEvent(Event, PoseFields):
    kind = "realign"


@dataclass(frozen=True, kw_only=True)
class FaultEvent(Event):
    kind = "fault"
    message: str


@dataclass(frozen=True, kw_only=True)
class NoteEvent(Event):
    kind = "note"
    text: str


@dataclass(frozen=True, kw_only=True)
class ExtendEvent(Event):
    kind = "extend"
    methods: tuple[str, ...]
    targets: tuple[int | str, ...]


@dataclass(frozen=True, kw_only=True)
class ExportEvent(Event):
    kind = "export"
    checksums: dict[str, str] = field(default_factory=dict)
