"""Converts goals to the tensors that losses use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from labrig.attacks.goals import Goal
from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.victims.base import Victim


def get_goal_classes_and_signs(goals: Sequence[Goal], pose_model: PoseModel, victim: Victim) -> tuple[Tensor, Tensor]:
    """Return each goal's target with the sign 1 or, if it is untargeted, the clean label with the sign -1.

    On a detector, an untargeted goal raises the class `no object`, because another class would not be a success.
    """
    if victim.background_label is not None:
        goals = [Goal(victim.background_label) if goal.target is None else goal for goal in goals]
    has_untargeted_goal = any(goal.target is None for goal in goals)
    clean_label = victim.predict_images(pose_model.grey_image[None])[0].label if has_untargeted_goal else None
    classes = [clean_label if goal.target is None else goal.target for goal in goals]
    signs = [-1.0 if goal.target is None else 1.0 for goal in goals]
    return torch.tensor(classes, device=pose_model.device), torch.tensor(signs, device=pose_model.device)


def gather_class_values(values: Tensor, classes: Tensor) -> Tensor:
    """Return `values[i, classes[i]]` for each row."""
    return values.gather(1, classes[:, None])[:, 0]
