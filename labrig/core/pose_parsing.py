"""Parses poses from text, numbers, tuples and tables."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path

from labrig.core.errors import InputError
from labrig.core.pose import PAPER_POSES, Pose
from labrig.core.pose_files import POSE_COLUMNS, read_pose_file

MAX_POSE_COUNT = 2000
MAX_MAGNITUDE = 1e6
MIN_RANGE_STEP = 1e-6
FILE_SUFFIX_PATTERN = r"\.[a-z]{2,}$"
SYNTAX_HELP = "Write ANGLE or ANGLE/ZOOM/DISTANCE, each a number or FROM:TO:STEP, such as -30:30:5,0/5; or `paper`."


def parse_poses(value: object) -> tuple[Pose, ...]:
    """Parse text, a number, a tuple, a table, a Pose, or a list of any of them. Duplicates are removed."""
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # Iterating a pandas DataFrame gives its column names.
        value = value.to_dict("records")
    items = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    poses = list(itertools.islice((*_parse_item(item) for item in items), MAX_POSE_COUNT + 1))
    if len(poses) > MAX_POSE_COUNT:
        raise InputError(
            f"poses: there are more than the limit of {MAX_POSE_COUNT}. Use a larger step, or several sweeps."
        )
    return tuple(dict.fromkeys(poses))


def load_poses(source: object) -> tuple[Pose, ...]:
    """Like `parse_poses`, but also reads a file. Plans do not use this, so that a stored plan cannot name a file."""
    is_file = isinstance(source, Path) or (isinstance(source, str) and re.search(FILE_SUFFIX_PATTERN, source, re.I))
    poses = parse_poses(read_pose_file(Path(str(source)).expanduser()) if is_file else source)
    if is_file and not poses:
        raise InputError(f"{source} holds no poses. Give one in each row.")
    if not poses:
        raise InputError(f"poses: there are none. {SYNTAX_HELP}")
    return poses


def _parse_item(item: object) -> Iterable[Pose]:
    if isinstance(item, Pose):
        item = vars(item)
    if hasattr(item, "tolist"):  # A row of a NumPy array.
        item = item.tolist()
    if isinstance(item, Mapping):
        if unknown_keys := {str(key).lower() for key in item} - set(POSE_COLUMNS):
            raise InputError(f"poses: unknown key {min(unknown_keys)}. Use {', '.join(POSE_COLUMNS)}.")
        return [Pose(**{key.lower(): _parse_number(value) for key, value in item.items()})]
    if isinstance(item, list | tuple) and 1 <= len(item) <= len(POSE_COLUMNS):
        return [Pose(*map(_parse_number, item))]
    return _parse_text(item) if isinstance(item, str) else [Pose(_parse_number(item))]


def _parse_text(text: str) -> Iterable[Pose]:
    for token in re.findall(r"[^,;\s]+", re.sub(r"\s*([:/])\s*", r"\1", text)):
        if token.lower() == "paper":
            yield from PAPER_POSES
        elif token.count("/") >= len(POSE_COLUMNS):
            raise InputError(f"poses: {token!r} has too many parts. {SYNTAX_HELP}")
        else:
            yield from itertools.starmap(Pose, itertools.product(*map(_parse_range, token.split("/"))))


def _parse_range(text: str) -> list[float]:
    numbers = [_parse_number(part) for part in text.split(":")]
    if len(numbers) == 1:
        return numbers
    if len(numbers) != 3 or abs(numbers[2]) < MIN_RANGE_STEP:
        raise InputError(f"poses: {text!r} is not a range. {SYNTAX_HELP}")
    first, last, step = numbers
    count = min(MAX_POSE_COUNT, int(abs((last - first) / step) + 1e-9)) + 1
    return [first + index * math.copysign(step, last - first) for index in range(count)]


def _parse_number(value: object) -> float:
    try:
        number = float(str(value).replace("−", "-").removesuffix("°"))
    except ValueError:
        number = math.nan
    if not isinstance(value, str | Real) or not abs(number) < MAX_MAGNITUDE:
        raise InputError(f"poses: {str(value)[:40]!r} is not a usable number. {SYNTAX_HELP}")
    return number
