"""Runs one plan on several objects, several times each, and pools the sessions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labrig.core.errors import InputError
from labrig.core.files import write_atomically
from labrig.core.progress import Progress
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.plan.loading import PlanSource, load_plan
from labrig.sessions.plan.model import Plan
from labrig.sessions.reporting.tables import Table
from labrig.sessions.session import Session
from labrig.sessions.workflows.benches import Bench, BenchObject, BenchSource
from labrig.sessions.workflows.campaign import (
    SESSIONS_DIRECTORY,
    CampaignRunner,
    ComputeOptions,
    has_finished_phase,
    has_session,
    open_campaign,
)
from labrig.sessions.workflows.report import render_report
from labrig.sessions.workflows.run_session import run_session

MAX_REPEAT_COUNT = 100


@dataclass(frozen=True)
class Study:
    path: Path
    sessions: list[Session]
    tables: list[Table]  # Empty while sessions are `pending`.
    pending: list[Path]  # The sessions that `later` has left to compute.


def run_study(
    rig: BenchSource,
    plan: PlanSource = None,
    out: Path | str | None = None,
    *,
    objects: Any,
    repeats: int = 1,
    device: str = "auto",
    slurm: bool = False,
    sbatch: Sequence[str] = (),
    later: bool = False,
    progress: Progress | None = None,
) -> Study:
    """Run a session for each object and repeat, and write the pooled report. The same call continues a study.

    Repeat n has the plan's seed plus n - 1. On the mock bench, each object is a scene.
    """
    if not 1 <= repeats <= MAX_REPEAT_COUNT:
        raise InputError(f"repeats: {repeats} is not from 1 to {MAX_REPEAT_COUNT}.")
    options = ComputeOptions(device=device, slurm=slurm, sbatch=sbatch, later=later, progress=progress or Progress())
    loaded_plan = load_plan(plan)
    with Bench(rig) as bench:
        bench_objects = bench.create_objects(objects)
        if loaded_plan.true_label is not None and len(bench_objects) > 1:
            raise InputError("true_label: it would apply to every object of the study. Remove it from the plan.")
        plan_values = {key: value for key, value in loaded_plan.get_explicit_values().items() if value != {}}
        with open_campaign(out, "study", {"plan": plan_values, "rig": bench.get_fixed_settings()}) as directory:
            runner = CampaignRunner(directory, bench, _get_named_code(loaded_plan), options)
            directories: list[Path] = []

            def create_sessions(bench_object: BenchObject) -> list[Path]:
                created = [_sample_repeat(runner, loaded_plan, bench_object, index) for index in range(repeats)]
                directories.extend(created)
                return created

            pending = runner.run_objects(bench_objects, create_sessions)
            tables = [] if pending else _write_report(directories, directory)
    return Study(directory, list(map(Session, directories)), tables, pending)


def _sample_repeat(runner: CampaignRunner, plan: Plan, bench_object: BenchObject, repeat_index: int) -> Path:
    directory, options = (
        runner.directory / SESSIONS_DIRECTORY / f"{bench_object.slug}-{repeat_index + 1}",
        runner.options,
    )
    if not has_session(directory):
        options.progress.show_message(f"Session {directory}")
        repeat_plan = load_plan(plan, name=bench_object.name, seed=plan.seed + repeat_index)
        with runner.bench.open_rig(bench_object) as rig:
            run_session(
                rig, repeat_plan, directory, until="sample", device=options.local_device, progress=options.progress
            )
    elif not has_finished_phase(directory, "sample"):
        runner.resume_session(directory, bench_object, until="sample")
    runner.require_new_scene(directory, bench_object)
    return directory


def _get_named_code(plan: Plan) -> list[str]:
    """Return every name in `plan` that a stored session needs trust for."""
    components = PlanComponents(plan)
    return [
        *(*plan.methods, *plan.metrics, *plan.substitutes, *components.victim_names),
        *components.factory_references.values(),
        *(model.name for model in components.auxiliary_models.values()),
    ]


def _write_report(session_directories: Sequence[Path], directory: Path) -> list[Table]:
    files, tables = render_report(session_directories)
    for name, data in files.items():
        write_atomically(directory / name, data)
    return tables
