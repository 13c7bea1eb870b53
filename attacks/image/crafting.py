"""Runs an ImageAttack's two cached stages: features for each target, then crafting for each image."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from platformdirs import user_cache_path
from safetensors import SafetensorError
from torch import Tensor

from labrig.attacks.context import AttackContext
from labrig.attacks.image.base import IMAGE_SIZE, ImageAttack
from labrig.core.components import Artifact
from labrig.core.files import write_atomically
from labrig.core.hashing import compute_key
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.serialization import deserialize_tensors, serialize_tensors
from labrig.runtime.tensors import crop_center, resize_batch, to_images
from labrig.runtime.validation import validate_images


class FeatureTask(NamedTuple):
    """Hashed into a task key as a list, so the order of the fields may not change."""

    target: int
    exemplars: list[Artifact]


class CraftingTask(NamedTuple):
    """Hashed into a task key as a list, so the order of the fields may not change."""

    image: Artifact
    target: int
    features: Artifact


def run_crafting(
    attack: ImageAttack, context: AttackContext, images: Sequence[Artifact], targets: Sequence[int]
) -> list[Artifact]:
    """Return one crafted image for each image and target."""
    workspace = context.workspace

    def craft_batch(tasks: list[CraftingTask], seed: int, checkpointer: Checkpointer) -> list[Artifact]:
        clean = torch.cat([resize_batch(crop_center(context.load_images([task.image])), IMAGE_SIZE) for task in tasks])
        crafted = attack.craft_images(
            replace(context, seed=seed, checkpointer=checkpointer),
            clean,
            torch.tensor([task.target for task in tasks], device=context.device),
            [workspace.load_tensors(task.features) for task in tasks],
        )
        validated = validate_images(crafted, clean.shape, f"The method {attack.name!r}")
        return [workspace.save_image(image) for image in to_images(validated)]

    features = _compute_features(attack, context, list(dict.fromkeys(targets)))
    tasks = [CraftingTask(image, target, features[target]) for image, target in zip(images, targets, strict=True)]
    return workspace.run_cached_tasks(
        attack.crafting_topic, attack.get_crafting_key(), tasks, craft_batch, context.backend.batch_size
    )


def _compute_features(attack: ImageAttack, context: AttackContext, targets: list[int]) -> dict[int, Artifact]:
    def compute_batch(tasks: list[FeatureTask], seed: int, checkpointer: Checkpointer) -> list[Artifact]:
        task_context = replace(context, seed=seed, checkpointer=checkpointer)
        return [context.workspace.save_tensors(_get_features(attack, task_context, task)) for task in tasks]

    attack.prepare_targets(context, targets)
    tasks = [FeatureTask(target, attack.get_exemplars(target)) for target in targets]
    artifacts = context.workspace.run_cached_tasks(
        attack.features_topic, attack.get_features_key(), tasks, compute_batch
    )
    return dict(zip(targets, artifacts, strict=True))


def _get_features(attack: ImageAttack, context: AttackContext, task: FeatureTask) -> dict[str, Tensor]:
    if cache_path := _get_cache_path(attack, context, task):
        with suppress(OSError, SafetensorError):
            return deserialize_tensors(cache_path.read_bytes())
    exemplars = np.stack([context.workspace.load_image(image) for image in task.exemplars]) if task.exemplars else None
    features = attack.compute_target_features(context, task.target, exemplars)
    if cache_path:
        with suppress(OSError):  # A cluster's home directory may be read-only.
            write_atomically(cache_path, serialize_tensors(features))
    return features


def _get_cache_path(attack: ImageAttack, context: AttackContext, task: FeatureTask) -> Path | None:
    if not attack.shares_features_between_sessions:
        return None
    weights_hashes = [model.weights_hash for model in context.auxiliary_models.values()]
    weights_hashes += [victim.fingerprint for victim in context.victims]
    if None in weights_hashes:
        return None
    key = compute_key(attack.features_topic, attack.get_features_key(), weights_hashes, task)
    return user_cache_path("labrig") / "features" / f"{task.target}-{key}.safetensors"
