"""The four methods that run CAPAA's Algorithm 1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

lazy from torch import Tensor

from labrig.attacks.base import Attack
from labrig.attacks.capaa.settings import CapaaSettings
from labrig.attacks.goals import Goal
from labrig.core.pose import Pose
from labrig.core.progress import Step
lazy from labrig.attacks.capaa.authors import AuthorsOptimizer
lazy from labrig.attacks.capaa.optimizer import CapaaOptimizer
lazy from labrig.attacks.context import AttackContext

SURROGATE_GRADIENT_S = 0.03


class Capaa(Attack):
    name = "capaa"
    task_topic = "capaa"
    table_name = "capaa"
    Settings = CapaaSettings
    settings: CapaaSettings
    presets = {"smoke": {"iterations": 5}, "paper": {"d_thr": (2, 3, 4, 5), "iterations": 200}}
    uses_attention: ClassVar[bool] = True
    uses_ensemble: ClassVar[bool] = True
    uses_raw_logit: ClassVar[bool] = False

    def get_goals(self) -> list[Goal]:
        thresholds = dict.fromkeys(self.settings.d_thr)
        return [replace(goal, d_thr=d_thr) for goal in super().get_goals() for d_thr in thresholds]

    def get_surrogate_poses(self) -> Sequence[Pose]:
        return self.scope.poses[:1]

    def get_victim_groups(self) -> list[tuple[str, ...]]:
        return [self.scope.classifiers] if self.uses_ensemble else [(name,) for name in self.scope.classifiers]

    def generate_patterns(self, context: AttackContext, goals: list[Goal]) -> Tensor:
        (pose_model,) = context.surrogates.values()
        optimizer_class = AuthorsOptimizer if self.settings.variant == "authors" else CapaaOptimizer
        optimizer = optimizer_class(
            pose_model, context.victims, goals, self.settings, self.uses_attention, self.uses_raw_logit
        )
        return optimizer.run(context.checkpointer)

    @property
    def variant(self) -> str:
        """Empty for Algorithm 1, so that its results pool with those of sessions that store no variant."""
        return "" if self.settings.variant == "paper" else self.settings.variant

    def get_settings_key(self, victim_names: tuple[str, ...]) -> Any:
        return self.settings.dump_stored_values(exclude={"d_thr"}), victim_names

    def get_goal_key(self, goal: Goal) -> Any:
        return goal.get_identity()

    def estimate_steps(self) -> list[Step]:
        surrogate_s = self.count_patterns() * self.settings.iterations * SURROGATE_GRADIENT_S
        return [
            Step(self.task_topic, self.name, self.estimate_gradient_seconds(self.settings.iterations) + surrogate_s)
        ]


class CapaaWithoutAttention(Capaa):
    name = "capaa-no-attention"
    task_topic = "capaa-no-attention"
    uses_attention = False


class SingleClassifierCapaa(Capaa):
    name = "capaa-single"
    task_topic = "capaa-single"
    uses_ensemble = False


class Spaa(Capaa):
    name = "spaa"
    task_topic = "spaa"
    uses_attention = False
    uses_ensemble = False
    uses_raw_logit = True
