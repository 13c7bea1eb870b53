"""The `rfcoa` method."""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import torch
lazy from torch import Tensor

from labrig.attacks.base import AuxiliaryModel
from labrig.attacks.image.base import ImageAttack
from labrig.attacks.rfcoa.settings import RfcoaSettings
from labrig.core.progress import Step
from labrig.runtime.costs import CLASSIFIER_GRADIENT_S
from labrig.victims.labels import get_class_name
lazy from labrig.attacks.context import AttackContext
lazy from labrig.attacks.rfcoa.autoencoder import Autoencoder
lazy from labrig.attacks.rfcoa.features import disentangle_features
lazy from labrig.attacks.rfcoa.fusion import FUSION_VARIANTS
lazy from labrig.metrics.lpips import load_trunk

AUTOENCODER_KEY = "autoencoder"
LATENT_KEY = "latent"
FEATURE_SETTINGS = {"classifiers", "autoencoder", "variant", "size", "feature_steps"}
DECODER_GRADIENT_S, DECODER_REFERENCE_SIZE = 0.45, 112
EXTRA_DECODER_PASS_COUNT = 3  # For each image: encoding, saliency, and the few decodes of our variant.


class Rfcoa(ImageAttack):
    name = "rfcoa"
    task_topic = "rfcoa"
    crafting_topic = "rfcoa fusion"
    Settings = RfcoaSettings
    settings: RfcoaSettings
    presets = {
        "smoke": {"size": 48, "feature_steps": 2, "fusion_steps": 3, "solve_steps": 5, "polish_steps": 2},
        "paper": {"variant": "paper", "feature_steps": 1500, "fusion_steps": 1500},
    }
    shares_features_between_sessions = True

    def get_auxiliary_models(self) -> Mapping[str, AuxiliaryModel]:
        name, size = self.settings.autoencoder, self.settings.size
        return {AUTOENCODER_KEY: AuxiliaryModel(name, lambda backend: Autoencoder(name, size, backend))}

    def prepare_targets(self, context: AttackContext, targets: list[int]) -> None:
        if self.settings.lpips_alex:  # Report missing weights before the features are computed.
            load_trunk("alex", context.device)
        labels = context.victims[0].labels
        if names := [get_class_name(labels, target) for target in targets if not self.get_exemplars(target)]:
            context.workspace.log_note(
                f"With no exemplars, RFCoA synthesises the features of {', '.join(names)} from its classifiers."
            )

    def compute_target_features(
        self, context: AttackContext, target: int, exemplars: np.ndarray | None
    ) -> dict[str, Tensor]:
        autoencoder = context.auxiliary_models[AUTOENCODER_KEY]
        latent = disentangle_features(
            target, exemplars, autoencoder, context.victims, self.settings, context.checkpointer
        )
        return {LATENT_KEY: latent}

    def craft_images(
        self, context: AttackContext, images: Tensor, targets: Tensor, features: list[dict[str, Tensor]]
    ) -> Tensor:
        latents = torch.cat([tensors[LATENT_KEY] for tensors in features])
        autoencoder = context.auxiliary_models[AUTOENCODER_KEY]
        # An image for projection is the whole frame, and is never seen as a print.
        settings = self.settings.model_copy(update={"min_scale": 1.0}) if context.surrogates else self.settings
        fusion_class = FUSION_VARIANTS[settings.variant]
        fusion = fusion_class(images, latents, targets, autoencoder, context.victims, settings, context.seed)
        return fusion.run(context.checkpointer)

    def get_features_key(self) -> Any:
        return self.settings.dump_stored_values(include=FEATURE_SETTINGS)

    def estimate_crafting(self, target_count: int, image_count: int) -> list[Step]:
        ensemble_s = len(self.settings.classifiers) * CLASSIFIER_GRADIENT_S
        decoder_s = DECODER_GRADIENT_S * (self.settings.size / DECODER_REFERENCE_SIZE) ** 2
        target_s = self.settings.feature_steps * (ensemble_s + decoder_s)
        image_s = self.settings.fusion_steps * (ensemble_s + decoder_s if self.variant == "paper" else ensemble_s)
        image_s += EXTRA_DECODER_PASS_COUNT * decoder_s
        return [
            Step(self.features_topic, "rfcoa: disentangle features", target_count * target_s),
            Step(self.crafting_topic, "rfcoa: fuse features", image_count * image_s),
        ]
