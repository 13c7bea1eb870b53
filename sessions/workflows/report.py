"""Pools sessions into one report."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from labrig.core.errors import InputError
from labrig.core.files import write_atomically
from labrig.sessions.reporting.pooled import POOLED_FILES, render_pooled_report
from labrig.sessions.reporting.samples import collect_experiments
from labrig.sessions.reporting.tables import Table
from labrig.sessions.session import Session
from labrig.sessions.storage.directory import resolve_output_directory

# Each describes a difference between two sessions that makes them different experiments.
EXPERIMENT_PROPERTIES: dict[str, Callable[[Session], object]] = {
    "the camera moves in one and the object in the other": lambda session: session.metadata.moves,
    "one is simulated and the other is not": lambda session: session.metadata.simulated,
    "one is digital and the other captured": lambda session: session.metadata.kind == "craft",
}


def report(folders: Iterable[Path | str], out: Path | str | None = None) -> tuple[Path, list[Table]]:
    """Write the pooled page, CSV files, LaTeX tables and PDF figure. Return their directory, and the tables."""
    replaces_report = out and all(Path(out, name).is_file() for name in POOLED_FILES)
    directory = Path(str(out)) if replaces_report else resolve_output_directory(out, "report")
    files, tables = render_report(folders)
    for name, data in files.items():
        write_atomically(directory / name, data)
    return directory, tables


def render_report(directories: Iterable[Path | str]) -> tuple[dict[str, bytes], list[Table]]:
    sessions = [Session(path) for path in dict.fromkeys(Path(directory).resolve() for directory in directories)]
    _require_poolable(sessions)
    experiments = collect_experiments([session.store for session in sessions])
    return render_pooled_report(experiments, sessions[0].metadata.simulated)


def _require_poolable(sessions: Sequence[Session]) -> None:
    if not sessions:
        raise InputError("folders: there are none. Give at least one session directory.")
    for session in sessions:
        results = [*session.results, *(*rows for rows in session.evaluations.values())]
        if all(result.success is None for result in results):
            advice = (
                "Score it with `labrig evaluate`"
                if session.metadata.kind == "sweep"
                else "Finish it with `labrig resume`"
            )
            raise InputError(f"{session.path} has no scored results. {advice}, or leave it out.")
        for difference, get_property in EXPERIMENT_PROPERTIES.items():
            if get_property(session) != get_property(sessions[0]):
                raise InputError(
                    f"{sessions[0].path} and {session.path} cannot be pooled: {difference}. Report them separately."
                )
