"""Commands for the operator at the bench."""

import threading
from functools import partial
from pathlib import Path
from typing import Annotated
lazy from importlib.resources import files

import typer

import labrig
from labrig.cli import options
from labrig.core.shell import quote_argument
lazy from labrig.cli.display import print_outcome, print_table, print_text
lazy from labrig.cli.progress import ProgressBars
lazy from labrig.core.images import encode_image
lazy from labrig.core.pose_parsing import load_poses
lazy from labrig.core.settings import parse_comma_list
lazy from labrig.drivers import discovery
lazy from labrig.drivers.base import Clock
lazy from labrig.drivers.emulators.bench import start_emulated_bench
lazy from labrig.drivers.rig.rig import Rig, create_mock_bench
lazy from labrig.sessions.acquisition.check import check_rig_standalone
lazy from labrig.sessions.acquisition.preview import run_preview
lazy from labrig.sessions.pipeline.models import ModelCache, resolve_class_names
lazy from labrig.sessions.pipeline.phases.check import check_recognition
lazy from labrig.sessions.reporting.tables import Table
lazy from labrig.victims.names import expand_victim_sets

TEMPLATE_NAMES = ("rig.toml", "plan.toml")


def run_sweep(
    pattern_directory: Annotated[Path, typer.Argument(metavar="PATTERN_DIR", help="A directory of images.")],
    rig_path: options.RigPath = None,
    mock: options.Mock = False,
    scene: options.Scene = None,
    output_directory: options.OutputDirectory = None,
    poses: options.Poses = "paper",
    full_resolution: Annotated[bool, typer.Option("--full-resolution", help="Keep whole camera frames too.")] = False,
    watch: options.Watch = False,
) -> None:
    """Capture any patterns at any poses."""
    rig_config = options.select_rig_config(rig_path, mock, scene)
    with Rig(rig_config) as rig, ProgressBars(is_live=not rig.prompts_operator, watch=watch) as progress:
        session = labrig.sweep(
            rig, pattern_directory, poses, output_directory, full_resolution=full_resolution, progress=progress
        )
    print_outcome(session)


def list_devices() -> None:
    """List screens, cameras and serial ports."""
    for title, discover in discovery.DEVICE_LISTS.items():
        lines = [f"  {name}  {description}" for name, description in discover().items()]
        print(title, *(lines or ["  none found"]), sep="\n")


def write_templates(directory: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write a commented rig.toml and plan.toml."""
    rig_path, plan_path = paths = [directory / name for name in TEMPLATE_NAMES]
    if existing_paths := [path for path in paths if path.exists()]:
        raise labrig.InputError(f"{existing_paths[0]} exists, and was not changed. Give another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        path.write_bytes((files("labrig") / "templates" / path.name).read_bytes())
    print(f"Wrote {rig_path} and {plan_path}. Fill in the rig from `labrig devices`.")
    print(f"Then run: labrig check --rig {quote_argument(rig_path)}")


def check_rig(
    rig_path: options.RigPath = None,
    mock: options.Mock = False,
    scene: options.Scene = None,
    plan_path: options.PlanPath = None,
    poses: options.Poses = None,
    classifiers: options.Classifiers = None,
    device: options.Device = "auto",
) -> None:
    """Measure the rig through its camera, and say what to fix."""
    plan = labrig.load_plan(
        plan_path, classifiers=classifiers, poses=poses and load_poses(poses), targets="none", untargeted=True
    )
    models = ModelCache(device)
    with Rig(options.select_rig_config(rig_path, mock, scene)) as rig:
        models.load_for_check(plan)
        print_text("Checking the rig. The projector will flash, and the stage will move.")
        check_frames = partial(check_recognition, resolve_class_names(plan, models, rig), models)
        results = check_rig_standalone(rig, plan.poses, check_frames)
    rows = [[result.name, result.level, result.value] for result in results]
    advice = [f"{result.name}: {result.advice}" for result in results if result.advice]
    print_table(Table("The rig", ["check", "verdict", "measured"], rows, advice))
    raise typer.Exit(int(any(result.level == "problem" for result in results)))


def preview_camera(
    rig_path: options.RigPath = None,
    mock: options.Mock = False,
    scene: options.Scene = None,
    classifiers: options.Classifiers = "resnet18",
    seconds: Annotated[float | None, typer.Option(help="Close after this long.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write one view to this PNG, and open no window.")] = None,
) -> None:
    """Show the live camera, for aiming and focusing."""
    rig_config = options.select_rig_config(rig_path, mock, scene)
    victims = ModelCache().get_victims(expand_victim_sets(parse_comma_list(classifiers)))
    with Rig(rig_config) as rig:
        view = run_preview(rig, lambda image: [victim.describe_image(image) for victim in victims], seconds, not save)
    if save:
        save.write_bytes(encode_image(view))


def emulate_bench(
    rig_path: Annotated[Path, typer.Option("--out", help="The rig file to write.")] = Path("emulated-rig.toml"),
    scene: options.Scene = None,
) -> None:
    """Serve an emulated bench for the real drivers, until Ctrl-C."""
    if rig_path.exists():
        raise labrig.InputError(f"{rig_path} exists, and was not changed. Remove it, or give another --out.")
    with start_emulated_bench(create_mock_bench(options.select_rig_config(None, True, scene), clock=Clock())) as bench:
        rig_path.write_text(bench.rig_toml, encoding="utf-8")
        print(f"The bench is running. In another terminal: labrig check --rig {quote_argument(rig_path)}", flush=True)
        try:
            threading.Event().wait()
        finally:
            rig_path.unlink(missing_ok=True)
