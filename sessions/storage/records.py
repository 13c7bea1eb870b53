"""Frames, units of work and results. Sessions store the field names, so they may not change."""

from dataclasses import field, fields
from typing import Any, Literal

from pydantic.dataclasses import dataclass

from labrig.core.pose import Pose
from labrig.victims.boxes import Box

type FrameRole = Literal["calibration", "feedback", "score"]
SOURCE_SEPARATOR = "+"
CHECK_TOPIC, CAPTURE_TOPIC, SURVEY_TOPIC = "check", "capture", "survey"
MEASURED_FIELD_NAMES = ("measured_angle_deg", "measured_zoom_mm", "measured_distance_mm")


@dataclass(frozen=True, kw_only=True)
class PoseFields:
    angle_deg: float = 0.0
    zoom_mm: float = 0.0
    distance_mm: float = 0.0

    @property
    def pose(self) -> Pose:
        return Pose(self.angle_deg, self.zoom_mm, self.distance_mm)


@dataclass(frozen=True, kw_only=True)
class MeasuredPoseFields(PoseFields):
    """The pose that the fringes give. None means unverified. Later poses refine it, so equality ignores it."""

    measured_angle_deg: float | None = field(default=None, compare=False)
    measured_zoom_mm: float | None = field(default=None, compare=False)
    measured_distance_mm: float | None = field(default=None, compare=False)

    def get_measured_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in MEASURED_FIELD_NAMES}


@dataclass(frozen=True, kw_only=True)
class Frame(MeasuredPoseFields):
    path: str
    pattern: str
    sha256: str
    role: FrameRole
    purpose: str
    name: str  # Empty for a grey reference.
    references: tuple[str, ...] = ()  # The grey frames before and after its batch.
    full_path: str | None = None
    averages: tuple[str, ...] = ()  # For each independent capture of a scoring frame, the mean of several frames.
    shown_s: float = 0.0
    captured_s: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Survey(PoseFields):
    """What the first batch at a pose records of the scene. It is the `result` of a unit, and each field is a path."""

    grey: str
    texture: str
    texture_pattern: str
    tracks: str  # Where the camera sees each point of a grid on the pattern.


@dataclass(frozen=True, kw_only=True)
class Unit:
    """A completed task. `key` is a hash of its settings and inputs, and `topic` identifies its kind."""

    key: str
    topic: str
    files: tuple[str, ...] = ()
    result: dict[str, Any] = field(default_factory=dict)
    frames: tuple[Frame, ...] = ()

    @property
    def paths(self) -> set[str]:
        frame_paths = (*(frame.path, frame.pattern, frame.full_path, *frame.averages) for frame in self.frames)
        return {*self.files, *filter(None, frame_paths)}


@dataclass(frozen=True, kw_only=True)
class PatternRecord:
    """A pattern, and how it was made."""

    method: str
    variant: str = ""
    source: str = ""  # `source_names`, joined for display.
    source_names: tuple[str, ...] = ()  # The victims that it was optimised on.
    d_thr: float | None = None
    target: int | None = None
    target_name: str = ""
    pattern: str
    pattern_name: str = ""
    expected: str = ""  # The frame that the surrogate predicts at the first pose.
    gradients: str = ""  # What replaced the victims' own gradients, if they were unusable.
    is_unmoved: bool = False  # The attack returned a flat pattern, or the one that it started from.
    unattacked_names: tuple[str, ...] = ()  # The sources for which no kind of gradient worked.
    resize: Literal["victim", "area"] = "victim"  # How a frame is resized for a victim: its own way, or the authors'.

    def __post_init__(self) -> None:
        if self.source and not self.source_names:  # Format 1 stores only `source`.
            object.__setattr__(self, "source_names", tuple(self.source.split(SOURCE_SEPARATOR)))
        object.__setattr__(self, "source", SOURCE_SEPARATOR.join(self.source_names))

    def has_attack_failed(self, victim_name: str) -> bool:
        """Return whether this pattern is no evidence of that victim's robustness."""
        return self.is_unmoved or victim_name in self.unattacked_names


@dataclass(frozen=True, kw_only=True)
class Trial(MeasuredPoseFields, PatternRecord):
    """One pattern at one pose, with the frames that score it."""

    condition: str = ""  # The name of the replay, or empty for the session's own captures.
    pose_seen: bool = False
    evidence: Literal["captured", "digital", "predicted"] = "captured"
    simulated: bool = False
    true_label: int | None = None
    true_name: str = ""
    frame: str
    reference: str
    reference_after: str = ""
    frame_averages: tuple[str, ...] = ()
    reference_averages: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Result(Trial):
    """A cell: one trial on one victim."""

    classifier: str
    defence: str = ""
    clean_label: int | None
    clean_name: str
    predicted: int | None
    predicted_name: str
    confidence: float | None
    success: bool | None
    excluded: str = ""  # Why this cell does not count.
    boxes: tuple[Box, ...] = ()  # A detector's detections in `frame`.
    clean_boxes: tuple[Box, ...] = ()  # And in `reference`.
    delta_e: float
    delta_e_denoised: float | None = None  # Both are None without repeated captures.
    delta_e_p99: float | None = None
    l2: float
    linf: float
    ssim: float
    lpips: float | None = None
    noise_floor: float | None = None
    metrics: dict[str, float] = field(default_factory=dict, hash=False)  # The plan's other metrics, by column.

    def get_trial(self) -> Trial:
        return Trial(**{trial_field.name: getattr(self, trial_field.name) for trial_field in fields(Trial)})

    def get_columns(self) -> dict[str, Any]:
        return {**vars(self), **self.metrics}
