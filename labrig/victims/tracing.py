"""Observes the operations that a network runs. It works on modules and exported programs alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

CONVOLUTIONS = ("conv2d", "convolution", "_convolution")
# For each operation with learned weights, the position of its data argument.
DATA_POSITIONS = {
    **dict.fromkeys([*CONVOLUTIONS, "linear", "mm", "matmul", "batch_norm", "native_batch_norm"], 0),
    **dict.fromkeys(["cudnn_batch_norm", "_native_batch_norm_legit_no_training", "native_layer_norm"], 0),
    "addmm": 1,
}


def get_operation_name(operation: Any) -> str:
    """Return `round` for torch.round, Tensor.round_ and aten.round.default."""
    return getattr(operation, "__name__", "").partition(".")[0].removesuffix("_")


def find_learned_input(name: str, arguments: tuple[Any, ...]) -> int | None:
    """Return the position of the data argument, or None for an operation that may be a part of preprocessing."""
    if name not in DATA_POSITIONS or len(arguments) <= max(1, DATA_POSITIONS[name]):
        return None
    is_image_filter = name in CONVOLUTIONS and arguments[1].shape[0] == arguments[0].shape[1] <= 3
    return None if is_image_filter else DATA_POSITIONS[name]


class OperationTrace(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.first_layer_input: Tensor | None = None
        self.last_sigmoid_output: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = get_operation_name(func)
        if self.first_layer_input is None and (position := find_learned_input(name, args)) is not None:
            self.first_layer_input = args[position].clone()
        output = func(*args, **(kwargs or {}))
        if name == "sigmoid":
            self.last_sigmoid_output = output
        return output


@torch.no_grad()
def trace_network(network: Callable[[Tensor], Any], inputs: Tensor) -> OperationTrace:
    with OperationTrace() as trace:
        network(inputs)
    return trace
