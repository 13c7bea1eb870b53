"""The state that the phases of one run share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from labrig.attacks.base import Attack
from labrig.attacks.goals import Goal
from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.core.pose import Pose, sort_by_travel
from labrig.core.progress import Progress
from labrig.sessions.acquisition.controller import CaptureController
from labrig.sessions.pipeline.models import ModelCache
from labrig.sessions.pipeline.surrogates import load_pose_model
from labrig.sessions.pipeline.tasks import TaskRunner
from labrig.sessions.plan.components import PlanComponents, SurrogateKey
from labrig.sessions.plan.model import Plan
from labrig.sessions.storage.events import NoteEvent
from labrig.sessions.storage.outputs import FitOutput
from labrig.sessions.storage.records import FrameRole, PatternRecord
from labrig.sessions.storage.store import SessionStore


class BenchRequiredError(Exception):
    """The next task needs devices, and this run has none."""


@dataclass(frozen=True)
class GeneratedPattern:
    attack: Attack
    goal: Goal
    record: PatternRecord


@dataclass(frozen=True)
class CaptureRequest:
    """`patterns` maps each frame's name to its pattern's path."""

    pose: Pose
    purpose: str
    patterns: Mapping[str, str]


@dataclass
class RunContext:
    store: SessionStore
    components: PlanComponents
    models: ModelCache
    progress: Progress = field(default_factory=Progress)
    controller: CaptureController | None = None
    fits: dict[SurrogateKey, FitOutput] = field(default_factory=dict)  # Set by the fit phase.
    patterns: list[GeneratedPattern] = field(default_factory=list)  # Set by the generate phase.
    _pose_models: dict[SurrogateKey, PoseModel] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        return self.components.plan

    @cached_property
    def tasks(self) -> TaskRunner:
        return TaskRunner(self.store, self.plan.seed, self.models.backend.device, self.progress)

    def require_controller(self) -> CaptureController:
        if self.controller is None:
            raise BenchRequiredError
        self.controller.show_message = self.progress.show_message
        self.controller.planned_poses = self.plan.all_poses
        return self.controller

    def get_pose_model(self, key: SurrogateKey) -> PoseModel:
        if key not in self._pose_models:
            factory = self.components.factories[key.name]
            self._pose_models[key] = load_pose_model(self.store, factory, self.fits[key], self.models.backend)
        return self._pose_models[key]

    def capture_missing(self, requests: list[CaptureRequest], role: FrameRole, step_key: str) -> None:
        """Capture the frames that the session does not have, crossing the range of angles once."""
        count_frames = self.progress.create_counter(step_key, sum(len(request.patterns) for request in requests))
        start = self.controller.rig.pose if self.controller else None
        for pose in sort_by_travel({request.pose for request in requests}, start):
            for request in (request for request in requests if request.pose == pose):
                if request.patterns.keys() - self.store.index.get_frames(request.purpose, pose).keys():
                    self.require_controller().capture_patterns(
                        pose, role, request.purpose, request.patterns, count_frames
                    )
                else:
                    count_frames(len(request.patterns))
        if self.controller:
            poses = {*self.plan.poses, *(request.pose for request in requests)}
            self.require_controller().pose_log.finish_measurement(poses)

    def log_note(self, text: str) -> None:
        """Show `text`, and log it once for the report."""
        if NoteEvent(text=text) not in self.store.index.get_events(NoteEvent):
            self.store.log_event(NoteEvent(text=text))
        self.progress.show_message(text)
