"""Measures the least light that breaks each of several models.

Each object is sampled once, in `scenes/`. Each model then gets a fork of that session, in `sessions/`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from labrig.attacks.least_light.attack import LeastLight
from labrig.core.errors import InputError
from labrig.core.files import write_atomically
from labrig.core.pose_parsing import load_poses
from labrig.core.progress import Progress
from labrig.sessions.acquisition.rig_metadata import describe_rig
from labrig.sessions.pipeline.inputs import load_components
from labrig.sessions.pipeline.models import ModelCache
from labrig.sessions.pipeline.runner import get_session_phases, run_phases
from labrig.sessions.plan.audit_protocol import AuditProtocol, select_protocol
from labrig.sessions.plan.loading import load_plan
from labrig.sessions.plan.trust import TrustPolicy
from labrig.sessions.reporting.audit import AuditRow, render_audit
from labrig.sessions.reporting.thresholds import load_scene_audit
from labrig.sessions.storage.audit_records import AuditJob, set_audit_job
from labrig.sessions.storage.directory import create_session
from labrig.sessions.storage.forking import fork_session
from labrig.sessions.storage.inputs import save_mock_scene
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.store import SessionStore
from labrig.sessions.workflows.benches import Bench, BenchObject, BenchSource, create_slug
from labrig.sessions.workflows.campaign import (
    SESSIONS_DIRECTORY,
    CampaignRunner,
    ComputeOptions,
    has_finished_phase,
    has_session,
    open_campaign,
)
from labrig.sessions.workflows.object_labels import ObjectLabel, find_object_label, parse_labels
from labrig.victims.labels import find_class
from labrig.victims.names import VictimNames

SCENES_DIRECTORY = "scenes"
MAX_MODEL_COUNT = 100


@dataclass(frozen=True)
class Audit:
    path: Path
    ranking: list[AuditRow]  # From the most robust model. Empty while sessions are `pending`.
    pending: list[Path]  # The sessions that `later` has left to compute.


def audit(
    models: Any,
    rig: BenchSource,
    out: Path | str | None = None,
    *,
    objects: Any = None,
    labels: Any = None,
    preset: str | None = None,
    poses: Any = None,
    device: str = "auto",
    slurm: bool = False,
    sbatch: Sequence[str] = (),
    later: bool = False,
    progress: Progress | None = None,
) -> Audit:
    """Audit `models` on `objects`, which are scenes on the mock bench. The same call continues an audit."""
    options = ComputeOptions(device=device, slurm=slurm, sbatch=sbatch, later=later, progress=progress or Progress())
    protocol = select_protocol(preset, None if poses is None else tuple(load_poses(poses)))
    model_names = TypeAdapter(VictimNames).validate_python(models)
    with Bench(rig) as bench:
        bench_objects = bench.create_objects(objects)
        given_labels = parse_labels(labels, len(bench_objects))
        bench_objects = [replace(item, label=label) for item, label in zip(bench_objects, given_labels, strict=True)]
        return run_audit(model_names, bench, bench_objects, protocol, out, options)


def run_audit(
    model_names: Sequence[str],
    bench: Bench,
    objects: Sequence[BenchObject],
    protocol: AuditProtocol,
    out: Path | str | None,
    options: ComputeOptions,
    notes: Sequence[str] = (),
) -> Audit:
    if not 1 <= len(model_names) <= MAX_MODEL_COUNT:
        raise InputError(f"models: there are {len(model_names)}. Name from 1 to {MAX_MODEL_COUNT}.")
    for name in model_names:
        _validate_model(name, objects, out, options)
    if not bench.is_mock:  # A missing download must not stop the audit at the bench.
        ModelCache(options.local_device).get_victims(protocol.substitutes)
    with open_campaign(out, "audit", {"protocol": protocol, "rig": bench.get_fixed_settings()}) as directory:
        runner = CampaignRunner(directory, bench, model_names, options)

        def create_sessions(bench_object: BenchObject) -> list[Path]:
            scene = _sample_scene(runner, bench_object, protocol)
            return [_fork_scene(runner, scene, bench_object, name, protocol) for name in model_names]

        if pending := runner.run_objects(objects, create_sessions):
            return Audit(directory, [], pending)
        paths = [_get_session_directory(directory, item, name) for name in model_names for item in objects]
        files, ranking = render_audit([load_scene_audit(SessionStore(path)) for path in paths], notes)
        for file_name, data in files.items():
            write_atomically(directory / file_name, data)
    return Audit(directory, ranking, [])


def _get_session_directory(directory: Path, bench_object: BenchObject, model_name: str) -> Path:
    return directory / SESSIONS_DIRECTORY / create_slug(model_name) / create_slug(bench_object.slug, bench_object.label)


def _validate_model(name: str, objects: Sequence[BenchObject], out: Path | str | None, options: ComputeOptions) -> None:
    """Load the model before any capture, and refuse it if it has changed since its sessions in `out` began."""
    models = ModelCache(options.local_device)
    victim = models.get_victim(name)
    for bench_object in objects:
        if bench_object.label is not None:
            find_class(bench_object.label, victim.labels, "labels")
        path = _get_session_directory(Path(out).expanduser(), bench_object, name) if out else None
        if path and path.is_dir() and (store := SessionStore(path)).index.status == "complete":
            models.pin_weights(store)


def _create_plan_values(protocol: AuditProtocol, **values: Any) -> dict[str, Any]:
    protocol_values = protocol.model_dump(include={"poses", "pattern_size", "substitutes"})
    return load_plan(protocol_values, methods=LeastLight.name, targets=(), **values).model_dump(mode="json")


def _sample_scene(runner: CampaignRunner, bench_object: BenchObject, protocol: AuditProtocol) -> SessionStore:
    directory = runner.directory / SCENES_DIRECTORY / bench_object.slug
    if not has_session(directory):
        with runner.bench.open_rig(bench_object) as rig:
            rig.check_poses(protocol.poses)
            metadata = describe_rig(rig, "session", bench_object.name)
            metadata.subject, metadata.plan = bench_object.name, _create_plan_values(protocol)
            set_audit_job(metadata, AuditJob(protocol=protocol.model_dump(mode="json")))
            copy_scene = partial(save_mock_scene, asset=rig.bench.asset) if rig.bench else lambda _: None
            runner.options.progress.show_message(f"Sampling {bench_object.name}")
            with create_session(directory, metadata, copy_scene) as store:
                components, models = load_components(store, TrustPolicy()), ModelCache(runner.options.local_device)
                run_phases(store, components, models, rig, get_session_phases(metadata), runner.options.progress)
    elif not has_finished_phase(directory, "fit"):
        runner.resume_session(directory, bench_object)
    runner.require_new_scene(directory, bench_object)
    return SessionStore(directory)


def _fork_scene(
    runner: CampaignRunner, scene: SessionStore, bench_object: BenchObject, model_name: str, protocol: AuditProtocol
) -> Path:
    if not (directory := _get_session_directory(runner.directory, bench_object, model_name)).is_dir():
        victim = ModelCache(runner.options.local_device).get_victim(model_name)
        label = find_object_label(scene, victim, bench_object.label)
        fork_session(scene, directory, partial(_assign_model, protocol, model_name, label))
    return directory


def _assign_model(protocol: AuditProtocol, model_name: str, label: ObjectLabel, metadata: SessionMetadata) -> None:
    metadata.name = f"{metadata.subject}, {model_name}"
    metadata.plan = _create_plan_values(protocol, classifiers=[model_name], true_label=label.class_index)
    job = AuditJob(protocol=protocol.model_dump(mode="json"), is_label_known=label.is_known)
    set_audit_job(metadata, job)
