"""The command line. Its imports are lazy, so that `--help` is fast."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated
lazy from importlib.metadata import version

import typer

from labrig.cli import analysis, bench, campaigns, sessions
from labrig.core.errors import DeviceError, InputError
lazy from labrig.drivers.rig.scrubbing import scrub_text
lazy from labrig.runtime.allocator import retain_freed_memory

EXIT_FAULT, EXIT_BAD_INPUT = 1, 2
# libgomp's default of 300,000 spins for milliseconds, on the core that a preempted thread needs in order to finish.
OPENMP_SPIN_COUNT = 3000
COMMANDS: dict[str, Callable[..., None]] = {
    "run-session": sessions.run_session,
    "run-study": campaigns.run_study,
    "audit": campaigns.audit_models,
    "harden": campaigns.harden_classifier,
    "resume": sessions.resume_session,
    "replay": sessions.replay_session,
    "compute": sessions.compute_sessions,
    "extend": sessions.extend_session,
    "verify": sessions.verify_session,
    "watch": sessions.watch_session,
    "sweep": bench.run_sweep,
    "devices": bench.list_devices,
    "init": bench.write_templates,
    "check": bench.check_rig,
    "preview": bench.preview_camera,
    "emulate": bench.emulate_bench,
    "report": analysis.write_report,
    "evaluate": analysis.evaluate_session,
    "craft": analysis.craft_images,
    "import": analysis.import_frames,
    "fetch": analysis.fetch_models,
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, command in COMMANDS.items():
    app.command(name)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(version("labrig"))
        raise typer.Exit


@app.callback()
def _configure_process(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Test image models against projected light. Start with: labrig run-session --mock"""
    retain_freed_memory()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the stage halts and the projector goes black.
    for variable in ("HF_HUB_VERBOSITY", "TRANSFORMERS_VERBOSITY", "DIFFUSERS_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    if "OMP_WAIT_POLICY" not in os.environ:  # libgomp reads both variables when torch loads.
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # Not every console can encode Δ.
    try:
        app(prog_name="labrig")
    except (InputError, DeviceError, OSError) as error:
        print(scrub_text(f"Error: {error}"), *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAULT)
