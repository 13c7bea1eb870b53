"""Creates, locks and reopens session directories."""

import platform
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from importlib.metadata import version
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from labrig.core.errors import InputError
from labrig.core.file_names import escape_undecodable, escape_undecodable_values, require_utf_8
from labrig.core.files import TEMPORARY_FILE_GLOB
from labrig.sessions.storage.event_log import EVENT_LOG_FILE, format_current_time
from labrig.sessions.storage.events import NoteEvent, RetireEvent
from labrig.sessions.storage.files import ContentStore
from labrig.sessions.storage.integrity import find_damaged_files, has_unlogged_imports, is_log_truncated
from labrig.sessions.storage.metadata import FORMAT_VERSION, METADATA_FILE, SessionMetadata, read_metadata
from labrig.sessions.storage.store import SessionStore
lazy from labrig.sessions.storage.format_1_secrets import scrub_format_1_secrets

RECORDED_PACKAGES = ("labrig", "torch", "timm", "numpy", "pyglet")
LOCK_FILE = ".lock"
IGNORED_FILES = {LOCK_FILE, ".DS_Store", "Thumbs.db", "desktop.ini"}
MAX_SLUG_LENGTH = 60
TRUNCATION_NOTE = "The log was truncated. The work that it had lost is redone, except for evaluations."


def resolve_output_directory(requested: Path | str | None, name: str = "") -> Path:
    """Return `requested` if it is new or empty, or by default runs/DATE-NAME. Nothing is created."""
    if requested is None:
        slug = re.sub(r"[^0-9a-z]+", "-", name.lower()).strip("-")[:MAX_SLUG_LENGTH] or "session"
        stem = f"runs/{date.today()}-{slug}"
        candidates = (Path(stem if number == 1 else f"{stem}-{number}") for number in count(1))
        return next(path for path in candidates if not path.exists())
    path = Path(requested).expanduser()
    if (path / METADATA_FILE).exists():
        raise InputError(f"out: {path} already holds a session. Continue it with `labrig resume`, or choose another.")
    if path.exists() and (not path.is_dir() or {entry.name for entry in path.iterdir()} - IGNORED_FILES):
        raise InputError(f"out: {path} is not an empty directory. Choose a new one.")
    return path


@contextmanager
def create_session(
    root: Path, metadata: SessionMetadata, copy_inputs: Callable[[SessionStore], None] = lambda _: None
) -> Iterator[SessionStore]:
    """Create and lock a session. If `copy_inputs` fails, nothing is left behind."""
    existed = root.exists()
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"out: cannot create {root} ({error.strerror}). Choose another directory.") from None
    with _lock_directory(ContentStore(root)):
        store = SessionStore(resolve_output_directory(root), metadata)
        try:
            copy_inputs(store)
            _make_storable(metadata)
            metadata.created = format_current_time()
            metadata.versions = {"python": platform.python_version()} | {n: version(n) for n in RECORDED_PACKAGES}
            store.save_metadata()
        except BaseException:
            _remove_contents(root, removes_root=not existed)
            raise
        yield store


@contextmanager
def reopen_session(root: Path | str, repair: bool = True) -> Iterator[SessionStore]:
    """Lock a session for writing. With `repair`, units with a damaged file are retired; without, they are an error."""
    files = ContentStore(root)
    read_metadata(files)  # Before locking, which would leave a file in a directory that is not a session.
    with _lock_directory(files):
        store = SessionStore(root)
        for temporary_path in store.root.rglob(TEMPORARY_FILE_GLOB):
            temporary_path.unlink()
        damage, has_truncated_log = find_damaged_files(store), is_log_truncated(store)
        corrupt_units = [unit for unit in store.index.units.values() if not unit.paths.isdisjoint(damage)]
        _require_repairable(
            store, {path: damage[path] for unit in corrupt_units for path in unit.paths & damage.keys()}
        )
        if (corrupt_units or has_truncated_log) and not repair:
            raise InputError(
                f"{store.root} has damaged files. `labrig verify` lists them; `labrig resume` repairs them."
            )
        if store.metadata.format_version < FORMAT_VERSION:
            scrub_format_1_secrets(store)
            store.save_metadata()  # An older labrig must not misread what this one appends.
        if repair and (corrupt_units or has_truncated_log or store.index.corrupt_lines):
            notes = [NoteEvent(text=TRUNCATION_NOTE)] if has_truncated_log else []
            corrupt_unit_keys = tuple(unit.key for unit in corrupt_units)
            store.commit_units([], *notes, RetireEvent(units=corrupt_unit_keys, lines=tuple(store.index.corrupt_lines)))
            store.reload_index()
        yield store


def _make_storable(metadata: SessionMetadata) -> None:
    """Escape the names that are only displayed. The paths in a plan or a rig must stay exact, so they are refused."""
    metadata.name, metadata.subject = escape_undecodable(metadata.name), escape_undecodable(metadata.subject)
    metadata.job = escape_undecodable_values(metadata.job)
    require_utf_8([metadata.plan, metadata.rig])


def _require_repairable(store: SessionStore, damage: dict[str, str]) -> None:
    """Raise before any unit is retired, so that restoring the file restores the session."""
    if path := min(damage.keys() & {*paths for paths in store.metadata.inputs.values()}, default=None):
        raise InputError(f"{store.resolve_path(path)} is {damage[path]}, and cannot be redone. Restore it from a copy.")
    if has_unlogged_imports(store):
        raise InputError(
            f"{store.resolve_path(EVENT_LOG_FILE)} has lost imported frames, which cannot be captured again. "
            "Restore it from a copy, or import the data again."
        )


@contextmanager
def _lock_directory(files: ContentStore) -> Iterator[None]:
    lock = FileLock(files.resolve_path(LOCK_FILE), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another labrig is writing to {files.root}. Wait for it, or stop it.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {files.root} ({error.strerror}). Use a writable directory.") from None
    try:
        yield
    finally:
        lock.release()


def _remove_contents(root: Path, removes_root: bool) -> None:
    for entry in root.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name not in IGNORED_FILES:
            entry.unlink()
    with suppress(OSError):
        (root / LOCK_FILE).unlink()
        if removes_root:
            root.rmdir()
