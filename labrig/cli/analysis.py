"""Commands that need no bench."""

from pathlib import Path
from typing import Annotated

import typer

import labrig
from labrig.cli import options
lazy from labrig.cli.display import print_outcome, print_table, print_text
lazy from labrig.cli.progress import ProgressBars
lazy from labrig.sessions.plan.loading import set_table_values
lazy from labrig.sessions.reporting.tables import create_evaluation_tables
lazy from labrig.sessions.storage.events import NoteEvent
lazy from labrig.sessions.workflows.fetch import fetch_weights


def write_report(directories: options.SessionDirectories, output_directory: options.OutputDirectory = None) -> None:
    """Pool sessions into tables and curves: HTML, CSV, LaTeX and PDF."""
    report_directory, tables = labrig.report(directories, output_directory)
    for table in tables:
        print_table(table)
    print_text(f"Report: {report_directory / 'report.html'}")


def evaluate_session(
    directory: options.SessionDirectory,
    classifiers: options.Classifiers = None,
    defences: Annotated[
        str, typer.Option(help="From jpeg:75, blur:1, bits:4, diffpure:0.15@MODEL, module:Class.")
    ] = "",
    metrics: options.Metrics = None,
    lpips: Annotated[bool, typer.Option("--lpips", help="Measure LPIPS on VGG-16 too.")] = False,
    vlm: Annotated[str | None, typer.Option(help="A Hugging Face vision-language model.")] = None,
    print_poses: Annotated[str | None, typer.Option(help="Photograph crafted images on the mock bench here.")] = None,
    name: Annotated[str | None, typer.Option(help="The evaluation's name.")] = None,
    device: options.Device = "auto",
) -> None:
    """Score stored frames on other classifiers, or under defences."""
    with ProgressBars() as progress:
        results = labrig.evaluate(
            directory,
            classifiers or (),
            defences=defences,
            metrics=metrics or (),
            lpips=lpips,
            vlm=vlm,
            print_poses=print_poses,
            name=name,
            device=device,
            progress=progress,
        )
    for table in create_evaluation_tables(labrig.open_session(directory).metadata, results):
        print_table(table)


def craft_images(
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or directories of them.")],
    target: Annotated[str, typer.Option(help="A class index or name. Several are assigned to the images in turn.")],
    output_directory: options.OutputDirectory = None,
    method: Annotated[str | None, typer.Option(help="An image method. Default: the plan's first.")] = None,
    exemplars: options.Exemplars = None,
    plan_path: options.PlanPath = None,
    preset: options.Preset = None,
    device: options.Device = "auto",
) -> None:
    """Craft adversarial versions of image files, and write them for printing."""
    plan = labrig.load_plan(plan_path, preset=preset, methods=method)
    if exemplars:
        plan = set_table_values(plan, "exemplars", str(exemplars))
    with ProgressBars() as progress:
        session = labrig.craft(
            images, target, output_directory, method=method, plan=plan, device=device, progress=progress
        )
    print_outcome(session)
    print_text(f"To print at 10 cm: {session.path / 'crafted'}")


def import_frames(
    directory: Annotated[Path, typer.Argument(help="The authors' layout, or projected/ beside captured/.")],
    output_directory: options.OutputDirectory = None,
    setup: Annotated[str | None, typer.Option(help="The object to import, if there are several.")] = None,
    plan_path: options.PlanPath = None,
    preset: options.Preset = None,
    methods: options.Methods = None,
    targets: options.Targets = None,
    bit_depth: Annotated[int | None, typer.Option(help="The camera's, for 16-bit files. Default: inferred.")] = None,
    stretch: Annotated[bool, typer.Option("--stretch", help="Accept patterns that are not square.")] = False,
) -> None:
    """Create a session from frames that were captured without labrig."""
    plan = labrig.load_plan(plan_path, preset=preset, methods=methods, targets=targets)
    session = labrig.import_folder(
        directory, output_directory, plan=plan, setup=setup, bit_depth=bit_depth, stretch=stretch
    )
    for note in session.store.index.get_events(NoteEvent):
        print(note.text)
    print(f"Imported {len(session.frames)} frames into {session.path}. Next: `labrig compute` or `labrig evaluate`.")


def fetch_models(plan_path: options.PlanPath = None, classifiers: options.Classifiers = None) -> None:
    """Download a plan's weights, and those of --classifiers, for a bench with no network."""
    plan = labrig.load_plan(plan_path)
    extra_victims = labrig.load_plan(victims=classifiers).victims
    for name in fetch_weights(labrig.load_plan(plan, victims=plan.victims + extra_victims)):
        print(f"ready: {name}")
