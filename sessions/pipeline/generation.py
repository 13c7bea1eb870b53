"""Runs one attack on one group of victims, validates its patterns, and stores them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from labrig.attacks.base import Attack
from labrig.attacks.context import AttackContext
from labrig.attacks.goals import Goal
from labrig.core.errors import PluginError
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.tensors import resize_batch, to_images, to_tensor
from labrig.runtime.validation import guard_plugin, validate_images
from labrig.sessions.pipeline.attacked_victims import (
    blame_invalid_logits,
    extend_settings_key,
    get_record_fields,
    prepare_victims,
)
from labrig.sessions.pipeline.context import GeneratedPattern, RunContext
from labrig.sessions.pipeline.tasks import TaskSpec
from labrig.sessions.pipeline.workspace import create_attack_context
from labrig.sessions.plan.components import describe_component
from labrig.sessions.storage.files import PATTERN_PREFIX, PICTURE_PREFIX
from labrig.sessions.storage.outputs import PatternOutput
from labrig.sessions.storage.records import PatternRecord
from labrig.victims.labels import get_class_name

MAX_UNMOVED_LEVELS = 1


class PatternGenerator:
    def __init__(self, run: RunContext, attack: Attack, victim_names: tuple[str, ...]) -> None:
        self._run, self._attack, self._victim_names = run, attack, victim_names
        surrogate_keys = run.components.get_surrogate_keys(attack)
        self._model_files = [run.fits[key].model for key in surrogate_keys]
        self._description = describe_component(attack)
        self._victims = prepare_victims(run, attack, victim_names)
        self.context = create_attack_context(run, attack, victim_names, surrogate_keys)

    def generate_patterns(self, progress_range: tuple[float, float]) -> list[GeneratedPattern]:
        attack = self._attack
        with guard_plugin(self._description):
            goals = attack.prepare_goals(self.context, attack.get_goals())
            settings_key = attack.get_settings_key(self._victim_names)
        outputs = self.run_pattern_tasks(
            attack.task_topic, settings_key, goals, attack.generate_patterns, attack.get_goal_key, progress_range
        )
        return [
            GeneratedPattern(attack, goal, self._create_record(goal, output))
            for goal, output in zip(goals, outputs, strict=True)
        ]

    def run_pattern_tasks[Item](
        self,
        topic: str,
        settings_key: object,
        items: Sequence[Item],
        generate: Callable[[AttackContext, list[Item]], Tensor | Sequence[Tensor]],
        get_item_key: Callable[[Item], object],
        progress_range: tuple[float, float],
    ) -> list[PatternOutput]:
        def compute(batch: list[Item], seed: int, checkpointer: Checkpointer) -> list[PatternOutput]:
            with guard_plugin(self._description), blame_invalid_logits(self._victims):
                patterns = generate(replace(self.context, seed=seed, checkpointer=checkpointer), list(batch))
            return self._save_patterns(self._validate_patterns(patterns, len(batch)))

        batch_size = self.context.backend.batch_size
        task_key = extend_settings_key(self._run, self._victims, (settings_key, self._model_files))
        spec = TaskSpec(topic, task_key, PatternOutput, batch_size, progress_range)
        return self._run.tasks.run_cached_tasks(spec, items, compute, get_item_key)

    def _validate_patterns(self, patterns: object, expected_count: int) -> list[np.ndarray]:
        size = None if self._attack.allows_any_pattern_size else self.context.pattern_size
        if not isinstance(patterns, list | tuple):
            return list(to_images(validate_images(patterns, [expected_count, 3, size, size], self._description)))
        if len(patterns) != expected_count:
            raise PluginError(f"{self._description} returned {len(patterns)} patterns. Return {expected_count}.")
        return [to_images(validate_images(item, [3, size, size], self._description)[None])[0] for item in patterns]

    def _save_patterns(self, images: list[np.ndarray]) -> list[PatternOutput]:
        store, context = self._run.store, self.context
        expected_paths = [""] * len(images)
        if pose_model := next(iter(context.surrogates.values()), None):
            batch = torch.cat(
                [resize_batch(to_tensor(image, context.device), context.pattern_size) for image in images]
            )
            expected_paths = [store.save_image(PICTURE_PREFIX, frame) for frame in to_images(pose_model(batch))]
        return [
            PatternOutput(pattern=store.save_image(PATTERN_PREFIX, image), expected=expected_path)
            for image, expected_path in zip(images, expected_paths, strict=True)
        ]

    def _create_record(self, goal: Goal, output: PatternOutput) -> PatternRecord:
        labels = self._run.models.get_labels(self._run.plan)
        return PatternRecord(
            method=goal.method or self._attack.name,
            variant=self._attack.variant,
            source_names=self._victim_names,
            d_thr=goal.d_thr,
            target=goal.target,
            target_name="" if goal.target is None else get_class_name(labels, goal.target),
            pattern=output.pattern,
            pattern_name=goal.pattern_name,
            expected=output.expected,
            **get_record_fields(self._victims),
        )


def mark_failed_patterns(run: RunContext) -> None:
    """Flag each gradient attack's pattern that is flat or equal to its start, so that its cells are excluded."""
    for index, pattern in enumerate(run.patterns):
        record = pattern.record
        if pattern.attack.needs_gradients and record.source_names and _is_unmoved(run, pattern):
            run.patterns[index] = replace(pattern, record=replace(record, is_unmoved=True))
            run.log_note(
                f"{record.method} failed on {record.source} ({record.target_name or 'untargeted'}): its pattern is "
                "flat, or is the one that it started from. Its cells are excluded, as no evidence of robustness."
            )


def _is_unmoved(run: RunContext, pattern: GeneratedPattern) -> bool:
    image = run.store.load_image(pattern.record.pattern).astype(int)
    if np.ptp(image) <= MAX_UNMOVED_LEVELS:
        return True
    start = run.store.load_image(pattern.goal.input_image) if pattern.goal.input_image else None
    return start is not None and start.shape == image.shape and np.abs(image - start).max() <= MAX_UNMOVED_LEVELS
