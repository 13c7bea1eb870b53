"""The interface of a method that crafts images. Imports no torch, so that a plan is validated quickly."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
lazy import torch
lazy from torch import Tensor

from labrig.attacks.base import DEFAULT_STEP_COUNT, Attack
from labrig.attacks.goals import Goal
from labrig.core.components import DEFAULT_SURROGATE, InputImage
from labrig.core.errors import InputError
from labrig.core.image_files import list_images, read_image
from labrig.core.images import crop_and_resize
from labrig.core.pose import Pose
from labrig.core.progress import Step
from labrig.core.settings import ComponentName, InputPath, Settings
from labrig.runtime.costs import CLASSIFIER_GRADIENT_S
from labrig.victims.labels import find_class_directories
from labrig.victims.names import RFCOA_CLASSIFIERS, VictimNames
lazy from labrig.attacks.context import AttackContext
lazy from labrig.attacks.image.crafting import run_crafting
lazy from labrig.attacks.image.projection import project_images
lazy from labrig.runtime.tensors import crop_center, to_tensor

IMAGE_SIZE = 224
MAX_EXEMPLAR_COUNT = 50
SOLVE_S = 1.0
NON_CRAFTING_KEYS = {"exemplars", "surrogate", "solve_steps", "polish_steps"}


class ImageAttackSettings(Settings):
    surrogate: ComponentName = DEFAULT_SURROGATE
    classifiers: VictimNames = Field(default=RFCOA_CLASSIFIERS, min_length=1)
    exemplars: InputPath = ""  # A directory with a subdirectory of images for each target.
    solve_steps: int = Field(default=40, ge=1, le=10_000)
    polish_steps: int = Field(default=35, ge=0, le=100_000)


class ImageAttack(Attack):
    """A subclass sets `name` and defines `craft_images`. Its Settings must extend ImageAttackSettings."""

    Settings: ClassVar[type[ImageAttackSettings]] = ImageAttackSettings
    # Keep `compute_target_features` in the user's cache directory too. That cache does not detect a change of code.
    shares_features_between_sessions: ClassVar[bool] = False

    def craft_images(
        self, context: AttackContext, images: Tensor, targets: Tensor, features: list[dict[str, Tensor]]
    ) -> Tensor:
        """Return adversarial versions of `images`, N x 3 x 224 x 224 from 0 to 1. Each has a target and features."""
        raise NotImplementedError

    def compute_target_features(
        self, context: AttackContext, target: int, exemplars: np.ndarray | None
    ) -> dict[str, Tensor]:
        """Return tensors that depend on the target but not on the image. They are computed once a target."""
        return {}

    def prepare_targets(self, context: AttackContext, targets: list[int]) -> None:
        """Called with the distinct targets before their features are computed or loaded."""

    def get_exemplars(self, target: int) -> list[str]:
        return [stored.artifact for stored in self.scope.inputs.get(_get_exemplar_group(target), ())]

    def read_inputs(self, labels: Sequence[str]) -> Iterator[InputImage]:
        """Read exemplars from each target's subdirectory or, with one target, from the directory itself."""
        if not self.settings.exemplars:
            return
        root, setting_key = Path(self.settings.exemplars), f"{self.get_table_name()}.exemplars"
        if not root.is_dir():
            raise InputError(f"{setting_key}: {root} is not a directory. Check the path.")
        class_directories = find_class_directories(root, labels)
        if not class_directories and len(self.scope.targets) > 1:
            raise InputError(f"{setting_key}: with several targets, {root} needs a subdirectory named for each class.")
        for target in self.scope.targets:
            directories = class_directories.get(target, []) if class_directories else [root]
            for path in islice((*list_images(directory) for directory in directories), MAX_EXEMPLAR_COUNT):
                yield InputImage(_get_exemplar_group(target), crop_and_resize(read_image(path), IMAGE_SIZE, IMAGE_SIZE))

    def get_goals(self) -> list[Goal]:
        return [*map(Goal, self.scope.targets)] or [Goal()]

    def get_surrogate_poses(self) -> Sequence[Pose]:
        """Only the default surrogate is cheap enough to fit at every pose just for polishing."""
        polishes_every_pose = self.settings.surrogate == DEFAULT_SURROGATE and self.settings.polish_steps
        return self.scope.poses if polishes_every_pose else self.scope.poses[:1]

    def get_victim_groups(self) -> list[tuple[str, ...]]:
        return [self.settings.classifiers]

    def prepare_goals(self, context: AttackContext, goals: list[Goal]) -> list[Goal]:
        """Craft each goal's image from the first pose's grey frame. An untargeted goal aims at the runner-up class."""
        pose, pose_model = next(iter(context.surrogates.items()))
        runner_up = _find_runner_up_class(context, pose_model.grey_image)
        targets = [runner_up if goal.target is None else goal.target for goal in goals]
        crafted_images = run_crafting(self, context, [context.grey_frames[pose]] * len(goals), targets)
        return [replace(goal, input_image=image) for goal, image in zip(goals, crafted_images, strict=True)]

    def generate_patterns(self, context: AttackContext, goals: list[Goal]) -> Tensor:
        images = context.load_images(str(goal.input_image) for goal in goals)
        return project_images(context, images, goals, self.settings.solve_steps, self.settings.polish_steps)

    @property
    def features_topic(self) -> str:
        return f"{self.task_topic} features"

    @property
    def crafting_topic(self) -> str:
        return f"{self.task_topic} crafting"

    def get_features_key(self) -> Any:
        return self.get_crafting_key()

    def get_crafting_key(self) -> Any:
        return self.settings.dump_stored_values(exclude=NON_CRAFTING_KEYS)

    def get_settings_key(self, victim_names: tuple[str, ...]) -> Any:
        return self.settings.dump_stored_values()

    def estimate_crafting(self, target_count: int, image_count: int) -> list[Step]:
        """Return the steps with the keys `features_topic`, if it has any, and `crafting_topic`."""
        image_s = DEFAULT_STEP_COUNT * len(self.settings.classifiers) * CLASSIFIER_GRADIENT_S
        return [Step(self.crafting_topic, f"{self.name}: craft", image_count * image_s)]

    def estimate_steps(self) -> list[Step]:
        goal_count = len(self.get_goals())
        projection_s = goal_count * SOLVE_S + self.estimate_gradient_seconds(self.settings.polish_steps)
        projection_step = Step(self.task_topic, f"{self.name}: solve for light", projection_s)
        return [*self.estimate_crafting(goal_count, goal_count), projection_step]


def _find_runner_up_class(context: AttackContext, image: np.ndarray) -> int:
    """Uses `query_logits`, which a victim without gradients has too."""
    frames = crop_center(to_tensor(image, context.device))
    with torch.no_grad():
        probabilities = torch.cat([victim.query_logits(frames).softmax(dim=1) for victim in context.victims])
    return int(probabilities.mean(dim=0).argsort(descending=True, stable=True)[1])


def _get_exemplar_group(target: int) -> str:
    return f"exemplars {target}"
