"""Runs several optimisation loops as one, so that they share a checkpoint and a progress bar."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from labrig.runtime.checkpoint import Checkpointer


class Loop(Protocol):
    step_count: int
    state: dict[str, Tensor]  # Every tensor that carries over between steps. `run_step` updates them in place.

    def run_step(self, step: int) -> None: ...


class UniversalLoop(Loop, Protocol):
    def get_perturbation(self) -> dict[str, Tensor]: ...


def run_loops(loops: Sequence[Loop], checkpointer: Checkpointer) -> None:
    """Run each loop to its end, in order. All have the same `step_count`."""
    state = {f"{index}.{name}": tensor for index, loop in enumerate(loops) for name, tensor in loop.state.items()}
    step_count = loops[0].step_count
    for total_step in checkpointer.iterate_steps(len(loops) * step_count, state):
        loop_index, step = divmod(total_step, step_count)
        loops[loop_index].run_step(step)


def split_batch(total_count: int, max_count: int) -> list[int]:
    """Return the sizes of the parts over which a batch's gradient is accumulated."""
    return [min(max_count, total_count - start) for start in range(0, total_count, max_count)]
