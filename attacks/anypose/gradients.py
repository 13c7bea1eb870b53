"""anypose's adversarial gradient, in camera space, and the schedule that spends it on the cells that need it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.attacks.anypose.conditions import ConditionSampler
from labrig.attacks.anypose.scene import SceneModel
from labrig.attacks.goals import Goal
from labrig.attacks.objectives import gather_class_values, get_goal_classes_and_signs
from labrig.victims.base import DifferentiableVictim

TARGET_MARGIN = 2.0  # In logits.
HALF_RATE_MARGIN = 2.5  # A cell with this margin is evaluated in every second cycle.
MIN_EVALUATION_RATE = 0.15
MARGIN_RISE_WEIGHT = 0.5  # A cell's margin falls at once, and rises gradually, so one easy draw does not rest it.
TRANSFER_OTHERS_WEIGHT = 0.5


class AdversarialObjective:
    def __init__(
        self,
        scene: SceneModel,
        conditions: ConditionSampler,
        victims: Sequence[DifferentiableVictim],
        goals: Sequence[Goal],
        is_transfer: bool,
    ) -> None:
        self._conditions, self._victims, self._is_transfer = conditions, victims, is_transfer
        self._objectives = [
            [get_goal_classes_and_signs(goals, pose_model, victim) for victim in victims]
            for pose_model in scene.pose_models
        ]
        # Each is poses x victims x goals. A cell is evaluated when its credit reaches 1.
        self.margins = torch.zeros(len(scene.pose_models), len(victims), len(goals), device=scene.device)
        self.credits = torch.ones_like(self.margins)

    def select_cells(self, pose_index: int) -> Tensor | None:
        """Return victims x goals flags, or None for every cell. On a GPU, selecting would synchronise."""
        if self.margins.device.type != "cpu" or self._is_transfer:
            return None
        credits = self.credits[pose_index]
        credits += torch.sigmoid(HALF_RATE_MARGIN - self.margins[pose_index]).clamp(min=MIN_EVALUATION_RATE)
        is_selected = credits >= 1
        credits[is_selected] -= 1
        return is_selected

    def compute_gradient(
        self,
        pose_index: int,
        change: Tensor,
        goal_indices: Tensor,
        is_selected: Tensor | None,
        generator: torch.Generator,
    ) -> Tensor:
        """Return the gradient of the selected cells' losses. `change` has one row for each of `goal_indices`."""
        gradient = torch.zeros_like(change)
        for victim_index, victim in enumerate(self._victims):
            rows = slice(None) if is_selected is None else is_selected[victim_index, goal_indices]
            if not len(indices := goal_indices[rows]):
                continue
            logits = victim(self._conditions.render_frames(pose_index, change[rows], victim.input_size, generator))
            classes, signs = (values[indices] for values in self._objectives[pose_index][victim_index])
            margins, latest = (
                self.margins[pose_index, victim_index],
                victim.compute_margin(logits.detach(), classes, signs),
            )
            margins[indices] = torch.minimum(latest, margins[indices].lerp(latest, MARGIN_RISE_WEIGHT))
            gradient += torch.autograd.grad(self._compute_loss(logits, classes, signs).sum(), change)[0]
        return gradient

    def _compute_loss(self, logits: Tensor, classes: Tensor, signs: Tensor) -> Tensor:
        class_logits = gather_class_values(logits, classes)
        other_logits = logits.scatter(1, classes[:, None], -torch.inf).logsumexp(dim=1)
        if self._is_transfer:  # Unseen networks need the largest margin, so this loss does not saturate.
            return -signs * (class_logits - TRANSFER_OTHERS_WEIGHT * other_logits)
        return F.softplus(TARGET_MARGIN - signs * (class_logits - other_logits))
