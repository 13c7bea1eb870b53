"""Reads the captured attacks in a setup of SPAA's or CAPAA's authors."""

import re
from pathlib import Path

from labrig.core.errors import InputError
from labrig.core.file_names import escape_undecodable
from labrig.core.image_files import find_images, list_subdirectories
from labrig.core.pose import Pose
from labrig.sessions.importers.authors_setups import CAPTURE_DIRECTORY, ORIGINAL_SUFFIX, ObjectSetups
from labrig.sessions.importers.dataset import CapturedAttack, FilePair, pair_files, parse_file_number
from labrig.sessions.plan.presets import PAPER_TARGETS
from labrig.victims.names import CAPAA_CLASSIFIERS, VICTIM_SETS

ATTACK_TARGETS = (*PAPER_TARGETS, None)  # For the files numbered 1 to 11.
ATTACK_PATH_PARTS = ("METHOD_MODEL", "LOSS", "D_THR", "CLASSIFIER")
ENSEMBLE_DIRECTORY, VIT_DIRECTORY = "classifier_all", "vit_b_16"
VIT_ENSEMBLE = VICTIM_SETS["capaa-vit"]
METHOD_NAMES = {"capaa (without attention)": "capaa-no-attention", "capaa (classifier-specific)": "capaa-single"}
IMPORTED_VARIANT = "imported"


class AttackReader:
    """Names each attack so that no two of the object's configurations share a method and a variant."""

    def __init__(self, setups: ObjectSetups) -> None:
        self._setups = setups.directories
        self._directories = {pose: _find_directories(_get_capture_root(path)) for pose, path in self._setups.items()}
        directories = {*paths for paths in self._directories.values()}
        self._configurations = {(*_parse_method(path.parts[0]), path.parts[1]) for path in directories}
        first_setup = self._setups[Pose()]
        is_supplement = any(part.endswith(VIT_DIRECTORY) for part in first_setup.parts)
        has_vit = is_supplement or any(path.name == VIT_DIRECTORY for path in directories)
        self._ensemble = VIT_ENSEMBLE if has_vit else CAPAA_CLASSIFIERS
        # CAPAA's code thresholds ΔE in every method, and SPAA's code thresholds L2.
        has_capaa = any(method.startswith("capaa") for method, _, _ in self._configurations)
        self._is_threshold_delta_e = has_capaa or first_setup.name.endswith(ORIGINAL_SUFFIX)

    def read_attacks(self, pose: Pose) -> list[list[CapturedAttack]]:
        """Return the attacks in each directory."""
        attacks = []
        for directory in self._directories[pose]:
            candidates = [self._setups[candidate] / "prj/adv" / directory for candidate in (Pose(), pose)]
            pattern_directory = next(filter(Path.is_dir, candidates), candidates[0])
            capture_directory = _get_capture_root(self._setups[pose]) / directory
            pairs = pair_files(pattern_directory, capture_directory, requires_all_patterns=False)
            attacks.append([self._create_attack(directory, pair) for pair in pairs])
        return attacks

    def _create_attack(self, directory: Path, pair: FilePair) -> CapturedAttack:
        if not 1 <= (number := parse_file_number(pair.capture) or 0) <= len(ATTACK_TARGETS):
            raise InputError(f"{pair.capture} is not numbered 1 to 11, so its target is unknown. Rename or remove it.")
        method_and_model, loss, threshold, classifier = directory.parts
        method, model = _parse_method(method_and_model)
        models, losses = zip(*(rest for name, *rest in self._configurations if name == method), strict=True)
        has_threshold = re.fullmatch(r"\d+(\.\d+)?", threshold)
        details = [
            model if len(set(models)) > 1 else "",
            loss if len(set(losses)) > 1 else "",
            f"L2 {threshold}" if has_threshold and not self._is_threshold_delta_e else "",
        ]
        single_source = VIT_ENSEMBLE[-1] if classifier == VIT_DIRECTORY else escape_undecodable(classifier)
        return CapturedAttack(
            pair,
            name=escape_undecodable(f"{directory.as_posix()}/{pair.pattern.name}"),
            method=escape_undecodable(method),
            variant=escape_undecodable(" ".join(filter(None, [IMPORTED_VARIANT, *details]))),
            source_names=self._ensemble if classifier == ENSEMBLE_DIRECTORY else (single_source,),
            d_thr=float(threshold) if has_threshold and self._is_threshold_delta_e else None,
            target=ATTACK_TARGETS[number - 1],
        )


def _get_capture_root(setup: Path) -> Path:
    return setup / CAPTURE_DIRECTORY / "adv"


def _find_directories(root: Path) -> list[Path]:
    """Return the relative path of each directory of captures. An image at another depth is an error."""
    directories = [root] if root.is_dir() else []
    for _ in ATTACK_PATH_PARTS:
        if stray_images := [*find_images(directory) for directory in directories]:
            raise InputError(f"{stray_images[0]} is not in adv/{'/'.join(ATTACK_PATH_PARTS)}/. Move or remove it.")
        directories = [*list_subdirectories(directory) for directory in directories]
    return [directory.relative_to(root) for directory in directories]


def _parse_method(method_and_model: str) -> tuple[str, str]:
    """The model's part starts with its name, or with its training loss."""
    method, *model = re.split(r"_(?=PCNet|l1|l2|ssim)", method_and_model, maxsplit=1, flags=re.I)
    return METHOD_NAMES.get(method.lower(), method.lower()), "".join(model)
