"""The `anypose` method."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

lazy import torch
lazy from torch import Tensor

from labrig.attacks.anypose.settings import GREY_START, AnyposeSettings
from labrig.attacks.base import Attack
from labrig.attacks.goals import Goal
from labrig.core.progress import Step
lazy from labrig.attacks.anypose.optimizer import AnyposeOptimizer
lazy from labrig.attacks.anypose.scene import SceneModel
lazy from labrig.attacks.context import AttackContext, CellScore, Feedback

MIN_TARGET_CONFIDENCE = 0.25  # A targeted success with less confidence may not survive the next frame's noise.
BUDGET_TOLERANCE = 0.005
EXPECTED_EVALUATED_FRACTION = 0.7  # Cells that hold are skipped in most steps.
EXPECTED_REFINED_FRACTION = 1 / 2


class Anypose(Attack):
    name = "anypose"
    task_topic = "anypose"
    Settings = AnyposeSettings
    settings: AnyposeSettings
    presets = {"smoke": {"steps": 7, "round_steps": 2}, "paper": {"steps": 560, "rounds": 2}}

    def get_goals(self) -> list[Goal]:
        return [replace(goal, d_thr=self.settings.fixed_budget) for goal in super().get_goals()]

    @property
    def variant(self) -> str:
        """Names a denoised budget that the user gave, so that reports never pool two of them."""
        limit = self.settings.delta_e_denoised or self.settings.delta_e_p99
        limits = limit if isinstance(limit, tuple) else (limit,)
        return f"{self.settings.measure} {'/'.join(f'{value:g}' for value in limits)}" if limit else ""

    def get_victim_groups(self) -> list[tuple[str, ...]]:
        return [tuple(dict.fromkeys(self.scope.classifiers + self.settings.helpers))]

    def get_dependencies(self) -> Sequence[str]:
        return () if self.settings.start == GREY_START else (self.settings.start,)

    def prepare_goals(self, context: AttackContext, goals: list[Goal]) -> list[Goal]:
        budget, noise_floor = self.settings.fixed_budget, _get_noise_floor(context)
        if budget and budget <= noise_floor:
            context.workspace.log_note(
                f"anypose.budget {budget:g} is not above the noise floor of {noise_floor:.2f}, so patterns stay grey."
            )
        if self.settings.start == GREY_START:
            return goals
        start_patterns = context.workspace.get_patterns(self.settings.start)
        return [replace(goal, input_image=start_patterns.get(goal.target)) for goal in goals]

    def generate_patterns(self, context: AttackContext, goals: list[Goal]) -> Tensor:
        scene, start = _create_scene(context), None
        if self.settings.start != GREY_START:
            grey = scene.create_grey_patterns(1)
            start = torch.cat([context.load_images([goal.input_image]) if goal.input_image else grey for goal in goals])
        optimizer = AnyposeOptimizer(scene, context.victims, goals, self.settings, context.seed, start)
        return optimizer.run(context.checkpointer)

    @property
    def feedback_round_count(self) -> int:
        return self.settings.rounds

    def get_refinement_settings(
        self, context: AttackContext, goal: Goal, scores: list[CellScore]
    ) -> AnyposeSettings | None:
        """A goal that fails in any cell gets `round_steps`. Any other is rescaled, if it may exceed its budget."""
        min_confidence = 0.0 if goal.target is None else MIN_TARGET_CONFIDENCE
        if not all(score.is_excluded or (score.success and score.confidence >= min_confidence) for score in scores):
            return self.settings.model_copy(update={"rounds": 0})
        if self.settings.budget == "least":
            return None
        max_delta_e = self.settings.get_limit(goal.target is not None, _get_noise_floor(context)) + BUDGET_TOLERANCE
        if self.settings.measure == "delta_e" and fmean(score.delta_e for score in scores) <= max_delta_e:
            return None
        return self.settings.model_copy(update={"rounds": 0, "round_steps": 0})

    def refine_patterns(self, context: AttackContext, goals: list[Goal], feedback: list[Feedback]) -> Tensor:
        patterns = torch.stack([item.pattern for item in feedback])
        frames = [torch.stack([item.frames[pose] for item in feedback]) for pose in context.surrogates]
        references = [torch.stack([item.references[pose] for item in feedback]) for pose in context.surrogates]
        scene = _create_scene(context)
        scene.apply_feedback(patterns, frames, references)
        settings = self.settings.model_copy(update={"steps": self.settings.round_steps, "rate": self.settings.rate / 2})
        optimizer = AnyposeOptimizer(
            scene, context.victims, goals, settings, context.seed, patterns, keeps_delta_e=settings.budget == "least"
        )
        return optimizer.run(context.checkpointer)

    def get_settings_key(self, victim_names: tuple[str, ...]) -> Any:
        return self.settings.dump_stored_values(exclude={"rounds", "round_steps"}), victim_names

    def estimate_steps(self) -> list[Step]:
        seconds = EXPECTED_EVALUATED_FRACTION * self.estimate_gradient_seconds(self.settings.steps)
        return [Step(self.task_topic, self.name, seconds)]

    def estimate_refinement_seconds(self) -> float:
        return EXPECTED_REFINED_FRACTION * self.estimate_gradient_seconds(self.settings.round_steps)


def _create_scene(context: AttackContext) -> SceneModel:
    return SceneModel(list(context.surrogates.values()), list(context.surrogates))


def _get_noise_floor(context: AttackContext) -> float:
    return fmean(pose_model.noise_floor for pose_model in context.surrogates.values())
