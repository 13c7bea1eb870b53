"""Captures any patterns at any poses. Imports no torch."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from labrig.core.errors import InputError
from labrig.core.file_names import escape_undecodable
from labrig.core.image_files import find_images, list_images, list_subdirectories, load_image
from labrig.core.images import Image, crop_and_resize
from labrig.core.pose import PAPER_POSES, Pose, sort_by_travel
from labrig.core.pose_parsing import load_poses
from labrig.core.progress import Progress, Step
from labrig.drivers.rig.rig import Rig
from labrig.sessions.acquisition.check import CHECK_KEY, check_rig
from labrig.sessions.acquisition.controller import CaptureController, FrameCallback
from labrig.sessions.acquisition.costs import MOCK_BENCH_COSTS, REAL_BENCH_COSTS
from labrig.sessions.acquisition.findings import report_findings
from labrig.sessions.acquisition.rig_metadata import describe_rig
from labrig.sessions.live.publisher import publish_live_status
from labrig.sessions.pipeline.lifecycle import record_run
from labrig.sessions.session import Session
from labrig.sessions.storage.directory import create_session, resolve_output_directory
from labrig.sessions.storage.files import PATTERN_PREFIX
from labrig.sessions.storage.inputs import save_mock_scene
from labrig.sessions.storage.records import FrameRole
from labrig.sessions.storage.store import SessionStore
lazy from labrig.sessions.reporting.exports import write_exports

SWEEP_PURPOSE = "sweep"
SWEEP_ROLE: FrameRole = "score"
INPUT_GROUP = "patterns"
MAX_FRAME_COUNT = 200_000
MAX_PATTERN_LENGTH = 4096  # No projector shows more.


class SweepJob(BaseModel):
    """The `job` in a sweep's metadata. `names` is parallel to its input patterns."""

    names: list[str]
    poses: list[Pose]
    full_resolution: bool


def sweep(
    rig: Rig,
    patterns: Any,
    poses: Any = PAPER_POSES,
    out: Path | str | None = None,
    *,
    on_frame: FrameCallback | None = None,
    full_resolution: bool = False,
    progress: Progress | None = None,
) -> Session:
    """Capture every pattern at every pose. `patterns` is a directory, images or paths, or a dict of names to them."""
    ordered_poses = sort_by_travel(load_poses(poses), rig.pose)
    rig.check_poses(ordered_poses)
    metadata = describe_rig(rig, "sweep", "sweep")
    directory = resolve_output_directory(out, metadata.name)
    if isinstance(patterns, str | Path):
        patterns = _find_patterns(Path(patterns))
    elif isinstance(patterns, np.ndarray) and patterns.ndim == 3:
        patterns = [patterns]
    _check_frame_count(len(patterns) if hasattr(patterns, "__len__") else 0, len(ordered_poses))

    def copy_inputs(store: SessionStore) -> None:
        paths = _save_patterns(store, patterns, len(ordered_poses))
        if rig.bench:
            save_mock_scene(store, rig.bench.asset)
        metadata.inputs[INPUT_GROUP] = list(paths.values())
        job = SweepJob(names=list(paths), poses=ordered_poses, full_resolution=full_resolution)
        metadata.job = job.model_dump(mode="json")

    with create_session(directory, metadata, copy_inputs) as store:
        run_sweep(store, rig, on_frame, progress or Progress())
    return Session(directory)


def run_sweep(store: SessionStore, rig: Rig, on_frame: FrameCallback | None, progress: Progress) -> None:
    job, paths = SweepJob.model_validate(store.metadata.job), store.metadata.inputs[INPUT_GROUP]
    rig.check_poses(job.poses)
    controller = CaptureController(rig, store, store.load_image(paths[0]).shape, full_resolution=job.full_resolution)
    controller.on_frame, controller.planned_poses = on_frame, job.poses
    patterns, frame_count = dict(zip(job.names, paths, strict=True)), len(job.poses) * len(paths)
    costs = MOCK_BENCH_COSTS if rig.bench else REAL_BENCH_COSTS
    capture_s = frame_count * costs.settled_frame_s + len(job.poses) * (costs.move_s + costs.survey_s)
    with publish_live_status(store, progress, controller.stream) as progress, record_run(store, controller):
        controller.show_message = progress.show_message
        progress.start(
            [
                Step("check", "check the rig", costs.diagnostics_s, phase="check"),
                Step("capture", "sweep", capture_s, frame_count, phase="capture"),
            ]
        )
        if CHECK_KEY not in store.index.units:
            report_findings(check_rig(controller, job.poses[:1], visit=SWEEP_ROLE), progress.show_message)
        progress.finish_phase("check")
        count_frames = progress.create_counter("capture", frame_count)
        for pose in job.poses:
            controller.capture_patterns(pose, SWEEP_ROLE, SWEEP_PURPOSE, patterns, count_frames)
        controller.pose_log.finish_measurement(job.poses)
        write_exports(store)


def _find_patterns(source: Path) -> dict[str, Path]:
    """An image in a subdirectory is named `SUBDIRECTORY/FILE`, which `evaluate` reads as its target."""
    subdirectories = list_subdirectories(source) if source.is_dir() else []
    nested = {f"{directory.name}/{path.name}": path for directory in subdirectories for path in find_images(directory)}
    return {path.name: path for path in (find_images(source) if nested else list_images(source))} | nested


def _save_patterns(store: SessionStore, patterns: Any, pose_count: int) -> dict[str, str]:
    paths: dict[str, str] = {}
    for name, source in _name_patterns(patterns):
        _check_frame_count(len(paths) + 1, pose_count)
        unique_name = name if name and name not in paths else f"{name} ({len(paths)})"
        paths[unique_name] = store.save_image(PATTERN_PREFIX, _limit_size(load_image(source, f"Pattern {name}")))
    if not paths:
        raise InputError("patterns: there are none. Give a directory of images, or a list of them.")
    return paths


def _name_patterns(patterns: Mapping[str, Any] | Iterable[Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(patterns, Mapping):
        yield from ((escape_undecodable(str(name)), source) for name, source in patterns.items())
    else:
        for index, source in enumerate(patterns):
            if isinstance(source, str | Path):
                yield from (
                    (page.name, page) for page in list_images(source if isinstance(source, Path) else Path(source))
                )
            else:
                yield str(index), source


def _limit_size(image: Image) -> Image:
    if (scale := MAX_PATTERN_LENGTH / max(image.shape)) >= 1:
        return image
    return crop_and_resize(image, max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale)))


def _check_frame_count(pattern_count: int, pose_count: int) -> None:
    if pattern_count * pose_count > MAX_FRAME_COUNT:
        raise InputError(
            f"{pattern_count} patterns at {pose_count} poses exceed the limit of {MAX_FRAME_COUNT:,} frames. Split it."
        )
