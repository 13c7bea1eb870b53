"""Runs the phases in order."""

from collections.abc import Sequence
from dataclasses import replace

from labrig.core.errors import InputError
from labrig.core.progress import Progress, Step
from labrig.drivers.rig.rig import Rig
from labrig.sessions.acquisition.controller import CaptureController
from labrig.sessions.live.publisher import publish_live_status
from labrig.sessions.pipeline.context import BenchRequiredError, RunContext
from labrig.sessions.pipeline.estimates import scale_steps
from labrig.sessions.pipeline.lifecycle import record_run
from labrig.sessions.pipeline.models import ModelCache
from labrig.sessions.pipeline.phases.audit import AuditGeneratePhase
from labrig.sessions.pipeline.phases.base import MOCK_BENCH_COSTS, REAL_BENCH_COSTS, Phase
from labrig.sessions.pipeline.phases.capture import CapturePhase
from labrig.sessions.pipeline.phases.check import CheckPhase, SceneCheckPhase
from labrig.sessions.pipeline.phases.classify import ClassifyPhase
from labrig.sessions.pipeline.phases.fit import FitPhase
from labrig.sessions.pipeline.phases.generate import GeneratePhase
from labrig.sessions.pipeline.phases.imported import ImportedClassifyPhase, ImportedFitPhase, ImportedGeneratePhase
from labrig.sessions.pipeline.phases.replay import ReplayClassifyPhase, ReplayGeneratePhase
from labrig.sessions.pipeline.phases.report import ReportPhase
from labrig.sessions.pipeline.phases.sample import SamplePhase
from labrig.sessions.plan.audit_protocol import AuditProtocol
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.scoring.metrics import load_extra_metrics
from labrig.sessions.storage.audit_records import AUDIT_JOB_KEY, get_audit_job
from labrig.sessions.storage.events import PhaseEndEvent, PhaseStartEvent
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.store import SessionStore

BENCH_PHASES = (
    CheckPhase(),
    SamplePhase(),
    FitPhase(),
    GeneratePhase(),
    CapturePhase(),
    ClassifyPhase(),
    ReportPhase(),
)
IMPORT_PHASES = (ImportedFitPhase(), ImportedGeneratePhase(), ImportedClassifyPhase(), ReportPhase())
REPLAY_PHASES = (CheckPhase(), ReplayGeneratePhase(), CapturePhase(), ReplayClassifyPhase(), ReportPhase())
SCENE_PHASES = (SceneCheckPhase(), SamplePhase(), FitPhase())  # An audit's scene, which has no `true_label`.
PHASE_NAMES = tuple(phase.name for phase in BENCH_PHASES)


def select_phases(until: str | None, phases: Sequence[Phase] = BENCH_PHASES) -> list[Phase]:
    """Return `phases` up to and including the one named `until`."""
    if (last_name := (until or PHASE_NAMES[-1]).lower()) not in PHASE_NAMES:
        raise InputError(f"until: there is no phase {until!r}. Use one of: {', '.join(PHASE_NAMES)}.")
    names = PHASE_NAMES[: PHASE_NAMES.index(last_name) + 1]
    return [phase for phase in phases if phase.name in names]


def get_session_phases(metadata: SessionMetadata) -> Sequence[Phase]:
    if metadata.kind == "import":
        return IMPORT_PHASES
    if AUDIT_JOB_KEY in metadata.job:
        if metadata.plan["true_label"] is None:
            return SCENE_PHASES
        generate_phase = AuditGeneratePhase(AuditProtocol(**get_audit_job(metadata).protocol))
        return (*SCENE_PHASES, generate_phase, CapturePhase(), ClassifyPhase(), ReportPhase())
    return REPLAY_PHASES if metadata.condition and metadata.job else BENCH_PHASES


def estimate_phases(phases: Sequence[Phase], components: PlanComponents, is_mock: bool) -> list[Step]:
    costs = MOCK_BENCH_COSTS if is_mock else REAL_BENCH_COSTS
    return [
        replace(step, phase=phase.name)
        for phase in phases
        for step in phase.estimate(components, costs)
        if step.seconds
    ]


def load_models(models: ModelCache, components: PlanComponents, phases: Sequence[Phase]) -> None:
    """Load what `phases` need, so that a missing model or metric stops the run before its first capture."""
    load_extra_metrics(components.plan.metrics)
    if any(isinstance(phase, GeneratePhase) for phase in phases):
        models.load_for_attacks(components)
    elif any(isinstance(phase, ClassifyPhase) for phase in phases):
        models.get_victims(components.victim_names)
    elif not any(isinstance(phase, SceneCheckPhase) for phase in phases):
        models.load_for_check(components.plan)


def run_phases(
    store: SessionStore,
    components: PlanComponents,
    models: ModelCache,
    rig: Rig | None,
    phases: Sequence[Phase],
    progress: Progress,
) -> None:
    plan = components.plan
    models.pin_weights(store)
    controller = CaptureController(rig, store, (plan.pattern_size,) * 2, plan.seed) if rig else None
    with (
        publish_live_status(store, progress, controller.stream if controller else None) as progress,
        record_run(store, controller) as outcome,
        models.backend.disable_tf32(),
    ):
        run = RunContext(store, components, models, progress, controller)
        progress.start(scale_steps(estimate_phases(phases, components, is_mock=bool(rig and rig.bench)), models))
        try:
            for phase in phases:
                _run_phase(run, phase)
            outcome.status = "complete" if any(isinstance(phase, ReportPhase) for phase in phases) else "paused"
        except BenchRequiredError:
            outcome.status = "needs the bench"


def _run_phase(run: RunContext, phase: Phase) -> None:
    run.store.log_event(PhaseStartEvent(phase=phase.name))
    phase.run(run)
    run.store.log_event(PhaseEndEvent(phase=phase.name))
    if isinstance(phase, GeneratePhase):
        run.progress.show_records([pattern.record for pattern in run.patterns])
    run.progress.finish_phase(phase.name)
