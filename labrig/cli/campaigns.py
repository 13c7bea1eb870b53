"""Commands that run several sessions in one resumable directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import labrig
from labrig.cli import options
lazy from labrig.cli.display import print_table, print_text
lazy from labrig.cli.progress import ProgressBars
lazy from labrig.core.shell import quote_argument
lazy from labrig.drivers.rig.config import RigConfig
lazy from labrig.sessions.reporting.audit import create_ranking_table
lazy from labrig.sessions.workflows.harden import AUDIT_DIRECTORY
lazy from labrig.sessions.workflows.pgd_training import harden_on_images
lazy from labrig.victims.adversarial_training import PgdTrainingSettings

PGD_STEP_COUNT, PGD_LEARNING_RATE = 5, 2e-5
Labels = Annotated[str | None, typer.Option(help="Each object's class, in order. Default: from its name.")]
AuditPreset = Annotated[str | None, typer.Option(help="The audit's protocol: standard (the default) or smoke.")]
Later = Annotated[bool, typer.Option("--later", help="Stop after sampling, for `labrig compute` elsewhere.")]


def run_study(
    objects: Annotated[str, typer.Option(help="Names, separated by commas. On the mock bench, scenes.")],
    plan_path: Annotated[Path | None, typer.Argument(metavar="[PLAN.toml]", help="A plan file.")] = None,
    repeats: Annotated[int, typer.Option(help="Sessions for each object.")] = 1,
    rig_path: options.RigPath = None,
    mock: options.Mock = False,
    output_directory: options.CampaignDirectory = None,
    preset: options.Preset = None,
    methods: options.Methods = None,
    targets: options.Targets = None,
    classifiers: options.Classifiers = None,
    device: options.Device = "auto",
    slurm: options.Slurm = False,
    sbatch: options.Sbatch = None,
    later: Later = False,
    watch: options.Watch = False,
) -> None:
    """Run a plan on several objects, several times each, and pool the sessions."""
    plan = labrig.load_plan(plan_path, preset=preset, methods=methods, targets=targets, classifiers=classifiers)
    config = options.select_rig_config(rig_path, mock, None)
    with _create_progress(config, watch) as progress:
        study = labrig.run_study(
            config,
            plan,
            output_directory,
            objects=objects,
            repeats=repeats,
            device=device,
            slurm=slurm,
            sbatch=sbatch or (),
            later=later,
            progress=progress,
        )
    for table in study.tables:
        print_table(table)
    _print_next_step(study.path, study.pending)


def audit_models(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Classifiers, detectors, or sets of them.")],
    rig_path: options.RigPath = None,
    mock: options.Mock = False,
    objects: Annotated[
        list[str] | None,
        typer.Option("--objects", "--scene", help="Names, separated by commas. On the mock bench, scenes."),
    ] = None,
    labels: Labels = None,
    output_directory: options.CampaignDirectory = None,
    preset: AuditPreset = None,
    poses: options.Poses = None,
    device: options.Device = "auto",
    slurm: options.Slurm = False,
    sbatch: options.Sbatch = None,
    later: Later = False,
    watch: options.Watch = False,
) -> None:
    """Find the least projected light that breaks each model, and rank them."""
    config = options.select_rig_config(rig_path, mock, None)
    with _create_progress(config, watch) as progress:
        result = labrig.audit(
            ",".join(models),
            config,
            output_directory,
            objects=",".join(objects or ()),
            labels=labels,
            preset=preset,
            poses=poses,
            device=device,
            slurm=slurm,
            sbatch=sbatch or (),
            later=later,
            progress=progress,
        )
    if result.ranking:
        print_table(create_ranking_table(result.ranking))
    _print_next_step(result.path, result.pending)


def harden_classifier(
    directories: Annotated[
        list[Path], typer.Argument(metavar="SESSION...", help="Sessions, audits or studies; or one image directory.")
    ],
    classifier: Annotated[str, typer.Option(help="The classifier to start from.")],
    output_path: Annotated[
        Path | None, typer.Option("--out", help="A directory; or, for PGD on images, a .safetensors file.")
    ] = None,
    images: Annotated[Path | None, typer.Option(help="Clean images, in a subdirectory for each class.")] = None,
    labels: Labels = None,
    rig_path: options.RigPath = None,
    audit_objects: Annotated[str | None, typer.Option(help="The objects to audit. Default: all.")] = None,
    preset: AuditPreset = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps; for PGD, steps of each attack.")] = None,
    rate: Annotated[float | None, typer.Option(min=0, help="Adam's learning rate.")] = None,
    epochs: Annotated[int, typer.Option(min=1, help="For PGD on images.")] = 5,
    epsilon: Annotated[float, typer.Option(min=0, max=255, help="For PGD on images: its radius in levels.")] = 16,
    device: options.Device = "auto",
    trust: options.Trust = None,
    watch: options.Watch = False,
) -> None:
    """Fine-tune a classifier against projected light, and audit it before and after."""
    if output_path and output_path.suffix == ".safetensors":
        if len(directories) > 1 or (directories[0] / "session.json").exists():
            raise labrig.InputError("--out: hardening on sessions writes a directory. Name one, with no .safetensors.")
        settings = PgdTrainingSettings(epochs, epsilon, steps or PGD_STEP_COUNT, rate or PGD_LEARNING_RATE)
        _train_against_pgd(directories[0], classifier, output_path, settings, device)
        return
    schedule = {name: value for name, value in {"steps": steps, "rate": rate}.items() if value is not None}
    with ProgressBars(is_live=False, watch=watch) as progress:
        result = labrig.harden(
            directories,
            classifier,
            output_path,
            images=images,
            labels=labels,
            rig=rig_path,
            audit_objects=audit_objects,
            preset=preset,
            device=device,
            trust=trust or (),
            progress=progress,
            **schedule,  # type: ignore[arg-type]
        )
    print_table(create_ranking_table([result.before, result.after], result.notes))
    print_text(f"Use it as: --classifiers {quote_argument(result.name)}")
    _print_next_step(result.path / AUDIT_DIRECTORY, ())


def _train_against_pgd(
    directory: Path, classifier: str, output_path: Path, settings: PgdTrainingSettings, device: str
) -> None:
    with ProgressBars() as progress:
        losses = harden_on_images(directory, classifier, output_path, settings, device, progress)
    print(f"Adversarial loss: {losses[0]:.2f} in the first batch, {losses[-1]:.2f} in the last.")
    print(f"Use it as: --classifiers {classifier.partition('@')[0]}@{output_path}")
    print(
        "This trained against changes of pixels, and not against light. Only `labrig audit` shows what it withstands."
    )


def _create_progress(config: RigConfig, watch: bool) -> ProgressBars:
    """Live bars would overwrite the prompts to change the object."""
    return ProgressBars(is_live=config.is_all_mock, watch=watch)


def _print_next_step(directory: Path, pending: Sequence[Path]) -> None:
    if pending:
        print_text(f"Paused. On any machine: labrig compute {' '.join(map(quote_argument, pending))}")
        print_text(f"Then repeat this command, with --out {quote_argument(directory)}")
    else:
        print_text(f"Report: {directory / 'report.html'}")
