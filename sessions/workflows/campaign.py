"""A campaign is a directory of sessions on several objects, which one resumable command creates and finishes."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from labrig.calibration.registration import register_frames
from labrig.core.errors import DeviceError, InputError
from labrig.core.files import write_atomically
from labrig.core.progress import Progress
from labrig.core.shell import quote_argument
from labrig.sessions.session import Session
from labrig.sessions.storage.directory import LOCK_FILE, resolve_output_directory
from labrig.sessions.storage.event_log import EVENT_LOG_FILE
from labrig.sessions.storage.events import PhaseEndEvent
from labrig.sessions.storage.metadata import MANIFEST_FILE, METADATA_FILE
from labrig.sessions.storage.store import SessionStore
from labrig.sessions.workflows.benches import Bench, BenchObject
from labrig.sessions.workflows.resume import compute, resume
from labrig.sessions.workflows.slurm import run_on_slurm, validate_slurm_options

SESSIONS_DIRECTORY, SLURM_LOG_DIRECTORY = "sessions", "slurm"

type SessionCreator = Callable[[BenchObject], list[Path]]  # Samples the object if need be, and returns its sessions.


@dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    """Where a campaign's computing runs. With `later`, it is left to `labrig compute`."""

    device: str = "auto"
    slurm: bool = False
    sbatch: Sequence[str] = ()
    later: bool = False
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        if self.sbatch and not self.slurm:
            raise InputError("--sbatch goes with --slurm. Add --slurm.")
        if self.slurm and self.later:
            raise InputError("--slurm computes now, and --later does not. Give one of them.")
        if self.slurm:
            validate_slurm_options(self.sbatch, self.device)

    @property
    def local_device(self) -> str:
        """With Slurm, `device` is the job's, which this machine may lack."""
        return "auto" if self.slurm else self.device


@contextmanager
def open_campaign(out: Path | str | None, kind: str, settings: Mapping[str, Any]) -> Iterator[Path]:
    """Create or reopen the directory, and lock it. An existing one must have the same `kind` and `settings`."""
    manifest = to_jsonable_python({"kind": kind, **settings})
    directory = Path(out).expanduser() if out else None
    if directory is None or not (directory / MANIFEST_FILE).is_file():
        directory = resolve_output_directory(out, kind)
        write_atomically(directory / MANIFEST_FILE, json.dumps(manifest, indent=1).encode())
    _require_same_manifest(directory, manifest)
    try:
        lock = FileLock(directory / LOCK_FILE, timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another labrig is writing to {directory}. Wait for it, or stop it.") from None
    with lock:
        try:
            yield directory
        except BaseException as error:
            error.add_note(f"To continue the whole {kind}, repeat the command with --out {quote_argument(directory)}")
            raise


def has_session(directory: Path) -> bool:
    """Also removes what a run left if it was killed while it created the session, before any work was logged."""
    if directory.is_dir() and not any((directory / name).exists() for name in (METADATA_FILE, EVENT_LOG_FILE)):
        shutil.rmtree(directory)
    return directory.is_dir()


def has_finished_phase(directory: Path, phase_name: str) -> bool:
    session = Session(directory)
    return PhaseEndEvent(phase=phase_name) in session.store.index.get_events(PhaseEndEvent) and not session.verify()


class CampaignRunner:
    """`trust` names the code and files that the user gave in this command."""

    def __init__(self, directory: Path, bench: Bench, trust: Sequence[str], options: ComputeOptions) -> None:
        self.directory, self.bench, self.trust, self.options = directory, bench, tuple(trust), options
        self._sampled_objects: dict[str, SessionStore] = {}

    def run_objects(self, objects: Sequence[BenchObject], create_sessions: SessionCreator) -> list[Path]:
        """Finish every object's sessions, and return those that `later` has left to compute.

        A real object cannot be put back exactly, so its sessions are finished before the next object is sampled.
        """
        unfinished: dict[Path, BenchObject] = {}
        for bench_object in objects:
            unfinished |= dict.fromkeys(create_sessions(bench_object), bench_object)
            if not (self.bench.is_mock and self.options.slurm):
                unfinished = self._finish_sessions(unfinished)
            if unfinished and not self.bench.is_mock:
                break
        return list(self._finish_sessions(unfinished))

    def resume_session(self, directory: Path, bench_object: BenchObject, until: str | None = None) -> None:
        device, progress = self.options.local_device, self.options.progress
        progress.show_message(f"Session {directory}")
        with self.bench.open_rig(bench_object) as rig:
            resume(directory, rig, until=until, device=device, trust=self.trust, progress=progress)

    def require_new_scene(self, directory: Path, bench_object: BenchObject) -> None:
        """Refuse a sampled session that shows an earlier object, which would be counted twice."""
        store = SessionStore(directory)
        for name, other_store in self._sampled_objects.items():
            if name != bench_object.name and _is_same_scene(store, other_store):
                raise InputError(
                    f"objects: the frames of {bench_object.name!r} show the same scene as those of {name!r}. Delete "
                    f"{directory}, change the object, and repeat the command."
                )
        self._sampled_objects[bench_object.name] = store

    def _finish_sessions(self, sessions: Mapping[Path, BenchObject]) -> dict[Path, BenchObject]:
        while sessions := {path: item for path, item in sessions.items() if not _is_intact_and_complete(path)}:
            if self.options.slurm:
                self._compute_on_slurm(list(sessions))
            for directory, bench_object in sessions.items():
                status = Session(directory).status
                if not ((status == "paused" and self.options.later) or (status == "complete" and self.options.slurm)):
                    self.resume_session(directory, bench_object)
            if self.options.later:
                return {path: item for path, item in sessions.items() if not _is_intact_and_complete(path)}
        return {}

    def _compute_on_slurm(self, directories: Sequence[Path]) -> None:
        options, has_failure = self.options, False
        tasks = {
            path: partial(_run_job, path.resolve(), self.bench.is_mock, options.device, self.trust)
            for path in directories
        }
        for update in run_on_slurm(tasks, options.device, options.sbatch, self.directory / SLURM_LOG_DIRECTORY):
            options.progress.show_message(str(update))
            has_failure |= update.status == "failed"
        if has_failure:
            raise DeviceError(f"A Slurm job failed. Its log is in {self.directory / SLURM_LOG_DIRECTORY}.")


def _run_job(directory: Path, is_mock: bool, device: str, trust: Sequence[str]) -> str:
    """The mock bench runs on a compute node too."""
    return (resume if is_mock else compute)(directory, device=device, trust=trust).status


def _is_intact_and_complete(directory: Path) -> bool:
    session = Session(directory)
    return session.status == "complete" and not session.verify()


def _is_same_scene(first: SessionStore, second: SessionStore) -> bool:
    pose = next((pose for pose in first.index.surveys if pose in second.index.surveys), None)
    if pose is None:
        return False
    return register_frames(*(store.load_image(store.index.surveys[pose].grey) for store in (first, second))).matches


def _require_same_manifest(directory: Path, expected: Mapping[str, Any]) -> None:
    try:
        stored = dict(json.loads((directory / MANIFEST_FILE).read_bytes()))
    except ValueError, TypeError:
        raise InputError(f"{directory / MANIFEST_FILE} is damaged. Restore it from a copy.") from None
    if keys := [key for key in {**expected, **stored} if expected.get(key) != stored.get(key)]:
        raise InputError(
            f"out: {directory} was started with another {' and '.join(keys[:1] if 'kind' in keys else keys)} setting, "
            f"which {MANIFEST_FILE} records. Repeat the first command, or choose a new directory."
        )
