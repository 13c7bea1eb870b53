"""The `copy-paste` method (Casper et al. 2022): one opaque patch a target, made by a generator."""

from collections.abc import Mapping

from pydantic import Field
lazy from torch import Tensor

from labrig.attacks.base import AuxiliaryModel
from labrig.attacks.baselines.base import UniversalAttack, UniversalSettings
from labrig.attacks.rfcoa.settings import RfcoaSettings
from labrig.runtime.costs import CLASSIFIER_GRADIENT_S
lazy from labrig.attacks.baselines.patch_generator import PatchGenerator
lazy from labrig.attacks.baselines.patch_training import PatchTraining, paste_at_grid_positions
lazy from labrig.attacks.baselines.queries import QueryObjective
lazy from labrig.attacks.baselines.rendering import LightRange, TrainingSet
lazy from labrig.attacks.context import AttackContext

GENERATOR_KEY = "copy-paste generator"
GENERATOR_GRADIENT_S = 0.1


class CopyPasteSettings(UniversalSettings):
    autoencoder: str = RfcoaSettings.model_fields["autoencoder"].default
    patch_size: int = Field(default=74, ge=16, le=160)  # In pixels of 224. The published size is 85 of 256.
    step_count: int = Field(default=100, ge=0, le=100_000)  # 0 pastes the first exemplar unchanged.
    placement_count: int = Field(default=1, ge=1, le=4096)  # For each step and classifier.


class CopyPaste(UniversalAttack):
    name = "copy-paste"
    Settings = CopyPasteSettings
    settings: CopyPasteSettings
    presets = {"smoke": {"step_count": 1, "solve_steps": 5}, "paper": {"step_count": 64, "placement_count": 32}}

    def get_auxiliary_models(self) -> Mapping[str, AuxiliaryModel]:
        name = self.settings.autoencoder
        return {GENERATOR_KEY: AuxiliaryModel(name, lambda backend: PatchGenerator(name, backend))}

    def create_training(
        self, context: AttackContext, training_set: TrainingSet, target: int, exemplar: Tensor | None, seed: int
    ) -> PatchTraining:
        generator = context.auxiliary_models[GENERATOR_KEY]
        return PatchTraining(generator, context.victims, training_set, target, exemplar, self.settings, seed)

    def apply_perturbation(
        self,
        context: AttackContext,
        image: Tensor,
        target: int,
        perturbation: dict[str, Tensor],
        light_range: LightRange,
    ) -> Tensor:
        objective = QueryObjective(context.victims, image, target, light_range)
        objective.score_candidates(paste_at_grid_positions(image, **perturbation))
        return objective.best_image

    def estimate_training_seconds(self) -> float:
        gradient_count = self.settings.placement_count * len(self.settings.classifiers) + 1
        return self.settings.step_count * (gradient_count * CLASSIFIER_GRADIENT_S + GENERATOR_GRADIENT_S)
