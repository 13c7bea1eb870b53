"""The programs, names and commands that the manual of labrig 0.1.0 shows must keep working."""

import inspect
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import labrig
from labrig.cli import app

PROGRAMS = Path(__file__).parent / "programs"
# Positional parameters, then keyword parameters.
SIGNATURES = {
    "sweep": ("rig patterns poses out", "on_frame full_resolution"),
    "mock_rig": ("scene", ""),
    "run_session": ("rig plan out", "until device"),
    "resume": ("folder rig", "until device trust"),
    "compute": ("folder", "device trust"),
    "extend": ("folder rig", "methods targets poses exemplars trust"),
    "import_folder": ("folder out", "plan setup"),
    "craft": ("images target out", "plan device"),
    "evaluate": ("folder classifiers", "defences lpips vlm print_poses name device"),
    "report": ("folders out", ""),
    "open_session": ("folder", ""),
    "Pose": ("angle_deg zoom_mm distance_mm", ""),
}
COMMANDS = [
    "run-session --mock --scene tennis --preset smoke --dry-run --methods capaa --targets zebra --device cpu",
    "run-session plan.toml --rig rig.toml --out runs/teddy --until sample",
    "init",
    "devices",
    "emulate",
    "preview --rig rig.toml",
    "check --rig rig.toml",
    "sweep patterns --mock --poses poses.csv",
    "resume DIR --rig rig.toml --trust my_net:Net",
    "verify DIR",
    "extend DIR --methods spaa --targets goldfish --poses -45,45 --later",
    "compute runs/a runs/b --slurm --sbatch partition=gpu --sbatch time=60 --device cpu",
    "fetch --plan plan.toml",
    "report runs/teddy runs/mug --out runs/paper",
    "evaluate DIR --classifiers capaa-unseen,resnet50 --lpips --defences jpeg:75 --vlm MODEL --print-poses 0:45:15",
    "harden my-images --classifier resnet50 --out hard.safetensors --epochs 5 --epsilon 16",
    "craft photo.jpg more-photos/ --target zebra --out runs/crafted --exemplars zebras/ --plan plan.toml",
    "import FOLDER --out DIR --methods capaa --targets zebra --setup NAME",
]


@pytest.mark.parametrize("script_name", ["try_sweep.py", "try_driver.py", "try_classifier.py"])
def test_program_runs(tmp_path, script_name):
    directory = shutil.copytree(PROGRAMS, tmp_path / "programs")
    process = subprocess.run([sys.executable, script_name], cwd=directory, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_keep_their_names_and_positions(name):
    positional_names, keyword_names = (names.split() for names in SIGNATURES[name])
    parameters = list(inspect.signature(getattr(labrig, name)).parameters)
    assert parameters[: len(positional_names)] == positional_names
    assert set(keyword_names) <= set(parameters)


@pytest.mark.parametrize("command_line", COMMANDS)
def test_command_line_parses(command_line):
    name, *arguments = shlex.split(command_line)
    context = typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert context.args == []


def test_every_plan_key_is_accepted():
    plan = labrig.load_plan(Path(__file__).parent / "format-1-complete/plan.toml")
    assert (plan.pcnet.warp_from, plan.capaa.d_thr, plan.anypose.rounds) == ("mask", (2,), 1)
