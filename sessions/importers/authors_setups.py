"""Finds an object's setup directories, one for each pose, in the data of SPAA, CAPAA and CompenNeSt++."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from labrig.core.errors import InputError
from labrig.core.pose import Pose

CAPTURE_DIRECTORY = "cam/raw"
SETUPS_DIRECTORY = "setups"
ORIGINAL_SUFFIX = "_original"
MAX_SETUP_DEPTH = 4
FRONTAL_ANGLE = 90
# The ViT supplement has the paper's four angles, and numbers the negative ones by their magnitude.
SUPPLEMENT_ANGLES = {"15": -15, "30": -30, "105": 15, "120": 30}


@dataclass(frozen=True)
class ObjectSetups:
    name: str
    directories: dict[Pose, Path]


def select_object(directory: Path, requested_setup: str | None) -> ObjectSetups:
    """`requested_setup` is the last part, or parts, of an object's or a setup's path."""
    is_setup = (directory / CAPTURE_DIRECTORY).is_dir()
    root = directory.parent if is_setup else directory
    setups = [path.parents[1] for path in root.glob(f"*/{CAPTURE_DIRECTORY}")] if is_setup else _find_setups(root)
    if not setups:
        raise InputError(
            f"{directory} has neither projected/ and captured/ nor setups/NAME/cam/raw/. See docs/import.md."
        )
    objects: dict[str, dict[Pose, Path]] = {}
    aliases: dict[str, str] = {}
    for setup in sorted(setups):
        object_name, pose = _parse_setup_name(setup)
        key = _format_relative_path(setup.with_name(object_name), root)
        if (other := objects.setdefault(key, {}).setdefault(pose, setup)) != setup:
            raise InputError(f"{other} and {setup.name} are both the pose {pose} of {object_name}. Rename one.")
        aliases |= {key: key, _format_relative_path(setup, root): key}
    request = (requested_setup or (directory.name if is_setup else "")).replace("\\", "/")
    requested_parts = tuple(part for part in PurePosixPath(request).parts if part != SETUPS_DIRECTORY)
    matches = {key for alias, key in aliases.items() if f"/{alias}".endswith("/".join(["", *requested_parts]))}
    if exact_key := aliases.get("/".join(requested_parts)):
        matches = {exact_key}
    if len(matches) != 1:
        names = ", ".join(sorted(matches or objects))
        raise InputError(f"{directory} holds these objects: {names}. Choose one with --setup NAME.")
    (key,) = matches
    return ObjectSetups(PurePosixPath(key).name, objects[key])


def _find_setups(directory: Path, depth: int = 1) -> list[Path]:
    setups = []
    for path in directory.iterdir():
        if path.name.startswith((".", "__MACOSX")) or not path.is_dir():
            continue
        if (path / CAPTURE_DIRECTORY).is_dir():
            setups.append(path)
        elif depth < MAX_SETUP_DEPTH:
            setups += _find_setups(path, depth + 1)
    return setups


def _format_relative_path(path: Path, root: Path) -> str:
    return "/".join(part for part in path.relative_to(root).parts if part != SETUPS_DIRECTORY)


def _parse_setup_name(setup: Path) -> tuple[str, Pose]:
    """A suffix is a pose only if it is one of the authors' forms, and a bare number only beside NAME_original."""
    if match := re.fullmatch(r"(.+)_zoom(in|out)(\d+)mm", setup.name):
        return match[1], Pose(0, int(match[3]) if match[2] == "in" else -int(match[3]))
    if match := re.fullmatch(r"(.+)_3_(\d+)", setup.name):
        return match[1], Pose(int(match[2]) - FRONTAL_ANGLE)
    name, _, number = setup.name.rpartition("_")
    if number in SUPPLEMENT_ANGLES and setup.with_name(name + ORIGINAL_SUFFIX).is_dir():
        return name, Pose(SUPPLEMENT_ANGLES[number])
    return setup.name.removesuffix(ORIGINAL_SUFFIX), Pose()
