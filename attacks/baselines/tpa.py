"""The `tpa` method (PatchAttack, Yang et al. 2020): squares of the target's texture, placed by a learned policy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field
lazy from torch import Tensor

from labrig.attacks.base import AuxiliaryModel
from labrig.attacks.baselines.base import QueryAttack, QuerySettings
from labrig.attacks.image.base import IMAGE_SIZE
from labrig.core.errors import InputError
from labrig.core.progress import Step
from labrig.runtime.costs import CLASSIFIER_GRADIENT_S
from labrig.victims.labels import find_class, get_class_name, get_imagenet_labels
lazy from labrig.attacks.baselines.loops import run_loops
lazy from labrig.attacks.baselines.patch_search import PatchSearch
lazy from labrig.attacks.baselines.queries import QueryObjective
lazy from labrig.attacks.baselines.textures import ClassTextures, GramTextures, TextureNetwork
lazy from labrig.attacks.context import AttackContext

NETWORK_KEY, NETWORK_REPOSITORY = "tpa texture network", "timm/vgg16.tv_in1k"
TEXTURES_KEY = "textures"
TEXTURE_SETTINGS = {"classifiers", "texture_count", "texture_size", "texture_steps"}
VGG_GRADIENT_S = 1.5 * CLASSIFIER_GRADIENT_S


class TpaSettings(QuerySettings):
    patch_count: int = Field(default=10, ge=1, le=100)
    patch_area: float = Field(default=0.035, ge=0.001, le=0.08)  # A fraction of the image. 0.08 is a side of 63 px.
    step_count: int = Field(default=4, ge=1, le=10_000)  # For each patch.
    sample_count: int = Field(default=6, ge=2, le=2000)  # Queries in each step.
    texture_count: int = Field(default=3, ge=1, le=50)
    texture_size: int = Field(default=96, ge=64, le=IMAGE_SIZE)
    texture_steps: int = Field(default=200, ge=1, le=100_000)


class Tpa(QueryAttack):
    name = "tpa"
    Settings = TpaSettings
    settings: TpaSettings
    presets = {
        "smoke": {
            **{"patch_count": 2, "step_count": 1, "sample_count": 2, "solve_steps": 5},
            **{"texture_count": 1, "texture_size": 64, "texture_steps": 1},
        },
        "paper": {
            **{"step_count": 50, "sample_count": 500},
            **{"texture_count": 30, "texture_size": IMAGE_SIZE, "texture_steps": 10_000},
        },
    }

    def get_auxiliary_models(self) -> Mapping[str, AuxiliaryModel]:
        return {NETWORK_KEY: AuxiliaryModel(NETWORK_REPOSITORY, lambda backend: TextureNetwork(backend))}

    def prepare_targets(self, context: AttackContext, targets: list[int]) -> None:
        labels = context.victims[0].labels
        for target in (target for target in targets if not self.get_exemplars(target)):
            name = get_class_name(labels, target)
            if _find_imagenet_class(context, target) is None:
                source = "those of a random ImageNet class, which makes a weak attack. Set tpa.exemplars"
            else:
                source = "synthesised from VGG-16's logit"
            context.workspace.log_note(f"With no exemplars, TPA's textures for {name} are {source}.")

    def compute_target_features(
        self, context: AttackContext, target: int, exemplars: np.ndarray | None
    ) -> dict[str, Tensor]:
        network = context.auxiliary_models[NETWORK_KEY]
        synthesis: ClassTextures | GramTextures
        if exemplars is not None:
            synthesis = GramTextures(network, exemplars, self.settings, context.seed)
        else:
            if (class_index := _find_imagenet_class(context, target)) is None:
                class_index = context.seed % len(get_imagenet_labels())
            synthesis = ClassTextures(network, class_index, self.settings, context.seed)
        run_loops([synthesis], context.checkpointer)
        return {TEXTURES_KEY: synthesis.get_textures()}

    def create_search(
        self, objective: QueryObjective, image: Tensor, features: dict[str, Tensor], seed: int
    ) -> PatchSearch:
        return PatchSearch(objective, features[TEXTURES_KEY], self.settings, seed)

    def count_queries(self) -> int:
        return self.settings.patch_count * self.settings.step_count * self.settings.sample_count

    def get_features_key(self) -> Any:
        return self.settings.dump_stored_values(include=TEXTURE_SETTINGS)

    def estimate_crafting(self, target_count: int, image_count: int) -> list[Step]:
        image_equivalents = self.settings.texture_count * (self.settings.texture_size / IMAGE_SIZE) ** 2
        target_s = self.settings.texture_steps * (image_equivalents if self.settings.exemplars else 1) * VGG_GRADIENT_S
        texture_step = Step(self.features_topic, "tpa: synthesise textures", target_count * target_s)
        return [texture_step, *super().estimate_crafting(target_count, image_count)]


def _find_imagenet_class(context: AttackContext, target: int) -> int | None:
    labels = context.victims[0].labels
    if tuple(labels) == get_imagenet_labels():
        return target
    name = get_class_name(labels, target)
    try:
        return None if name.strip().isdecimal() else find_class(name, get_imagenet_labels())
    except InputError:
        return None
