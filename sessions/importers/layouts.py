"""Detects the layout of a data set, and reads it."""

from pathlib import Path

from labrig.core.errors import InputError
from labrig.core.image_files import find_images, list_subdirectories
from labrig.core.pose import Pose
from labrig.sessions.importers.authors_layout import read_authors_layout
from labrig.sessions.importers.dataset import Dataset, FilePair, pair_files
from labrig.sessions.importers.patterns import PatternReader

MAX_PAIR_COUNT = 5000
TEST_INTERVAL, FIRST_TEST_INDEX = 10, 4
MIN_GREY_LEVEL, MAX_GREY_LEVEL = 126, 129


def read_dataset(directory: Path, setup: str | None, pattern_reader: PatternReader) -> Dataset:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Check the path.")
    entries = {entry.name.lower(): entry for entry in directory.iterdir()}
    if "projected" in entries and "captured" in entries:
        _refuse_nested_images(entries["projected"], entries["captured"])
        pairs = pair_files(entries["projected"], entries["captured"])
        _check_pair_count(directory, len(pairs))
        dataset = _read_plain_layout(directory.resolve().name, pairs, pattern_reader)
    else:
        dataset = read_authors_layout(directory.resolve(), setup)
        _check_pair_count(directory, len(dataset.train) + len(dataset.test))
    if not dataset.test:
        dataset.test = dataset.train[FIRST_TEST_INDEX::TEST_INTERVAL]
        del dataset.train[FIRST_TEST_INDEX::TEST_INTERVAL]
    if not dataset.test and not dataset.attacks:
        raise InputError(
            f"{directory} has fewer than {FIRST_TEST_INDEX + 1} textured patterns with captures, and no captured "
            "attacks. Add more."
        )
    return dataset


def _check_pair_count(directory: Path, pair_count: int) -> None:
    if pair_count > MAX_PAIR_COUNT:
        raise InputError(f"{directory} has {pair_count} training pairs, and the limit is {MAX_PAIR_COUNT}. Give fewer.")


def _refuse_nested_images(*directories: Path) -> None:
    for subdirectory in (*list_subdirectories(directory) for directory in directories if directory.is_dir()):
        if find_images(subdirectory):
            raise InputError(f"{subdirectory} holds images, which would not be imported. Move them up, or elsewhere.")


def _read_plain_layout(name: str, pairs: list[FilePair], pattern_reader: PatternReader) -> Dataset:
    dataset = Dataset(name, sequences=[pairs])
    for pair in pairs:
        pattern = pattern_reader.read_square(pair.pattern)
        if pattern.min() >= MIN_GREY_LEVEL and pattern.max() <= MAX_GREY_LEVEL:
            dataset.grey_frames.setdefault(Pose(), []).append(pair.capture)
        else:
            dataset.train.append(pair)
    return dataset
