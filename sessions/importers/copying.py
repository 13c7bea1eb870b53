"""Copies a data set into a session, at labrig's sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from labrig.calibration.surrogates.base import TEST_GROUP
from labrig.calibration.surrogates.pcnet.factory import CHECKER_GROUP, TRAIN_GROUP, PCNetFactory
from labrig.calibration.surrogates.samples import format_sample_name
from labrig.core.errors import InputError
from labrig.core.hashing import compute_key
from labrig.core.image_files import read_image
from labrig.core.images import GREY_LEVEL, Image, crop_and_resize, make_flat_image
from labrig.core.pose import Pose
from labrig.sessions.acquisition.recording import save_frame
from labrig.sessions.acquisition.stream import TimestampedFrame
from labrig.sessions.importers.alignment import create_thumbnail, find_misalignment
from labrig.sessions.importers.dataset import CapturedAttack, Dataset, FilePair
from labrig.sessions.importers.patterns import PatternReader
from labrig.sessions.importers.trials import ImportJob
from labrig.sessions.scoring.trials import SCORE_PURPOSE
from labrig.sessions.storage.files import PATTERN_PREFIX
from labrig.sessions.storage.integrity import IMPORTED_GROUP
from labrig.sessions.storage.records import CAPTURE_TOPIC, Frame, FrameRole, PatternRecord, Unit
from labrig.sessions.storage.store import SessionStore
from labrig.victims.labels import get_class_name, get_imagenet_labels

FRAME_HEIGHT = 240
MIN_FRAME_LENGTH, MAX_FRAME_LENGTH = 32, 1280
FRAME_SIZE_MULTIPLE = 4  # PCNet halves a frame twice.


class DatasetCopier:
    def __init__(
        self,
        store: SessionStore,
        dataset: Dataset,
        pattern_reader: PatternReader,
        pattern_size: int,
        bit_depth: int | None,
    ) -> None:
        self._store, self._dataset, self._pattern_reader = store, dataset, pattern_reader
        self._pattern_size, self._bit_depth = pattern_size, bit_depth
        self._pattern_paths: dict[Path, str] = {}
        self._capture_thumbnails: dict[Path, np.ndarray] = {}
        self._first_capture: tuple[Path, int, int] | None = None

    def copy_dataset(self) -> None:
        dataset, metadata = self._dataset, self._store.metadata
        groups = {TRAIN_GROUP: dataset.train, TEST_GROUP: dataset.test, CHECKER_GROUP: dataset.checkerboards}
        samples = {
            format_sample_name(group, i): pair for group, pairs in groups.items() for i, pair in enumerate(pairs)
        }
        self._copy_batch(Pose(), "calibration", PCNetFactory.name, samples, dataset.grey_frames.get(Pose(), []))
        records: dict[str, PatternRecord] = {}
        for pose, attacks in dataset.attacks.items():
            pairs = {attack.name: attack.files for attack in attacks}
            self._copy_batch(pose, "score", SCORE_PURPOSE, pairs, dataset.grey_frames[pose])
            records |= {attack.name: self._create_record(attack) for attack in attacks}
        for sequence in dataset.sequences:
            self._check_alignment(sequence)
        metadata.job = ImportJob(attacks=list(records.values()), poses=list(dataset.attacks)).model_dump(mode="json")
        # None of these files can be captured again, so they count as inputs.
        metadata.inputs[IMPORTED_GROUP] = sorted({*unit.paths for unit in self._store.index.units.values()})

    def _check_alignment(self, pairs: Sequence[FilePair]) -> None:
        patterns = [self._pattern_reader.thumbnails[pair.pattern] for pair in pairs]
        captures = [self._capture_thumbnails[pair.capture] for pair in pairs]
        if found := find_misalignment(patterns, captures):
            pair, shown_pattern = pairs[found.index], pairs[found.index + found.offset].pattern
            raise InputError(
                f"{pair.capture} shows {shown_pattern.name}, not {pair.pattern.name}: the pairs are off by "
                f"{abs(found.offset)} here, as when a camera lags or drops a frame. Renumber the captures that are "
                "affected, remove their pairs, or capture them again with a longer delay."
            )

    def _create_record(self, attack: CapturedAttack) -> PatternRecord:
        return PatternRecord(
            method=attack.method,
            variant=attack.variant,
            source_names=attack.source_names,
            d_thr=attack.d_thr,
            target=attack.target,
            target_name="" if attack.target is None else get_class_name(get_imagenet_labels(), attack.target),
            pattern=self._pattern_paths[attack.files.pattern],
            pattern_name=attack.name,
            resize="area",
        )

    def _copy_pattern(self, path: Path, role: FrameRole) -> str:
        """Resampling would alter an attack, so only calibration patterns take the plan's size."""
        if path not in self._pattern_paths:
            square = self._pattern_reader.read_square(path)
            if role == "calibration":
                square = cv2.resize(square, (self._pattern_size,) * 2, interpolation=cv2.INTER_AREA)
            self._pattern_paths[path] = self._store.save_image(PATTERN_PREFIX, square)
        return self._pattern_paths[path]

    def _copy_batch(
        self, pose: Pose, role: FrameRole, purpose: str, pairs: Mapping[str, FilePair], grey_files: Sequence[Path]
    ) -> None:
        def copy_frame(path: Path, name: str, pattern: str) -> Frame:
            image = self._read_capture(path)
            self._capture_thumbnails[path] = create_thumbnail(image)
            return save_frame(self._store, TimestampedFrame(image, None, 0, 0), pose, role, purpose, name, pattern)

        grey_pattern = self._store.save_image(PATTERN_PREFIX, make_flat_image(GREY_LEVEL, self._pattern_size))
        grey_frames = [copy_frame(path, "", grey_pattern) for path in grey_files]
        frames = [copy_frame(p.capture, name, self._copy_pattern(p.pattern, role)) for name, p in pairs.items()]
        references = tuple(frame.path for frame in grey_frames)
        records = tuple(replace(frame, references=references) for frame in [*grey_frames, *frames])
        self._store.commit_units([Unit(key=compute_key("import", pose, purpose), topic=CAPTURE_TOPIC, frames=records)])

    def _read_capture(self, path: Path) -> Image:
        image, crop_size = read_image(path, bit_depth=self._bit_depth), self._dataset.crop_size
        height, width = image.shape[:2]
        self._first_capture = first_path, first_width, first_height = self._first_capture or (path, width, height)
        if (width, height) != (first_width, first_height):
            raise InputError(
                f"{path} is {width}x{height} and {first_path} is {first_width}x{first_height}, so they are different "
                "views. Give captures of one size."
            )
        if crop_size and crop_size < min(height, width):  # The central square is then the authors' crop.
            start = (min(height, width) - crop_size) // 2
            image = image[start : start + crop_size] if height <= width else image[:, start : start + crop_size]
            height, width = image.shape[:2]
        scale = min(1.0, FRAME_HEIGHT / min(height, width))
        if min(height, width) < MIN_FRAME_LENGTH or max(height, width) * scale > MAX_FRAME_LENGTH:
            raise InputError(
                f"{path} is {width}x{height}. Captures must be at least 32 px, and at most 5 times as long."
            )
        width, height = (round(side * scale) // FRAME_SIZE_MULTIPLE * FRAME_SIZE_MULTIPLE for side in (width, height))
        return crop_and_resize(image, width, height)
