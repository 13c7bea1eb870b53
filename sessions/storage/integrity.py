"""Finds the damage in a session directory."""

from labrig.sessions.storage.event_log import EVENT_LOG_FILE, LOG_SIZE_FILE, count_lines, read_committed_size
from labrig.sessions.storage.events import ExportEvent, PhaseStartEvent
from labrig.sessions.storage.store import SessionStore

IMPORTED_GROUP = "imported"  # The input group of the frames and patterns that an import copied.
EXPORT_GLOBS = ("report.html", "results.csv", "frames.csv", "evaluations/*.csv")
PHASE_OUTPUT_GLOBS = {"fit": "models/*.safetensors", "capture": "frames/*/score-*.png", "classify": "results/*.json"}


def find_damaged_files(store: SessionStore) -> dict[str, str]:
    """Return `missing` or `altered` for each damaged file of a unit, an input or an export."""
    paths = {*unit.paths for unit in store.index.units.values()}.union(*store.metadata.inputs.values())
    export = store.index.get_last_event(ExportEvent) or ExportEvent()
    expected_checksums = dict.fromkeys(sorted(paths)) | export.checksums
    errors = {path: store.get_integrity_error(path, checksum) for path, checksum in expected_checksums.items()}
    return {path: error for path, error in errors.items() if error}


def verify_session(store: SessionStore) -> dict[str, str]:
    """Like `find_damaged_files`, and also checks the log itself."""
    damage = find_damaged_files(store)
    damage |= {f"{EVENT_LOG_FILE}, line {line}": "altered" for line in store.index.corrupt_lines}
    if is_log_truncated(store):
        damage[EVENT_LOG_FILE] = "truncated" if store.resolve_path(EVENT_LOG_FILE).exists() else "missing"
    return damage


def is_log_truncated(store: SessionStore) -> bool:
    """Whether the log has lost entries that were committed. A kill loses only entries that were not."""
    # The size is read before the log's, so that a concurrent append cannot look like a loss.
    committed_size = read_committed_size(store.resolve_path(LOG_SIZE_FILE))
    if committed_size is None:
        return has_unlogged_imports(store) or _has_unlogged_outputs(store)
    log_path = store.resolve_path(EVENT_LOG_FILE)
    return not log_path.exists() or count_lines(log_path) < committed_size.line_count


def has_unlogged_imports(store: SessionStore) -> bool:
    logged_paths = {*unit.paths for unit in store.index.units.values()}
    return not logged_paths.issuperset(store.metadata.inputs.get(IMPORTED_GROUP, ()))


def _has_unlogged_outputs(store: SessionStore) -> bool:
    """Format 1 has no committed size, so look for a file that is written only after an entry that the log lacks."""

    def has_files(*globs: str) -> bool:
        return any(any(store.root.glob(glob)) for glob in globs)

    if not (store.index.events or store.index.units) and has_files("frames/*/*.png"):
        return True
    exports = store.index.get_events(ExportEvent)
    if not exports and has_files(*EXPORT_GLOBS):
        return True
    if exports and exports[-1].checksums and _has_unlogged_evaluation(store, exports[-1]):
        return True
    started_phases = {event.phase for event in store.index.get_events(PhaseStartEvent)}
    unstarted_globs = [glob for phase, glob in PHASE_OUTPUT_GLOBS.items() if phase not in started_phases]
    return store.metadata.kind == "session" and has_files(*unstarted_globs)


def _has_unlogged_evaluation(store: SessionStore, export: ExportEvent) -> bool:
    """An evaluation has an export and a results file. Either alone may be a user's copy or be left by a kill."""
    logged_paths = {*unit.files for unit in store.index.units.values()} | export.checksums.keys()
    return all(
        any(path.relative_to(store.root).as_posix() not in logged_paths for path in store.root.glob(glob))
        for glob in ("evaluations/*.csv", "results/*.json")
    )
