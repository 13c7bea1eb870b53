"""Reads the directory layouts of SPAA's, CAPAA's and CompenNeSt++'s authors."""

import re
from pathlib import Path

import yaml

from labrig.core.config import read_text
from labrig.core.errors import InputError
from labrig.core.image_files import find_images
from labrig.core.pose import Pose
from labrig.sessions.importers.authors_attacks import AttackReader
from labrig.sessions.importers.authors_setups import CAPTURE_DIRECTORY, MAX_SETUP_DEPTH, select_object
from labrig.sessions.importers.dataset import Dataset, FilePair, pair_files, parse_file_number

SHARED_PATTERN_DIRECTORY = "prj_share"
GREY_BRIGHTNESS, BRIGHTNESS_TOLERANCE = 0.5, 0.01
GREY_NUMBER = 2  # Between black and white.
COMPENNEST_GREY_NUMBER = 126  # After 125 plain colours.


def read_authors_layout(directory: Path, requested_setup: str | None) -> Dataset:
    setups = select_object(directory, requested_setup)
    if (first_setup := setups.directories.get(Pose())) is None:
        raise InputError(f"{directory} has no {setups.name}_original, which holds the patterns. Add it.")
    pattern_root, capture_root = _find_pattern_root(first_setup), first_setup / CAPTURE_DIRECTORY
    is_compennest = pattern_root.name != SHARED_PATTERN_DIRECTORY
    dataset = Dataset(
        first_setup.relative_to(pattern_root).as_posix() if is_compennest else setups.name,
        train=_pair_if_captured(pattern_root / "train", capture_root / "train"),
        test=_pair_if_captured(pattern_root / "test", capture_root / "test"),
        checkerboards=_pair_if_captured(first_setup / "prj/raw/cb", capture_root / "cb"),
        crop_size=_read_crop_size(first_setup),
    )
    dataset.sequences = [list(pairs) for pairs in (dataset.train, dataset.test, dataset.checkerboards)]
    grey_number, attack_reader = COMPENNEST_GREY_NUMBER if is_compennest else GREY_NUMBER, AttackReader(setups)
    for pose, setup in setups.directories.items():
        if _read_crop_size(setup) not in (None, dataset.crop_size):
            raise InputError(f"{setup} and {first_setup.name} differ in classifier_crop_sz. Make them agree.")
        reference_directory = setup / CAPTURE_DIRECTORY / "ref"
        references = find_images(reference_directory) if reference_directory.is_dir() else []
        dataset.grey_frames[pose] = [path for path in references if parse_file_number(path) == grey_number]
        attack_groups = attack_reader.read_attacks(pose)
        if (attack_groups or references) and not dataset.grey_frames[pose]:
            raise InputError(f"{reference_directory} has no grey frame, img_{grey_number:04d}.png. Add it.")
        if attack_groups:
            dataset.attacks[pose] = [*attacks for attacks in attack_groups]
            dataset.sequences += [[attack.files for attack in attacks] for attacks in attack_groups]
    return dataset


def _find_pattern_root(setup: Path) -> Path:
    """Return the nearest prj_share/ above `setup` or, in CompenNeSt++'s data, the directory that holds train/."""
    for ancestor in setup.parents[:MAX_SETUP_DEPTH]:
        if (ancestor / SHARED_PATTERN_DIRECTORY).is_dir():
            return ancestor / SHARED_PATTERN_DIRECTORY
        if (ancestor / "train").is_dir() and ancestor / "train" not in (setup, *setup.parents):
            return ancestor
    return setup.parent.parent / SHARED_PATTERN_DIRECTORY


def _pair_if_captured(pattern_directory: Path, capture_directory: Path) -> list[FilePair]:
    if not capture_directory.is_dir():
        return []
    return pair_files(pattern_directory, capture_directory, requires_all_patterns=False)


def _read_crop_size(setup: Path) -> int | None:
    """Also validate the setup's brightness."""
    candidates = (setup / "setup_info.yml", setup.parent / "setup_info_default.yml")
    if (path := next(filter(Path.is_file, candidates), None)) is None:
        return None
    text = read_text(path)
    try:
        # BaseLoader builds only strings, lists and dicts, whatever Python tags the file has.
        values = {key.lower(): value for key, value in yaml.load(text, yaml.BaseLoader).items()}
        brightness, crop = float(values.get("prj_brightness", GREY_BRIGHTNESS)), values.get("classifier_crop_sz", "")
        crop_sides = {int(side) for side in (re.findall(r"\d+", crop) if isinstance(crop, str) else crop)}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({str(error).splitlines()[0]}). Correct or remove it.") from None
    if not abs(brightness - GREY_BRIGHTNESS) <= BRIGHTNESS_TOLERANCE:
        raise InputError(f"{path}: prj_brightness is {brightness}, and labrig's grey is 0.5. Import data taken at 0.5.")
    if len(crop_sides) > 1:
        raise InputError(f"{path}: classifier_crop_sz is {crop}, and labrig scores a square. Give equal sides.")
    return min(crop_sides, default=None)
