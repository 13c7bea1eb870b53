"""A program from `torch.export.save` as a classifier: `PATH.pt2`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
lazy from torch.export.passes import move_to_device_pass

from labrig.core.errors import InputError
from labrig.victims.classifier import InspectedClassifier, LoadedNetwork
from labrig.victims.outputs import get_named_outputs
from labrig.victims.preprocessing import InputFormat

TRAINING_ARGUMENTS = ("training", "train")


class ExportedClassifier(InspectedClassifier):
    is_acceleratable = False  # Its layers are nodes of a graph, and not modules.

    def load_network(self, model: str, pretrained: bool) -> LoadedNetwork:
        program = torch.export.load(Path(model).expanduser())
        inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        if len(inputs) != 1 or inputs[0].ndim != 4 or inputs[0].shape[1] not in (1, 3):
            shapes = ", ".join(str(tuple(getattr(value, "shape", ()))) for value in inputs)
            raise InputError(f"its inputs have the shapes {shapes}. Export it with one input, N x 3 x H x W.")
        if node := next(filter(_is_in_training_mode, program.graph.nodes), None):
            raise InputError(f"it was exported in training mode ({node.name}). Call eval(), and export it again.")
        has_dynamic_batch = isinstance(inputs[0].shape[0], torch.SymInt)
        # A dynamic dimension converts to its size in the example input.
        batch_size, channel_count, height, width = map(int, inputs[0].shape)
        module = move_to_device_pass(program, self.backend.device).module()
        network = _ProgramNetwork(module, None if has_dynamic_batch else batch_size, inputs[0].dtype)
        return LoadedNetwork(network, InputFormat((height, width), channels="grey" if channel_count == 1 else "rgb"))


def run_in_batches(function: Callable[[Tensor], Any], inputs: Tensor, batch_size: int) -> dict[Any, Tensor]:
    """Run a graph whose batch size is fixed, padding the last batch. Returns its tensor outputs by key."""
    outputs = []
    for batch in inputs.split(batch_size):
        padded = torch.cat([batch, batch[-1:].expand(batch_size - len(batch), -1, -1, -1)])
        values = get_named_outputs(function(padded)).items()
        outputs.append(
            {key: _remove_padding(value, batch_size, len(batch)) for key, value in values if torch.is_tensor(value)}
        )
    return {key: torch.cat([output[key] for output in outputs]) for key in outputs[0]}


def _remove_padding(value: Tensor, batch_size: int, image_count: int) -> Tensor:
    has_batch_dimension = value.shape[:1] == (batch_size,)
    return value[:image_count] if has_batch_dimension else value[None]


class _ProgramNetwork(nn.Module):
    def __init__(self, program: nn.Module, batch_size: int | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.program, self._batch_size, self._dtype = program, batch_size, dtype

    def forward(self, inputs: Tensor) -> Any:
        inputs = inputs.to(self._dtype)
        return run_in_batches(self.program, inputs, self._batch_size) if self._batch_size else self.program(inputs)

    def train(self, mode: bool = True) -> Self:
        """An exported module raises an error here, because its mode is a part of its graph."""
        return self


def _is_in_training_mode(node: torch.fx.Node) -> bool:
    schema: Sequence[Any] = getattr(getattr(node.target, "_schema", None), "arguments", ())
    arguments: dict[str, Any] = dict(zip((argument.name for argument in schema), node.args, strict=False)) | node.kwargs
    return any(arguments.get(name) is True for name in TRAINING_ARGUMENTS) and arguments.get("p") != 0
