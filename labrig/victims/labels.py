"""Class labels, and looking up a class by the name or index that the user typed."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

lazy from timm.data import ImageNetInfo

from labrig.core.errors import InputError
from labrig.core.image_files import list_subdirectories

MAX_SUGGESTION_COUNT = 4
WORDNET_ID_PATTERN = r"n\d{8}"
# Lists of ImageNet's classes differ in spelling and in their choice of synonyms.
MIN_IMAGENET_MATCH_FRACTION = 0.8


@cache
def get_imagenet_labels() -> tuple[str, ...]:
    """Return, for each class, its synonyms joined by commas."""
    info = ImageNetInfo()
    return tuple(info.index_to_description(index) for index in range(info.num_classes()))


@cache
def get_wordnet_labels() -> dict[str, str]:
    """Return ImageNet's labels by WordNet id."""
    return dict(zip(ImageNetInfo().label_names(), get_imagenet_labels(), strict=True))


def standardize_labels(labels: Sequence[str]) -> Sequence[str]:
    """Replace WordNet ids by names, and any spelling of ImageNet's classes by `get_imagenet_labels()`."""
    labels = tuple(get_wordnet_labels().get(label, label) for label in labels)
    if len(labels) != len(get_imagenet_labels()):
        return labels
    positions = {name: index for index, label in enumerate(get_imagenet_labels()) for name in _get_names(label)}
    primary_names = [_get_names(label)[0] for label in labels]
    is_match = [name in _get_names(label) for name, label in zip(primary_names, get_imagenet_labels(), strict=True)]
    is_reordered = any(
        not matches and name in positions and not is_match[positions[name]]
        for name, matches in zip(primary_names, is_match, strict=True)
    )
    is_imagenet = sum(is_match) >= MIN_IMAGENET_MATCH_FRACTION * len(labels) and not is_reordered
    return get_imagenet_labels() if is_imagenet else labels


def get_synonyms(label: str) -> list[str]:
    return [synonym.strip() for synonym in label.split(",")]


def get_class_name(labels: Sequence[str], class_index: int) -> str:
    return get_synonyms(labels[class_index])[0]


def find_class(query: int | str, labels: Sequence[str], setting_key: str = "targets") -> int:
    if str(query).strip().removeprefix("-").isdecimal():
        if not 0 <= int(query) < len(labels):
            raise InputError(
                f"{setting_key}: there is no class {query}. Use an index from 0 to {len(labels) - 1}, or a name."
            )
        return int(query)
    name = _normalize_name(str(query))
    if re.fullmatch(WORDNET_ID_PATTERN, name) and (label := get_wordnet_labels().get(name)):
        return labels.index(label) if label in labels else find_class(get_synonyms(label)[0], labels, setting_key)
    synonyms = [_get_names(label) for label in labels]
    primary_matches = [index for index, names in enumerate(synonyms) if name == names[0]]
    matches = primary_matches or [index for index, names in enumerate(synonyms) if name in names]
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = "; ".join(f"{index} ({labels[index]})" for index in matches)
        raise InputError(f"{setting_key}: {query!r} names several classes. Give the index of one: {choices}.")
    all_names = [*names for names in synonyms]
    word_matches = [candidate for candidate in all_names if name in candidate.split()][:MAX_SUGGESTION_COUNT]
    suggestions = word_matches or difflib.get_close_matches(name, all_names)
    advice = f"Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else "Give a class name or index."
    raise InputError(f"{setting_key}: no class is called {query!r}. {advice}")


def match_classes(labels: Sequence[str], other_labels: Sequence[str]) -> dict[int, int]:
    """Return, for each class that has a synonym in common with one of `other_labels`, its index there."""
    if list(labels) == list(other_labels):
        return {index: index for index in range(len(labels))}
    other_indices = {name: index for index, label in enumerate(other_labels) for name in _get_names(label)}
    return {
        index: other_indices[name]
        for index, label in enumerate(labels)
        for name in reversed(_get_names(label))
        if name in other_indices
    }


def find_class_directories(root: Path, labels: Sequence[str]) -> dict[int, list[Path]]:
    """Return the subdirectories of `root` that are named for a class, by class index."""
    directories: dict[int, list[Path]] = {}
    for directory in list_subdirectories(root):
        with suppress(InputError):
            directories.setdefault(find_class(directory.name, labels), []).append(directory)
    return directories


def _get_names(label: str) -> list[str]:
    return [_normalize_name(synonym) for synonym in get_synonyms(label)]


def _normalize_name(text: str) -> str:
    return " ".join(text.casefold().replace("_", " ").replace("-", " ").split())
