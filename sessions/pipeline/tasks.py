"""Runs tasks whose outputs are cached in the session under a hash of their settings and inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from labrig.core.errors import InputError, PluginError
from labrig.core.hashing import compute_key, derive_seed
from labrig.core.progress import Progress
from labrig.runtime.checkpoint import Checkpointer, FileCheckpointer
from labrig.runtime.optimization import seed_global_generator
from labrig.sessions.storage.outputs import TaskOutput
from labrig.sessions.storage.records import Unit
from labrig.sessions.storage.store import SessionStore

CHECKPOINT_DIRECTORY = "checkpoints"

type ComputeBatch[Item, Output] = Callable[[list[Item], int, Checkpointer], Sequence[Output]]


@dataclass(frozen=True)
class TaskSpec[Output: TaskOutput]:
    """`topic` and `settings_key` are hashed into each task's key. `topic` is also the key of its progress step."""

    topic: str
    settings_key: object
    output_type: type[Output]
    batch_size: int = 1
    progress_range: tuple[float, float] = (0, 1)  # The part of the step that these tasks cover.


def split_progress(index: int, count: int) -> tuple[float, float]:
    return index / count, (index + 1) / count


class TaskRunner:
    def __init__(self, store: SessionStore, seed: int, device: torch.device, progress: Progress) -> None:
        self._store, self._seed, self._device, self._progress = store, seed, device, progress

    def run_cached_tasks[Item, Output: TaskOutput](
        self,
        spec: TaskSpec[Output],
        items: Sequence[Item],
        compute: ComputeBatch[Item, Output],
        get_item_key: Callable[[Item], object] = lambda item: item,
    ) -> list[Output]:
        """Return one output an item. `compute` gets a batch of the uncached items, a seed and a checkpointer.

        Each item is a unit of its own, so another machine may batch them differently.
        """
        units = self._store.index.units
        keys = [compute_key(spec.topic, self._seed, spec.settings_key, get_item_key(item)) for item in items]
        pending = {key: item for key, item in zip(keys, items, strict=True) if key not in units}
        batch_size = spec.batch_size
        while batch := dict(islice(pending.items(), batch_size)):
            completed_count = len(items) - len(pending)
            batch_range = completed_count / len(items), (completed_count + len(batch)) / len(items)
            try:
                self._run_batch(spec, batch, compute, batch_range)
            except torch.OutOfMemoryError as error:
                batch_size = _halve_batch_size(len(batch), error)
                continue
            for key in batch:
                del pending[key]
        self._report_progress(spec, 1)
        return [spec.output_type(**units[key].result) for key in keys]

    def _run_batch[Item, Output: TaskOutput](
        self,
        spec: TaskSpec[Output],
        batch: dict[str, Item],
        compute: ComputeBatch[Item, Output],
        batch_range: tuple[float, float],
    ) -> None:
        batch_key = compute_key(list(batch))
        checkpointer = FileCheckpointer(
            self._store.resolve_path(CHECKPOINT_DIRECTORY),
            batch_key,
            lambda fraction: self._report_progress(spec, _interpolate(batch_range, fraction)),
        )
        try:
            with seed_global_generator(derive_seed(batch_key), self._device):
                outputs = compute(list(batch.values()), derive_seed(batch_key), checkpointer)
        except PluginError:
            checkpointer.delete_checkpoints()  # The corrected plug-in must not continue from the faulty one's state.
            raise
        self._store.commit_units(
            [
                Unit(key=key, topic=spec.topic, files=tuple(filter(None, output.get_files())), result=vars(output))
                for key, output in zip(batch, outputs, strict=True)
            ]
        )
        checkpointer.delete_checkpoints()

    def _report_progress(self, spec: TaskSpec, fraction: float) -> None:
        self._progress.update(spec.topic, _interpolate(spec.progress_range, fraction))


def _interpolate(bounds: tuple[float, float], fraction: float) -> float:
    return bounds[0] * (1 - fraction) + bounds[1] * fraction


def _halve_batch_size(batch_size: int, error: Exception) -> int:
    if batch_size == 1:
        raise InputError(
            "device: the GPU has too little free memory for one task. Close other programs that use it, or continue "
            "with --device cpu."
        ) from error
    return batch_size // 2
