"""The `grey` control: no attack, scored as an untargeted one. It shows what the camera's noise alone achieves."""

from collections.abc import Sequence

lazy import torch

from labrig.attacks.base import Attack
from labrig.attacks.goals import Goal
from labrig.core.images import GREY_LEVEL
from labrig.core.pose import Pose
lazy from labrig.attacks.context import AttackContext


class GreyControl(Attack):
    name = "grey"

    def get_goals(self) -> list[Goal]:
        return [Goal()]

    def get_surrogate_poses(self) -> Sequence[Pose]:
        return ()

    def get_victim_groups(self) -> list[tuple[str, ...]]:
        return [()]

    def generate_patterns(self, context: AttackContext, goals: list[Goal]) -> torch.Tensor:
        return torch.full((len(goals), 3, context.pattern_size, context.pattern_size), GREY_LEVEL / 255)
