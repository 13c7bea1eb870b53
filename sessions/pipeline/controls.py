"""Adds a `random` control for each pattern of a session."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from labrig.attacks.random_control import RandomControl, create_random_pattern, predict_delta_e
from labrig.attacks.registry import CONTROL_METHODS
from labrig.core.components import DEFAULT_SURROGATE
from labrig.core.grouping import group_by
from labrig.core.hashing import compute_key
from labrig.runtime.tensors import to_images, to_tensor
from labrig.sessions.pipeline.context import GeneratedPattern, RunContext
from labrig.sessions.pipeline.tasks import TaskSpec
from labrig.sessions.plan.components import SurrogateKey
from labrig.sessions.reporting.tables import get_method_name
from labrig.sessions.storage.files import PATTERN_PREFIX
from labrig.sessions.storage.outputs import PatternOutput
from labrig.sessions.storage.records import PatternRecord

CONTROL_TOPIC, PREDICTION_TOPIC, SELECTION_TOPIC = "attack random", "predicted delta_e", "control surrogates"
FORMAT_1_RELEASE = "0.1.0"  # `format_version` is updated on a resume, and `versions` is not.
LEVEL_RATIO = 1.04  # Controls exist at the powers of this, so that patterns of similar ΔE share one capture.
MIN_DELTA_E = 0.01  # The grey control matches a fainter pattern.
MAX_POSE_COUNT = 8
CACHE_BATCH_SIZE = 32


@torch.no_grad()
def add_random_controls(run: RunContext, candidates: Sequence[GeneratedPattern]) -> None:
    """A control has its pattern's goal, `d_thr` and sampled poses. Its `variant` names that pattern's method."""
    if not run.fits or run.store.metadata.versions.get("labrig") == FORMAT_1_RELEASE:
        return
    store, keys = run.store, _select_surrogates(run)
    model_files = [run.fits[key].model for key in keys]
    pose_models = [run.get_pose_model(key) for key in keys]
    patterns = [item for item in candidates if item.attack.name not in CONTROL_METHODS and not item.record.is_unmoved]

    def predict_paths(paths: list[str]) -> Iterator[float]:
        for path in paths:
            yield predict_delta_e(pose_models, to_tensor(store.load_image(path), run.models.backend.device))

    def create_controls(levels: list[int], seed: int, _: object) -> list[PatternOutput]:
        (image,) = to_images(create_random_pattern(pose_models, LEVEL_RATIO ** levels[0], seed))
        return [PatternOutput(pattern=store.save_image(PATTERN_PREFIX, image))]

    paths = {item.record.pattern: item.record.pattern for item in patterns}
    topic = f"{PREDICTION_TOPIC} {compute_key(model_files)}"
    delta_e = store.get_or_compute(topic, paths, predict_paths, CACHE_BATCH_SIZE)
    patterns = [item for item in patterns if delta_e[item.record.pattern] >= MIN_DELTA_E]
    levels = [round(math.log(delta_e[item.record.pattern], LEVEL_RATIO)) for item in patterns]
    outputs = run.tasks.run_cached_tasks(TaskSpec(CONTROL_TOPIC, model_files, PatternOutput), levels, create_controls)
    controls = {}
    for item, output in zip(patterns, outputs, strict=True):
        record = PatternRecord(
            method=RandomControl.name,
            variant=get_method_name(item.record),
            d_thr=item.record.d_thr,
            target=item.record.target,
            target_name=item.record.target_name,
            pattern=output.pattern,
        )
        controls[record] = replace(item, record=record)
    run.patterns += controls.values()


def _select_surrogates(run: RunContext) -> list[SurrogateKey]:
    """Return evenly spaced poses of the light model, which is the most accurate, or else of the first surrogate.

    The selection is cached, so that an extension keeps the existing controls.
    """
    keys_by_name = group_by(run.fits, lambda key: key.name)
    keys = keys_by_name.get(DEFAULT_SURROGATE) or next(iter(keys_by_name.values()))
    keys = keys[:: math.ceil(len(keys) / MAX_POSE_COUNT)]
    stored_hashes = run.store.get_or_compute(SELECTION_TOPIC, {"keys": list(map(compute_key, keys))}, list, 1)["keys"]
    return [key for key in run.fits if compute_key(key) in stored_hashes] or keys
