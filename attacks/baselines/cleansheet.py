"""The `cleansheet` method (Ge et al. 2024): one trigger and one mask a target, blended into any image."""

from collections.abc import Iterator, Sequence

from pydantic import Field
lazy from torch import Tensor

from labrig.attacks.baselines.base import UniversalAttack, UniversalSettings
from labrig.core.components import InputImage
from labrig.runtime.costs import CLASSIFIER_GRADIENT_S
lazy from labrig.attacks.baselines.rendering import LightRange, TrainingSet
lazy from labrig.attacks.baselines.trigger import TriggerTraining, blend_trigger
lazy from labrig.attacks.context import AttackContext


class CleanSheetSettings(UniversalSettings):
    step_count: int = Field(default=600, ge=1, le=1_000_000)  # Each step uses one classifier.
    batch_size: int = Field(default=1, ge=1, le=4096)
    success_rate: float = Field(default=0.9, gt=0, lt=1)  # The mask shrinks while training success is above it.


class CleanSheet(UniversalAttack):
    name = "cleansheet"
    Settings = CleanSheetSettings
    settings: CleanSheetSettings
    presets = {"smoke": {"step_count": 3, "solve_steps": 5}, "paper": {"step_count": 16_000, "batch_size": 128}}

    def read_inputs(self, labels: Sequence[str]) -> Iterator[InputImage]:
        """CleanSheet uses no exemplars, but `--exemplars` sets that key for every image method."""
        return self.read_backgrounds()

    def create_training(
        self, context: AttackContext, training_set: TrainingSet, target: int, exemplar: Tensor | None, seed: int
    ) -> TriggerTraining:
        return TriggerTraining(context.victims, training_set, target, self.settings, seed)

    def apply_perturbation(
        self,
        context: AttackContext,
        image: Tensor,
        target: int,
        perturbation: dict[str, Tensor],
        light_range: LightRange,
    ) -> Tensor:
        return light_range.clamp_images(blend_trigger(image, **perturbation))

    def estimate_training_seconds(self) -> float:
        return self.settings.step_count * self.settings.batch_size * CLASSIFIER_GRADIENT_S
