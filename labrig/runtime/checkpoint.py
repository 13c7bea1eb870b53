"""Progress reporting and checkpointing for optimisation loops."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor

from labrig.core.files import write_atomically
from labrig.runtime.serialization import deserialize_tensors, serialize_tensors

CHECKPOINT_INTERVAL_S = 15.0
STEP_KEY = "__step__"


class Checkpointer(Protocol):
    """Callback interface for progress reporting and checkpointing in optimisation loops."""

    def iterate_steps(self, step_count: int, state: Mapping[str, Tensor]) -> Iterable[int]:
        """Yield the indices of the remaining steps.

        `state` is every tensor that carries over between steps. The loop must update them in place, and they may be
        overwritten from a checkpoint before the first index is yielded.
        """


class NullCheckpointer:
    def iterate_steps(self, step_count: int, state: Mapping[str, Tensor]) -> Iterable[int]:
        return range(step_count)


class FileCheckpointer:
    """Saves each loop of one task to its own file in `directory`, every CHECKPOINT_INTERVAL_S seconds."""

    def __init__(self, directory: Path, task_key: str, report_progress: Callable[[float], None]) -> None:
        self._directory = directory
        self._task_key = task_key
        self._report_progress = report_progress
        self._loop_count = 0

    def iterate_steps(self, step_count: int, state: Mapping[str, Tensor]) -> Iterator[int]:
        path = self._directory / f"{self._task_key}-{self._loop_count}.safetensors"
        self._loop_count += 1
        first_step, last_save_time = restore_checkpoint(path, state), time.monotonic()
        for step in range(first_step, step_count):
            if time.monotonic() > last_save_time + CHECKPOINT_INTERVAL_S:
                write_atomically(path, serialize_tensors({**state, STEP_KEY: torch.tensor(step)}))
                last_save_time = time.monotonic()
            self._report_progress(step / step_count)
            yield step

    def delete_checkpoints(self) -> None:
        for path in self._directory.glob(f"{self._task_key}*.safetensors"):
            path.unlink()


@torch.no_grad()
def restore_checkpoint(path: Path, state: Mapping[str, Tensor]) -> int:
    """Load `path` into `state`, and return its step. A missing, corrupt or mismatched file gives step 0."""
    try:
        saved_state = deserialize_tensors(path.read_bytes())
        step = int(saved_state.pop(STEP_KEY))
    except FileNotFoundError, SafetensorError, KeyError:
        return 0
    if {name: tensor.shape for name, tensor in saved_state.items()} != {name: t.shape for name, t in state.items()}:
        return 0
    for name, tensor in state.items():
        tensor.copy_(saved_state[name])
    return step
