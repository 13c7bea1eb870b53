"""Commands that run sessions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import labrig
from labrig.cli import options
lazy from labrig.cli.display import print_outcome, print_table, print_text
lazy from labrig.cli.progress import ProgressBars
lazy from labrig.core.progress import Step, format_duration
lazy from labrig.core.settings import parse_comma_list
lazy from labrig.drivers.rig.rig import Rig
lazy from labrig.sessions.live.server import WatchServer
lazy from labrig.sessions.reporting.tables import Table
lazy from labrig.sessions.storage.directory import resolve_output_directory
lazy from labrig.sessions.workflows.run_session import estimate_session
lazy from labrig.sessions.workflows.slurm import compute_on_slurm


def run_session(
    plan_path: Annotated[Path | None, typer.Argument(metavar="[PLAN.toml]", help="A plan file.")] = None,
    rig_path: options.RigPath = None,
    mock: options.Mock = False,
    scene: options.Scene = None,
    output_directory: options.OutputDirectory = None,
    preset: options.Preset = None,
    methods: options.Methods = None,
    targets: options.Targets = None,
    classifiers: options.Classifiers = None,
    metrics: options.Metrics = None,
    seed: int | None = None,
    device: options.Device = "auto",
    until: options.Until = None,
    watch: options.Watch = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the steps, frames, disk and time.")] = False,
) -> None:
    """Check the rig, sample, fit, attack, capture and report."""
    plan = labrig.load_plan(
        plan_path, preset=preset, methods=methods, targets=targets, classifiers=classifiers, metrics=metrics, seed=seed
    )
    rig_config = options.select_rig_config(rig_path, mock, scene)
    resolve_output_directory(output_directory)  # Fails before any device is opened.
    if dry_run:
        _print_estimate(plan.preset, estimate_session(plan, rig_config, until, device))
        return
    with Rig(rig_config) as rig, ProgressBars(is_live=not rig.prompts_operator, watch=watch) as progress:
        session = labrig.run_session(rig, plan, output_directory, until=until, device=device, progress=progress)
    print_outcome(session)


def resume_session(
    directory: options.SessionDirectory,
    rig_path: options.RigPath = None,
    device: options.Device = "auto",
    until: options.Until = None,
    trust: options.Trust = None,
    watch: options.Watch = False,
    condition: Annotated[
        str | None, typer.Option(help="Calibrate and attack again, as a new condition of this name.")
    ] = None,
) -> None:
    """Continue a session, and redo whatever is damaged."""
    with ProgressBars(is_live=not labrig.open_session(directory).metadata.asks_operator, watch=watch) as progress:
        session = labrig.resume(
            directory, rig_path, condition=condition, until=until, device=device, trust=trust or (), progress=progress
        )
    print_outcome(session)


def replay_session(
    directory: options.SessionDirectory,
    condition: Annotated[str, typer.Option(help="A name for the bench's present state, such as lights-on.")],
    rig_path: options.RigPath = None,
    mock: Annotated[bool, typer.Option("--mock", help="Use the session's own simulated bench.")] = False,
    device: options.Device = "auto",
    trust: options.Trust = None,
    watch: options.Watch = False,
) -> None:
    """Capture and score a session's patterns again, on the bench as it is now."""
    options.require_one_bench(rig_path, mock)
    metadata = labrig.open_session(directory).metadata
    if mock and metadata.rig and not metadata.simulated:
        raise labrig.InputError(f"--mock: {directory} was captured on a real bench. Give that bench with --rig.")
    with ProgressBars(is_live=not metadata.asks_operator, watch=watch) as progress:
        session = labrig.replay(
            directory, rig_path, condition=condition, device=device, trust=trust or (), progress=progress
        )
    print_outcome(session)


def compute_sessions(
    directories: options.SessionDirectories,
    device: options.Device = "auto",
    trust: options.Trust = None,
    slurm: options.Slurm = False,
    sbatch: options.Sbatch = None,
    logs: Annotated[Path, typer.Option(help="The directory for Slurm's logs.")] = Path("runs/slurm"),
) -> None:
    """Do all of a session's work that needs no devices."""
    if slurm:
        has_failure = False
        for update in compute_on_slurm(directories, device, trust or (), sbatch or (), logs):
            print_text(str(update))
            has_failure |= update.status == "failed"
        raise typer.Exit(int(has_failure))
    if sbatch:
        raise labrig.InputError("--sbatch goes with --slurm. Add --slurm.")
    for directory in [labrig.open_session(directory).path for directory in directories]:
        with ProgressBars() as progress:
            session = labrig.compute(directory, device=device, trust=trust or (), progress=progress)
        print_outcome(session)


def extend_session(
    directory: options.SessionDirectory,
    methods: options.Methods = None,
    targets: options.Targets = None,
    poses: options.Poses = None,
    exemplars: options.Exemplars = None,
    plan_path: Annotated[Path | None, typer.Option("--plan", help="A plan file with the new methods' tables.")] = None,
    rig_path: options.RigPath = None,
    device: options.Device = "auto",
    trust: options.Trust = None,
    watch: options.Watch = False,
    later: Annotated[bool, typer.Option("--later", help="Only change the plan, for `compute` or `resume`.")] = False,
) -> None:
    """Add methods, targets or scoring poses to a session."""
    if not (methods or targets or poses):
        raise labrig.InputError("There is nothing to add. Give --methods, --targets or --poses.")
    trust = [*(trust or ()), *parse_comma_list(methods or ())]
    labrig.extend(
        directory,
        rig_path,
        methods=methods or (),
        targets=targets or (),
        poses=poses,
        exemplars=exemplars,
        plan=plan_path,
        trust=trust,
    )
    if not later:
        resume_session(directory, rig_path, device, trust=trust, watch=watch)


def verify_session(directory: options.SessionDirectory) -> None:
    """Name each missing or altered file."""
    session = labrig.open_session(directory)
    if damage := session.verify():
        for path, error in damage.items():
            print(f"{error}: {path}")
        print("`labrig resume` redoes these, and what depended on them.")
        raise typer.Exit(1)
    print(f"Intact: {len(session.frames)} frames. Status: {session.status}.")


def watch_session(
    directory: options.SessionDirectory,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: 8650, or any free port.")] = None,
) -> None:
    """Serve a session's live page on this machine, until Ctrl-C."""
    server = WatchServer(directory, port)
    print(f"Live page: {server.url}", flush=True)
    server.serve_forever()


def _print_estimate(preset: str, steps: Sequence[Step]) -> None:
    rows = [[step.phase, step.label, str(step.frame_count or ""), format_duration(step.seconds)] for step in steps]
    print_table(Table(f"Preset {preset}", ["phase", "step", "frames", "time"], rows))
    frame_count, byte_count = sum(step.frame_count for step in steps), sum(step.byte_count for step in steps)
    duration = format_duration(sum(step.seconds for step in steps))
    print_text(f"{frame_count} frames, about {byte_count / 1e6:.0f} MB of disk, and about {duration} on this machine.")
