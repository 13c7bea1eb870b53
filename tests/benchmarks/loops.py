"""Runs each optimisation loop outside a session, with a given checkpointer."""

from functools import cached_property
from itertools import batched

import numpy as np
import torch

import labrig
from labrig.attacks.anypose.optimizer import AnyposeOptimizer
from labrig.attacks.anypose.scene import SceneModel
from labrig.attacks.capaa.optimizer import CapaaOptimizer
from labrig.attacks.rfcoa.autoencoder import Autoencoder
from labrig.attacks.rfcoa.features import disentangle_features
from labrig.attacks.rfcoa.fusion import FUSION_VARIANTS
from labrig.calibration.decoding import compute_direct_light_mask
from labrig.calibration.surrogates.light.factory import make_light_patterns
from labrig.calibration.surrogates.light.fitting import fit_light_model
from labrig.calibration.surrogates.pcnet.training import PCNetTrainer, TrainingData
from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.core.images import make_flat_image
from labrig.runtime.tensors import crop_center, resize_batch
from labrig.sessions.plan.presets import PAPER_TARGETS
from tests.benchmarks.baselines import BaselineCapaaOptimizer, BaselinePCNetTrainer
from tests.support import capture_frames


class SkippingCheckpointer:
    def iterate_steps(self, step_count, state):
        return ()


class LoopInputs:
    def __init__(self, plan, models):
        self.plan, self.models, self.backend = plan, models, models.backend
        self.is_baseline = not self.backend.optimize_networks
        self.patterns = np.stack(make_light_patterns(256))
        with labrig.mock_rig() as rig:
            self.frames = capture_frames(rig, self.patterns)
            self.grey_frames = capture_frames(rig, [make_flat_image(128, 256)] * 2)

    @cached_property
    def light_model(self):
        return self.create_pose_model(fit_light_model(self.patterns, self.frames, self.backend.device))

    @cached_property
    def autoencoder(self):
        return Autoencoder(self.plan.rfcoa.autoencoder, self.plan.rfcoa.size, self.backend)

    def create_pose_model(self, surrogate):
        return PoseModel(surrogate, self.grey_frames, 256, self.backend.device)

    def get_goal_batches(self, count):
        """The authors run all their patterns as one batch."""
        goals = [labrig.Goal(target, 2.0) for target in (None, *PAPER_TARGETS)][-count:]
        return batched(goals, count if self.is_baseline else self.backend.batch_size, strict=False)


def run_pcnet(inputs, batch_size, checkpointer):
    data = TrainingData(inputs.patterns, inputs.frames, inputs.grey_frames[0], compute_direct_light_mask(inputs.frames))
    trainer_class = BaselinePCNetTrainer if inputs.is_baseline else PCNetTrainer
    settings = inputs.plan.pcnet.model_copy(update={"batch": batch_size})
    return trainer_class(data, settings, inputs.backend, 0).train(checkpointer)


def run_capaa(inputs, goal_count, checkpointer):
    pose_model = inputs.create_pose_model(run_pcnet(inputs, 1, SkippingCheckpointer()))
    optimizer_class = BaselineCapaaOptimizer if inputs.is_baseline else CapaaOptimizer
    victims = inputs.models.get_victims(inputs.plan.classifiers)
    for goals in inputs.get_goal_batches(goal_count):
        optimizer_class(pose_model, victims, goals, inputs.plan.capaa, uses_attention=False).run(checkpointer)


def run_anypose(inputs, goal_count, checkpointer):
    victims = inputs.models.get_victims(inputs.plan.classifiers)
    for goals in inputs.get_goal_batches(goal_count):
        AnyposeOptimizer(SceneModel([inputs.light_model]), victims, goals, inputs.plan.anypose, 0).run(checkpointer)


def run_features(inputs, _, checkpointer):
    victims = inputs.models.get_victims(inputs.plan.rfcoa.classifiers)
    disentangle_features(340, None, inputs.autoencoder, victims, inputs.plan.rfcoa, checkpointer)


def run_fusion(inputs, image_count, checkpointer):
    settings, victims = inputs.plan.rfcoa, inputs.models.get_victims(inputs.plan.rfcoa.classifiers)
    images = resize_batch(crop_center(inputs.light_model.grey_frame), 224).repeat(image_count, 1, 1, 1)
    targets = torch.full([image_count], 340, device=inputs.backend.device)
    latents = inputs.autoencoder.encode_images(images)
    FUSION_VARIANTS[settings.variant](images, latents, targets, inputs.autoencoder, victims, settings, 0).run(
        checkpointer
    )


LOOPS = {"pcnet": run_pcnet, "capaa": run_capaa, "anypose": run_anypose, "features": run_features, "rfcoa": run_fusion}
