"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from labrig.core.errors import InputError
lazy from labrig.drivers.rig.config import RigConfig, create_mock_config, load_rig_config

SessionDirectory = Annotated[Path, Argument(metavar="DIR", help="A session directory.")]
SessionDirectories = Annotated[list[Path], Argument(metavar="DIR...", help="Session directories.")]
RigPath = Annotated[Path | None, Option("--rig", help="A rig file; see `labrig init`.")]
Mock = Annotated[bool, Option("--mock", help="Use the simulated bench.")]
Scene = Annotated[str | None, Option(help="tennis, soccer, golf, a scan's name, a mesh file, or a photograph.")]
OutputDirectory = Annotated[Path | None, Option("--out", help="A new directory. Default: runs/<date>-<name>.")]
CampaignDirectory = Annotated[Path | None, Option("--out", help="A new directory, or one to continue.")]
Slurm = Annotated[bool, Option("--slurm", help="Submit one Slurm job for each session.")]
Sbatch = Annotated[list[str] | None, Option(help="An sbatch option, as KEY=VALUE. Repeatable.")]
PlanPath = Annotated[Path | None, Option("--plan", help="A plan file.")]
Preset = Annotated[str | None, Option(help="smoke, quick (the default) or paper.")]
Methods = Annotated[str | None, Option(help="Names from docs/plans.md, or module:Class; separated by commas.")]
Metrics = Annotated[str | None, Option(help="Extra columns: psnr, lpips (VGG), lpips_alex, or module:function.")]
Targets = Annotated[str | None, Option(help="Class indices or names, such as 7,zebra; or none.")]
Classifiers = Annotated[str | None, Option(help="Names or sets, such as resnet18,capaa-unseen.")]
Poses = Annotated[
    str | None, Option(help="Such as -30:30:5 or 0,15,0/5 (angle/zoom/distance), `paper`, or a CSV file.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Until = Annotated[str | None, Option(help="Stop after check, sample, fit, generate, capture or classify.")]
Watch = Annotated[bool, Option("--watch", help="Serve a live page on this machine while it runs.")]
Exemplars = Annotated[Path | None, Option(help="Images of the targets, for methods that craft images.")]
Trust = Annotated[list[str] | None, Option(help="A module:Name or local model that the session may use. Repeatable.")]


def require_one_bench(rig_path: Path | None, is_mock: bool) -> None:
    if bool(rig_path) == is_mock:
        raise InputError("Give either --rig RIG.toml for your bench (`labrig init` writes one) or --mock.")


def select_rig_config(rig_path: Path | None, is_mock: bool, scene: str | None) -> RigConfig:
    require_one_bench(rig_path, is_mock)
    if rig_path and scene:
        raise InputError("--scene goes with --mock. In a rig file, set scene under [mock].")
    return load_rig_config(rig_path) if rig_path else create_mock_config(scene or "tennis")
