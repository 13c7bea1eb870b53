"""A condition is a child session, in `conditions/NAME`. Its parent keeps a copy of its results."""

import re
from dataclasses import replace
from pathlib import Path

from labrig.core.errors import InputError
from labrig.sessions.storage.metadata import METADATA_FILE
from labrig.sessions.storage.records import Result
from labrig.sessions.storage.results import MAIN_RESULTS, load_results, save_results
from labrig.sessions.storage.store import SessionStore

CONDITIONS_DIRECTORY = "conditions"
CONDITION_NAME = re.compile(r"\w[\w.+-]{0,59}(?<!\.)")


def get_condition_directory(root: Path, condition: str) -> Path:
    if not CONDITION_NAME.fullmatch(condition):
        raise InputError(
            f"condition: {condition!r} cannot name a directory. Use up to 60 letters, digits and . _ + -, "
            "such as lights-on."
        )
    return root / CONDITIONS_DIRECTORY / condition


def find_parent_directory(child: SessionStore) -> Path | None:
    """Return None if `child` is not a condition, or was copied out of its parent."""
    if not child.metadata.condition or child.root.parent.name != CONDITIONS_DIRECTORY:
        return None
    parent_directory = child.root.parent.parent
    return parent_directory if (parent_directory / METADATA_FILE).is_file() else None


def save_condition_results(parent: SessionStore, child: SessionStore) -> None:
    prefix, linked_paths = child.root.relative_to(parent.root).as_posix(), set()

    def relocate_path(path: str) -> str:
        if not path or parent.resolve_path(path).is_file():  # Equal paths hold equal bytes.
            return path
        linked_paths.add(f"{prefix}/{path}")
        return f"{prefix}/{path}"

    def relocate_result(result: Result) -> Result:
        return replace(
            result,
            condition=child.metadata.condition,
            pattern=relocate_path(result.pattern),
            expected=relocate_path(result.expected),
            frame=relocate_path(result.frame),
            reference=relocate_path(result.reference),
            reference_after=relocate_path(result.reference_after),
            frame_averages=tuple(map(relocate_path, result.frame_averages)),
            reference_averages=tuple(map(relocate_path, result.reference_averages)),
        )

    results = [relocate_result(result) for result in load_results(child)[MAIN_RESULTS]]
    save_results(parent, results, f"condition-{child.metadata.condition}", sorted(linked_paths))
