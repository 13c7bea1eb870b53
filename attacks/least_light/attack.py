"""The `least-light` method."""

from collections.abc import Sequence
from typing import Any

lazy import torch
lazy from torch import Tensor

from labrig.attacks.base import Attack
from labrig.attacks.goals import Goal
from labrig.attacks.least_light.settings import LEVEL_RATIO, MIN_DELTA_E, LeastLightSettings
from labrig.core.components import Artifact
from labrig.core.progress import Step
lazy from labrig.attacks.anypose.scene import SceneModel
lazy from labrig.attacks.context import AttackContext
lazy from labrig.attacks.least_light.optimizer import LeastLightOptimizer
lazy from labrig.runtime.checkpoint import Checkpointer

DECIMAL_PLACES = 4
SCALING_S = 0.1


class LeastLight(Attack):
    """Untargeted. Each classifier gets one optimisation, and a scaled copy of its pattern for each level.

    A pattern's `d_thr` is its nominal ΔE: that of level 0, as the surrogates predict it, times its scale.
    """

    name = "least-light"
    Settings = LeastLightSettings
    settings: LeastLightSettings
    presets = {"smoke": {"steps": 6}}

    @classmethod
    def get_optimization_topic(cls, variant: str) -> str:
        return f"optimise {cls.name} {variant}".strip()

    def get_goals(self) -> list[Goal]:
        return [Goal() for _ in self.settings.levels]

    def get_victim_groups(self) -> list[tuple[str, ...]]:
        return [(name,) for name in self.scope.classifiers]

    def prepare_goals(self, context: AttackContext, goals: list[Goal]) -> list[Goal]:
        _, delta_e = self._get_perturbation(context)
        return [Goal(d_thr=round(delta_e * LEVEL_RATIO**level, DECIMAL_PLACES)) for level in self.settings.levels]

    def generate_patterns(self, context: AttackContext, goals: list[Goal]) -> Tensor:
        perturbation, delta_e = self._get_perturbation(context)
        grey = next(iter(context.surrogates.values())).create_grey_patterns(1)
        return torch.cat([grey + (goal.d_thr or 0) / delta_e * perturbation for goal in goals]).clamp(0, 1)

    def get_settings_key(self, victim_names: tuple[str, ...]) -> Any:
        return self.settings.dump_stored_values(exclude={"levels"}), victim_names

    def estimate_steps(self) -> list[Step]:
        seconds = self.estimate_gradient_seconds(self.settings.steps) / len(self.get_goals())
        label = f"{self.name} {self.variant}".strip()
        topic = self.get_optimization_topic(self.variant)
        return [Step(topic, label, seconds), Step(self.task_topic, f"{label}: scale", SCALING_S)]

    def _get_perturbation(self, context: AttackContext) -> tuple[Tensor, float]:
        """Return level 0's difference from grey, which is finer than 8 bits, and its predicted ΔE."""
        (victim,) = context.victims

        def optimize(_: object, seed: int, checkpointer: Checkpointer) -> Sequence[Artifact]:
            scene = SceneModel(list(context.surrogates.values()))
            perturbation, delta_e = LeastLightOptimizer(scene, victim, self.settings, seed).run(checkpointer)
            return [context.workspace.save_tensors({"perturbation": perturbation, "delta_e": torch.tensor(delta_e)})]

        key, inputs = self.get_settings_key((victim.name,)), list(context.grey_frames.values())
        topic = self.get_optimization_topic(self.variant)
        (artifact,) = context.workspace.run_cached_tasks(topic, key, [inputs], optimize)
        tensors = context.workspace.load_tensors(artifact)
        return tensors["perturbation"], max(float(tensors["delta_e"]), MIN_DELTA_E)
