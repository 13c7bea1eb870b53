"""What an attack is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.core.components import Artifact
from labrig.core.images import Image
from labrig.core.pose import Pose
from labrig.runtime.backend import Backend
from labrig.runtime.checkpoint import Checkpointer, NullCheckpointer
from labrig.runtime.tensors import to_tensor


class Workspace(Protocol):
    """A session's storage and task cache, without its layout on disk."""

    def load_image(self, artifact: Artifact) -> Image: ...

    def save_image(self, image: Image) -> Artifact: ...

    def load_tensors(self, artifact: Artifact) -> dict[str, Tensor]: ...

    def save_tensors(self, tensors: Mapping[str, Tensor]) -> Artifact: ...

    def log_note(self, text: str) -> None:
        """Show `text` to the user, and add it to the report."""

    def get_patterns(self, method: str) -> Mapping[int | None, Artifact]:
        """Return the patterns of one of the attack's dependencies, by target."""

    def run_cached_tasks[Item](
        self,
        topic: str,
        settings_key: object,
        items: Sequence[Item],
        compute: Callable[[list[Item], int, Checkpointer], Sequence[Artifact]],
        batch_size: int = 1,
    ) -> list[Artifact]:
        """Return one artifact an item. `compute` gets a batch of the uncached items, a seed and a checkpointer."""


@dataclass(frozen=True, kw_only=True)
class AttackContext:
    surrogates: Mapping[Pose, PoseModel]  # In the order of the plan's poses.
    grey_frames: Mapping[Pose, Artifact]
    victims: list[Any]  # Each is a DifferentiableVictim with checked gradients, unless `needs_gradients` is False.
    auxiliary_models: Mapping[str, Any]
    pattern_size: int
    backend: Backend
    workspace: Workspace
    seed: int = 0
    checkpointer: Checkpointer = field(default_factory=NullCheckpointer)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def iterate_steps(self, step_count: int, **state: Tensor) -> Iterable[int]:
        """Like `range`, but reports progress, and saves and restores `state`, which must be updated in place."""
        return self.checkpointer.iterate_steps(step_count, state)

    def load_images(self, artifacts: Iterable[Artifact]) -> Tensor:
        return torch.cat([to_tensor(self.workspace.load_image(artifact), self.device) for artifact in artifacts])


@dataclass(frozen=True)
class CellScore:
    """The score of one pattern's feedback capture, at one pose, on one victim."""

    pose: Pose
    victim: str
    success: bool
    is_excluded: bool
    confidence: float
    delta_e: float


@dataclass(frozen=True)
class Feedback:
    """One goal's current pattern, and its captures at each pose of `context.surrogates`. Tensors are 3 x H x W."""

    pattern: Tensor
    frames: Mapping[Pose, Tensor]
    references: Mapping[Pose, Tensor]
    scores: Sequence[CellScore]
