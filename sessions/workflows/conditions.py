"""Creates a session's conditions, and adds their results to its report."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy

from labrig.core.errors import InputError
from labrig.drivers.rig.rig import Rig
from labrig.sessions.acquisition.rig_metadata import describe_rig
from labrig.sessions.storage.conditions import find_parent_directory, get_condition_directory, save_condition_results
from labrig.sessions.storage.directory import create_session, reopen_session
from labrig.sessions.storage.inputs import SCENE_GROUP, save_mock_scene
from labrig.sessions.storage.metadata import METADATA_FILE
from labrig.sessions.storage.store import SessionStore
lazy from labrig.sessions.reporting.exports import write_exports

INHERITED_FIELDS = ("subject", "plan", "weights", "input_details")


def validate_new_condition(parent: SessionStore, condition: str) -> None:
    if parent.metadata.kind != "session" or parent.metadata.condition:
        kind = "condition" if parent.metadata.condition else parent.metadata.kind
        raise InputError(f"{parent.root} is a {kind}. Only the directory that `run-session` made can have conditions.")
    directory = get_condition_directory(parent.root, condition)
    if (directory / METADATA_FILE).exists():
        raise InputError(
            f"condition: {directory} already exists. Choose another name, or continue it with `labrig resume`."
        )


def create_condition(
    parent: SessionStore,
    rig: Rig,
    condition: str,
    copy_inputs: Callable[[SessionStore], None] = lambda _: None,
) -> AbstractContextManager[SessionStore]:
    """The child has the parent's plan, inputs and pinned weights, and the rig as it is now."""
    inherited_values = {name: deepcopy(getattr(parent.metadata, name)) for name in INHERITED_FIELDS}
    metadata = describe_rig(rig, "session", parent.metadata.name).model_copy(update=inherited_values)
    metadata.condition = condition

    def copy_all_inputs(child: SessionStore) -> None:
        if rig.bench:
            save_mock_scene(child, rig.bench.asset)
        for group, paths in parent.metadata.inputs.items():
            if group != SCENE_GROUP:
                child.metadata.inputs[group] = [child.copy_file(parent, path) for path in paths]
        copy_inputs(child)

    return create_session(get_condition_directory(parent.root, condition), metadata, copy_all_inputs)


def publish_condition(child: SessionStore) -> None:
    """Add a finished condition to its parent's results and report. Any other session is left as it is."""
    if child.index.status == "complete" and (parent_directory := find_parent_directory(child)):
        with reopen_session(parent_directory, repair=False) as parent:
            save_condition_results(parent, child)
            write_exports(parent)
