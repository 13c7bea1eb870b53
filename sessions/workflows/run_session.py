"""Starts a session."""

from pathlib import Path

from labrig.core.progress import Progress, Step
from labrig.drivers.rig.config import RigConfig
from labrig.drivers.rig.rig import Rig, create_mock_bench
from labrig.sessions.acquisition.rig_metadata import describe_rig
from labrig.sessions.pipeline.estimates import scale_steps
from labrig.sessions.pipeline.inputs import copy_plan_inputs, load_components
from labrig.sessions.pipeline.models import ModelCache, resolve_class_names
from labrig.sessions.pipeline.runner import estimate_phases, load_models, run_phases, select_phases
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.plan.loading import PlanSource, load_plan
from labrig.sessions.plan.model import Plan
from labrig.sessions.plan.trust import TrustPolicy
from labrig.sessions.scoring.metrics import load_extra_metrics
from labrig.sessions.session import Session
from labrig.sessions.storage.directory import create_session, resolve_output_directory
from labrig.sessions.storage.inputs import save_mock_scene
from labrig.sessions.storage.store import SessionStore
from labrig.victims.labels import find_class, get_imagenet_labels
from labrig.victims.names import parse_victim_name


def run_session(
    rig: Rig,
    plan: PlanSource = None,
    out: Path | str | None = None,
    *,
    until: str | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Session:
    """Run a plan on a rig, in a new session directory."""
    loaded_plan, phases = load_plan(plan), select_phases(until)
    metadata = describe_rig(rig, "session", loaded_plan.name)
    directory = resolve_output_directory(out, metadata.name)
    metadata.subject = metadata.subject or directory.resolve().name
    rig.check_poses(loaded_plan.all_poses)
    models = ModelCache(device, loaded_plan.precision)
    loaded_plan = resolve_class_names(loaded_plan, models, rig)
    load_models(models, PlanComponents(loaded_plan), phases)
    metadata.plan = loaded_plan.model_dump(mode="json")

    def copy_inputs(store: SessionStore) -> None:
        if rig.bench:
            save_mock_scene(store, rig.bench.asset)
        copy_plan_inputs(store, loaded_plan, models.get_labels(loaded_plan))

    with create_session(directory, metadata, copy_inputs) as store:
        run_phases(store, load_components(store, TrustPolicy()), models, rig, phases, progress or Progress())
    return Session(directory)


def estimate_session(plan: Plan, rig_config: RigConfig, until: str | None, device: str = "auto") -> list[Step]:
    """Return the steps of a dry run, and validate what can be validated without devices or weights."""
    name = parse_victim_name(plan.classifiers[0])
    if name.source in ("timm", "torchvision") and name.is_published and "targets" in plan.model_fields_set:
        for target in plan.targets:
            find_class(target, get_imagenet_labels())
    load_extra_metrics(plan.metrics)
    if rig_config.has_mock_camera:
        create_mock_bench(rig_config)
    steps = estimate_phases(select_phases(until), PlanComponents(plan), rig_config.has_mock_camera)
    return scale_steps(steps, ModelCache(device, plan.precision), min_run_s=0)
