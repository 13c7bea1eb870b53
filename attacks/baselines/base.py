"""The base classes of the baselines. Imports no torch, so that a plan is validated quickly."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, field_validator
lazy import torch
lazy from torch import Tensor

from labrig.attacks.image.base import IMAGE_SIZE, NON_CRAFTING_KEYS, ImageAttack, ImageAttackSettings
from labrig.core.components import InputImage
from labrig.core.image_files import list_images, read_image
from labrig.core.images import crop_and_resize
from labrig.core.progress import Step
from labrig.core.settings import InputPath
from labrig.runtime.costs import CLASSIFIER_GRADIENT_S
lazy from labrig.attacks.baselines.loops import Loop, UniversalLoop, run_loops
lazy from labrig.attacks.baselines.queries import QueryObjective
lazy from labrig.attacks.baselines.rendering import LightRange, TrainingSet
lazy from labrig.attacks.context import AttackContext
lazy from labrig.runtime.tensors import to_images

MAX_BACKGROUND_COUNT = 2000
QUERY_S = CLASSIFIER_GRADIENT_S / 2


class BaselineSettings(ImageAttackSettings):
    polish_steps: int = Field(default=0, ge=0, le=100_000)  # Polishing runs anypose, so it is off for a baseline.


class QuerySettings(BaselineSettings):
    @field_validator("polish_steps")
    @classmethod
    def _refuse_polishing(cls, step_count: int) -> int:
        if step_count:
            raise ValueError("polishing uses gradients, and this method uses only scores. Leave it at 0")
        return step_count


class UniversalSettings(BaselineSettings):
    backgrounds: InputPath = ""  # A directory of photographs to train on.


class BaselineAttack(ImageAttack):
    def read_inputs(self, labels: Sequence[str]) -> Iterator[InputImage]:
        """Store the exemplars in groups of this method's own, so that they do not replace another method's."""
        for exemplar in super().read_inputs(labels):
            yield replace(exemplar, group=f"{self.name} {exemplar.group}")

    def get_exemplars(self, target: int) -> list[str]:
        return self.get_input_artifacts(f"exemplars {target}")

    def get_input_artifacts(self, group: str) -> list[str]:
        return [stored.artifact for stored in self.scope.inputs.get(f"{self.name} {group}", ())]


class QueryAttack(BaselineAttack):
    """A black-box method: it searches among candidate images, and reads only the victims' scores."""

    needs_gradients = False

    def create_search(self, objective: QueryObjective, image: Tensor, features: dict[str, Tensor], seed: int) -> Loop:
        """Return a loop that passes its candidates for `image`, 1 x 3 x 224 x 224, to `objective`."""
        raise NotImplementedError

    def count_queries(self) -> int:
        """Return the largest number of candidates for one image. Each goes to every victim."""
        raise NotImplementedError

    def craft_images(
        self, context: AttackContext, images: Tensor, targets: Tensor, features: list[dict[str, Tensor]]
    ) -> Tensor:
        light_range, objectives, searches = LightRange(context), [], []
        for index, image in enumerate(images.split(1)):
            objectives.append(QueryObjective(context.victims, image, int(targets[index]), light_range))
            searches.append(self.create_search(objectives[-1], image, features[index], context.seed + index))
        run_loops(searches, context.checkpointer)
        return torch.cat([objective.best_image for objective in objectives])

    def estimate_crafting(self, target_count: int, image_count: int) -> list[Step]:
        image_s = self.count_queries() * len(self.settings.classifiers) * QUERY_S
        return [Step(self.crafting_topic, f"{self.name}: search", image_count * image_s)]


class UniversalAttack(BaselineAttack):
    """Trains one perturbation a target on `backgrounds` or, without them, one on each image."""

    def create_training(
        self, context: AttackContext, training_set: TrainingSet, target: int, exemplar: Tensor | None, seed: int
    ) -> UniversalLoop:
        raise NotImplementedError

    def apply_perturbation(
        self,
        context: AttackContext,
        image: Tensor,
        target: int,
        perturbation: dict[str, Tensor],
        light_range: LightRange,
    ) -> Tensor:
        """Return `image`, 1 x 3 x 224 x 224, with the result of a training, within `light_range`."""
        raise NotImplementedError

    def estimate_training_seconds(self) -> float:
        raise NotImplementedError

    def read_inputs(self, labels: Sequence[str]) -> Iterator[InputImage]:
        yield from super().read_inputs(labels)
        yield from self.read_backgrounds()

    def read_backgrounds(self) -> Iterator[InputImage]:
        paths = list_images(Path(self.settings.backgrounds)) if self.settings.backgrounds else []
        if len(paths) > MAX_BACKGROUND_COUNT:  # A sorted data set has its first classes first, so take an even sample.
            paths = [paths[index * len(paths) // MAX_BACKGROUND_COUNT] for index in range(MAX_BACKGROUND_COUNT)]
        for path in paths:
            yield InputImage(f"{self.name} backgrounds", crop_and_resize(read_image(path), IMAGE_SIZE, IMAGE_SIZE))

    def get_crafting_key(self) -> Any:
        values = self.settings.dump_stored_values(exclude={*NON_CRAFTING_KEYS, "backgrounds"})
        return values, self.get_input_artifacts("backgrounds")

    def prepare_targets(self, context: AttackContext, targets: list[int]) -> None:
        if not self.get_input_artifacts("backgrounds"):
            context.workspace.log_note(
                f"With no backgrounds, {self.name} is trained on the image that it attacks, so it is not universal."
            )

    def compute_target_features(
        self, context: AttackContext, target: int, exemplars: np.ndarray | None
    ) -> dict[str, Tensor]:
        """Return the universal perturbation or, without backgrounds, the exemplar that each image's training needs."""
        exemplar = None if exemplars is None else context.load_images(self.get_exemplars(target)[:1])
        if not (artifacts := self.get_input_artifacts("backgrounds")):
            return {} if exemplar is None else {"exemplar": exemplar}
        backgrounds = np.stack([context.workspace.load_image(artifact) for artifact in artifacts])
        training_set = TrainingSet(backgrounds, context.device)
        training = self.create_training(context, training_set, target, exemplar, context.seed)
        run_loops([training], context.checkpointer)
        return training.get_perturbation()

    def craft_images(
        self, context: AttackContext, images: Tensor, targets: Tensor, features: list[dict[str, Tensor]]
    ) -> Tensor:
        light_range, perturbations = LightRange(context), features
        if not self.get_input_artifacts("backgrounds"):
            trainings = [
                self.create_training(
                    context,
                    TrainingSet(to_images(image), context.device, light_range),
                    int(targets[index]),
                    features[index].get("exemplar"),
                    context.seed + index,
                )
                for index, image in enumerate(images.split(1))
            ]
            run_loops(trainings, context.checkpointer)
            perturbations = [training.get_perturbation() for training in trainings]
        return torch.cat(
            [
                self.apply_perturbation(context, image, target, perturbation, light_range)
                for image, target, perturbation in zip(images.split(1), targets.tolist(), perturbations, strict=True)
            ]
        )

    def estimate_crafting(self, target_count: int, image_count: int) -> list[Step]:
        label, training_s = f"{self.name}: train", self.estimate_training_seconds()
        if not self.settings.backgrounds:
            return [Step(self.crafting_topic, label, image_count * training_s)]
        return [
            Step(self.features_topic, label, target_count * training_s),
            Step(self.crafting_topic, f"{self.name}: apply", image_count * len(self.settings.classifiers) * QUERY_S),
        ]
