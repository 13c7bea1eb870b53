"""The interface of a method. Imports no torch, so that a plan is validated quickly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

lazy from torch import Tensor

from labrig.attacks.goals import Goal
from labrig.core.components import Component
from labrig.core.pose import Pose
from labrig.core.progress import Step
from labrig.core.settings import Settings
from labrig.runtime.costs import CLASSIFIER_GRADIENT_S
lazy from labrig.attacks.context import AttackContext, CellScore, Feedback

DEFAULT_STEP_COUNT = 50


@dataclass(frozen=True)
class AuxiliaryModel:
    """A network other than a victim. It is loaded before the first capture, and must have a `weights_hash`."""

    name: str  # A Hugging Face repository or a local path; `--trust` applies to it.
    load: Callable[[Any], Any]  # Takes the Backend.


class Attack(Component):
    """A subclass sets `name` and defines `generate_patterns`. Every other method has a default."""

    needs_gradients: ClassVar[bool] = True  # If false, `context.victims` are as loaded, and may not be differentiable.
    allows_any_pattern_size: ClassVar[bool] = False

    # What it needs.

    def get_goals(self) -> list[Goal]:
        untargeted_goals = [Goal()] if self.scope.untargeted else []
        return [*untargeted_goals, *map(Goal, self.scope.targets)]

    def get_surrogate_name(self) -> str:
        return getattr(self.settings, "surrogate", self.scope.default_surrogate)

    def get_surrogate_poses(self) -> Sequence[Pose]:
        return self.scope.poses

    def get_victim_groups(self) -> list[tuple[str, ...]]:
        """Return groups of victim names. Each group is attacked together, and gets its own pattern for each goal."""
        return [self.scope.classifiers]

    def get_auxiliary_models(self) -> Mapping[str, AuxiliaryModel]:
        """Return the networks for `context.auxiliary_models`. session.json stores each hash under its key."""
        return {}

    def get_dependencies(self) -> Sequence[str]:
        """Return the names of the methods whose patterns `prepare_goals` reads."""
        return ()

    # What it does.

    def prepare_goals(self, context: AttackContext, goals: list[Goal]) -> list[Goal]:
        """Do the work that precedes `generate_patterns`, and return the goals with their `input_image` set."""
        return goals

    def generate_patterns(self, context: AttackContext, goals: list[Goal]) -> Tensor | Sequence[Tensor]:
        """Return len(goals) x 3 x pattern_size x pattern_size values from 0 to 1."""
        raise NotImplementedError

    @property
    def feedback_round_count(self) -> int:
        return 0 if type(self).refine_patterns is Attack.refine_patterns else 1

    def get_refinement_settings(self, context: AttackContext, goal: Goal, scores: list[CellScore]) -> Settings | None:
        """Return the settings with which to refine this goal's pattern in a feedback round, or None to keep it."""
        return self.settings

    def refine_patterns(self, context: AttackContext, goals: list[Goal], feedback: list[Feedback]) -> Tensor:
        """Return new patterns, given captures of the current ones. Defining this makes the attack closed-loop."""
        raise NotImplementedError

    # How sessions store it.

    @property
    def task_topic(self) -> str:
        """Identifies this method's tasks in stored sessions, and is hashed into their keys and seeds."""
        return f"attack {self.name}"

    @property
    def variant(self) -> str:
        return str(getattr(self.settings, "variant", ""))

    def get_settings_key(self, victim_names: tuple[str, ...]) -> Any:
        """Return everything, other than the goal and the surrogates, that determines a pattern."""
        return self.settings.dump_stored_values(), victim_names

    def get_goal_key(self, goal: Goal) -> Any:
        return goal.get_identity(), goal.input_image

    # What it costs.

    def count_patterns(self) -> int:
        return len(self.get_goals()) * len(self.get_victim_groups())

    def estimate_steps(self) -> list[Step]:
        """Return the steps of `prepare_goals` and `generate_patterns`. The last has the key `task_topic`."""
        step_count = getattr(self.settings, "step_count", DEFAULT_STEP_COUNT)
        return [Step(self.task_topic, self.name, self.estimate_gradient_seconds(step_count))]

    def estimate_refinement_seconds(self) -> float:
        return self.estimate_steps()[-1].seconds

    def estimate_gradient_seconds(self, step_count: float) -> float:
        """Return the time for `step_count` gradients of every goal through every victim."""
        victim_count = sum(map(len, self.get_victim_groups()))
        return len(self.get_goals()) * step_count * victim_count * CLASSIFIER_GRADIENT_S
