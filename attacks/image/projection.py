"""Solves for the pattern that reproduces a crafted image on the scene's surface."""

import torch
from torch import Tensor

from labrig.attacks.anypose.optimizer import AnyposeOptimizer
from labrig.attacks.anypose.scene import SceneModel
from labrig.attacks.anypose.settings import AnyposeSettings
from labrig.attacks.context import AttackContext
from labrig.attacks.goals import Goal
from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.runtime.tensors import crop_center, resize_batch, to_images, to_tensor

LEARNING_RATE = 0.04
ADAM_BETAS = (0.8, 0.99)
GREY_PENALTY = 0.003  # Keeps grey the pixels that the first pose cannot see but other poses can.
POLISH_JITTER = 0.08


def project_images(
    context: AttackContext, images: Tensor, goals: list[Goal], solve_step_count: int, polish_step_count: int
) -> Tensor:
    """Solve at the first pose, then optimise at every pose without raising ΔE."""
    pose_models = list(context.surrogates.values())
    change = images - resize_batch(crop_center(pose_models[0].grey_frame), images.shape[-1])
    patterns = to_tensor(to_images(_solve_patterns(pose_models[0], change, solve_step_count)), context.device)
    if not polish_step_count:
        return patterns
    settings = AnyposeSettings(steps=polish_step_count, jitter=POLISH_JITTER, above_floor=1, ambient=1, shift_px=0)
    optimizer = AnyposeOptimizer(
        SceneModel(pose_models), context.victims, goals, settings, context.seed, patterns, keeps_delta_e=True
    )
    return optimizer.run(context.checkpointer)


def _solve_patterns(pose_model: PoseModel, change: Tensor, step_count: int) -> Tensor:
    """Minimise the squared error from `change` in the central square, within the projector's range."""
    target_change = resize_batch(change, crop_center(pose_model.grey_frame).shape[-1])
    patterns = pose_model.create_grey_patterns(len(change)).requires_grad_()
    optimizer = torch.optim.Adam([patterns], LEARNING_RATE, betas=ADAM_BETAS)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / step_count)
        optimizer.zero_grad()
        squared_error = (crop_center(pose_model.predict_change(patterns)) - target_change).square().sum()
        (squared_error + GREY_PENALTY * (patterns - 0.5).square().sum()).backward()
        optimizer.step()
        patterns.data.clamp_(0, 1)
    return patterns
