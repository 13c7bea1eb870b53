"""Continues an existing session."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from labrig.core.errors import InputError
from labrig.core.progress import Progress
from labrig.drivers.rig.config import load_rig_config
from labrig.drivers.rig.rig import Rig
from labrig.drivers.rig.trust import load_trusted_rig
from labrig.sessions.acquisition.rig_metadata import require_same_rig
from labrig.sessions.session import Session
from labrig.sessions.storage.directory import reopen_session
from labrig.sessions.storage.inputs import load_mock_scene
from labrig.sessions.storage.integrity import find_damaged_files
from labrig.sessions.storage.store import SessionStore
from labrig.sessions.workflows.conditions import create_condition, publish_condition, validate_new_condition
from labrig.sessions.workflows.sweep import run_sweep
lazy from labrig.sessions.pipeline.inputs import load_components
lazy from labrig.sessions.pipeline.models import ModelCache
lazy from labrig.sessions.pipeline.runner import get_session_phases, load_models, run_phases, select_phases
lazy from labrig.sessions.plan.trust import TrustPolicy
lazy from labrig.sessions.workflows.craft import run_craft

type RigSource = Rig | Path | str | None


def resume(
    folder: Path | str,
    rig: RigSource = None,
    *,
    condition: str | None = None,
    until: str | None = None,
    device: str = "auto",
    trust: Iterable[str] = (),
    progress: Progress | None = None,
) -> Session:
    """Continue a session, and redo whatever is missing or altered.

    With `condition`, calibrate and attack again on the bench as it is now, and return that condition's own session.
    """
    with ExitStack() as stack:
        if condition is not None:
            parent = SessionStore(folder)
            validate_new_condition(parent, condition)
            select_phases(until)
            load_components(parent, TrustPolicy(trust))
            rig = stack.enter_context(open_session_rig(parent, rig))
            assert rig is not None
            store = stack.enter_context(create_condition(parent, rig, condition))
        else:
            store = stack.enter_context(reopen_session(folder))
        if not _is_complete(store):
            with open_session_rig(store, rig) as opened_rig:
                _resume_session(store, opened_rig, until, device, trust, progress or Progress())
    publish_condition(store)
    return Session(store.root)


def compute(
    folder: Path | str, *, device: str = "auto", trust: Iterable[str] = (), progress: Progress | None = None
) -> Session:
    """Run every task that needs no devices, and stop at the first that does."""
    with reopen_session(folder) as store:
        if store.metadata.kind == "sweep":
            raise InputError(f"{folder} is a sweep, which has nothing to compute. Use `labrig resume` or `evaluate`.")
        if not _is_complete(store):
            _resume_session(store, None, None, device, trust, progress or Progress())
    publish_condition(store)
    return Session(folder)


@contextmanager
def open_session_rig(store: SessionStore, source: RigSource) -> Iterator[Rig | None]:
    """Yield the given rig, or else the session's own. A craft or an import has none."""
    metadata = store.metadata
    if not metadata.rig:
        yield None
    elif isinstance(source, Rig):
        require_same_rig(source, metadata)
        yield source
    else:
        config = load_rig_config(source) if source else load_trusted_rig(metadata.rig, metadata.rig_id)
        with Rig(config, load_mock_scene(store) if config.mock_devices and not source else None) as rig:
            require_same_rig(rig, metadata)
            yield rig


def _is_complete(store: SessionStore) -> bool:
    damage = find_damaged_files(store)
    for path in (*paths for paths in store.metadata.inputs.values()):
        if path in damage:
            raise InputError(
                f"{store.resolve_path(path)} is {damage[path]}, and cannot be redone. Restore it from a copy."
            )
    return store.index.status == "complete" and not damage


def _resume_session(
    store: SessionStore, rig: Rig | None, until: str | None, device: str, trust: Iterable[str], progress: Progress
) -> None:
    if store.metadata.kind == "sweep":
        if not rig:
            raise InputError(f"{store.root} is a sweep with no rig in session.json. Restore that file from a copy.")
        run_sweep(store, rig, None, progress)
        return
    phases = select_phases(until, get_session_phases(store.metadata))
    components = load_components(store, TrustPolicy(trust))
    if rig:
        rig.check_poses(components.plan.all_poses)
    models = ModelCache(device, components.plan.precision)
    if store.metadata.kind == "craft":
        models.load_for_attacks(components)
        run_craft(store, components, models, progress)
    else:
        load_models(models, components, phases)
        run_phases(store, components, models, rig, phases, progress)
