"""The files of an external data set, and how patterns are paired with captures."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from labrig.core.errors import InputError
from labrig.core.grouping import group_by
from labrig.core.image_files import list_images
from labrig.core.pose import Pose

type PairingKey = Callable[[Path], str | int | None]


class FilePair(NamedTuple):
    pattern: Path
    capture: Path


@dataclass(frozen=True)
class CapturedAttack:
    files: FilePair
    name: str  # Unique at a pose, and the same at every pose.
    method: str
    variant: str
    source_names: tuple[str, ...]
    d_thr: float | None
    target: int | None


@dataclass
class Dataset:
    name: str
    train: list[FilePair] = field(default_factory=list)
    test: list[FilePair] = field(default_factory=list)
    checkerboards: list[FilePair] = field(default_factory=list)
    grey_frames: dict[Pose, list[Path]] = field(default_factory=dict)
    attacks: dict[Pose, list[CapturedAttack]] = field(default_factory=dict)
    crop_size: int | None = None
    sequences: list[list[FilePair]] = field(default_factory=list)  # Every pair, by directory and in file order.

    def get_captures(self) -> list[Path]:
        return [*(*paths for paths in self.grey_frames.values()), *(p.capture for s in self.sequences for p in s)]


def pair_files(pattern_directory: Path, capture_directory: Path, requires_all_patterns: bool = True) -> list[FilePair]:
    """Pair by name or by the number at the end of each name, whichever pairs more files."""
    patterns, captures = list_images(pattern_directory), list_images(capture_directory)
    keys: list[PairingKey] = [lambda path: path.stem.casefold(), parse_file_number]
    get_key = max(keys, key=lambda key: len({*map(key, patterns)} & {*map(key, captures)} - {None}))
    patterns_by_key, captures_by_key = _index_files(patterns, get_key), _index_files(captures, get_key)
    extra_captures = [path for key, path in captures_by_key.items() if key not in patterns_by_key]
    extra_patterns = [path for key, path in patterns_by_key.items() if key not in captures_by_key]
    if extra_captures or (extra_patterns and requires_all_patterns):
        problems = [
            *_describe_unpaired(extra_patterns if requires_all_patterns else [], "capture", capture_directory),
            *_describe_unpaired(extra_captures, "pattern", pattern_directory),
        ]
        raise InputError(f"{' '.join(problems)} {_get_pairing_advice(patterns, captures)}")
    return [FilePair(patterns_by_key[key], capture) for key, capture in captures_by_key.items()]


def parse_file_number(path: Path) -> int | None:
    return int(match[1]) if (match := re.search(r"(\d+)$", path.stem)) else None


def _index_files(paths: list[Path], get_key: PairingKey) -> dict[object, Path]:
    """A file with no key is its own key, so that it pairs with nothing."""
    groups = group_by(paths, lambda path: path if get_key(path) is None else get_key(path))
    for first, *duplicates in groups.values():
        if duplicates:
            raise InputError(f"{first} and {duplicates[0].name} have the same name or number. Rename or remove one.")
    return {key: path for key, (path,) in groups.items()}


def _describe_unpaired(paths: list[Path], partner_kind: str, partner_directory: Path) -> list[str]:
    others = f", nor have {len(paths) - 1} more" if len(paths) > 1 else ""
    return [f"{path} has no {partner_kind} in {partner_directory}{others}." for path in paths[:1]]


def _get_pairing_advice(patterns: list[Path], captures: list[Path]) -> str:
    first_pattern, first_capture = parse_file_number(patterns[0]), parse_file_number(captures[0])
    if len(patterns) == len(captures) and first_pattern != first_capture and None not in (first_pattern, first_capture):
        return (
            f"The patterns are numbered from {first_pattern}, and the captures from {first_capture}. Renumber either."
        )
    return "Give both files of each pair the same name or number, and remove any file that has no partner."
