"""An ONNX file as a classifier: `PATH.onnx`. OpenCV runs it, and ONNX's reference implementation checks OpenCV."""

import ast
import hashlib
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
lazy import onnx
lazy from onnx.reference import ReferenceEvaluator
lazy from onnx2pytorch import ConvertModel

from labrig.core.errors import InputError
from labrig.victims.classifier import InspectedClassifier, LoadedNetwork
from labrig.victims.label_files import JSON_KEYS, convert_labels
from labrig.victims.outputs import LogitsNetwork
from labrig.victims.preprocessing import BYTE_RANGE, DEFAULT_INPUT_SIZE, InputFormat, Preprocessor
from labrig.victims.probes import create_probe_frames
from labrig.victims.sources.exported_program import run_in_batches

LEARNED_OPERATORS = ("Conv", "Gemm", "MatMul", "BatchNormalization")
# As a fraction of the output's range. Two correct runtimes may round a quantised model's activations differently.
RUNTIME_TOLERANCE = 0.02

type Runtime = Callable[[np.ndarray], Sequence[np.ndarray]]


class OnnxClassifier(InspectedClassifier):
    is_acceleratable = False
    network: OnnxNetwork
    _tensor_network: LogitsNetwork

    def load_network(self, model: str, pretrained: bool) -> LoadedNetwork:
        if not all(map(importlib.util.find_spec, ("onnx", "onnx2pytorch"))):
            raise InputError('ONNX models need the onnx extra. In a clone, run: pip install ".[onnx]"')
        graph = onnx.load(path := Path(model).expanduser(), format="protobuf")
        network = OnnxNetwork(graph, path)
        return LoadedNetwork(network, network.input_format, _read_labels(graph))

    @cached_property
    def weights_hash(self) -> str:
        digest, graph = hashlib.sha256(), self.network.model.graph
        for part in (*graph.node, *graph.initializer):  # A whole model may exceed protobuf's limit of 2 GB.
            digest.update(part.SerializeToString())
        return digest.hexdigest()

    def compute_traceable_logits(self, frames: Tensor) -> Tensor:
        return self._tensor_network.convert_output(self.network.run_translation(self.preprocess(frames)), len(frames))

    def get_first_layer_input(self, inputs: Tensor) -> Tensor | None:
        return self.network.get_first_layer_input(inputs[:1])

    def run_with_sigmoid_output(self, inputs: Tensor) -> tuple[Any, Tensor | None]:
        outputs, nodes = self.network(inputs), self.network.model.graph.node
        names = [node.output[0] for node in nodes if node.op_type == "Sigmoid" and node.output[0] in outputs]
        return outputs, outputs[names[0]] if names else None

    def _complete_input_format(self, input_format: InputFormat) -> InputFormat:
        if not self.network.takes_bytes:
            input_format = super()._complete_input_format(input_format)
        if self.assumptions and self.network.is_channels_last:
            raise InputError(
                "it comes from a framework whose models differ in their normalisation, and it does not state its own. "
                "Set mean and std in a TOML file."
            )
        if not self.network.select_runtime(Preprocessor(input_format)(create_probe_frames(1, torch.device("cpu")))):
            self.assumptions = [
                *self.assumptions,
                f"OpenCV cannot run {self.name} correctly, so ONNX's reference implementation does, which is slow.",
            ]
        return input_format


class OnnxNetwork(nn.Module):
    """Maps N x C x H x W inputs to the graph's outputs by name. It runs on the CPU."""

    def __init__(self, model: Any, path: Path) -> None:
        super().__init__()
        self.model, self._path = model, path
        initializer_names = {initializer.name for initializer in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in initializer_names]
        shapes = [[dimension.dim_value for dimension in value.type.tensor_type.shape.dim] for value in inputs]
        if len(shapes) != 1 or len(shapes[0]) != 4 or not {shapes[0][1], shapes[0][3]} & {1, 3}:
            raise InputError(f"its inputs have the shapes {shapes}. Export it with one input, N x 3 x H x W.")
        self._input_name, self._output_names = inputs[0].name, [value.name for value in model.graph.output]
        self._dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].type.tensor_type.elem_type)
        self.takes_bytes, self.is_channels_last = self._dtype == np.uint8, shapes[0][1] not in (1, 3)
        batch_size, *sizes = shapes[0]  # A dynamic dimension is 0.
        self._batch_size = max(1, batch_size)
        channel_count, height, width = (sizes[2], *sizes[:2]) if self.is_channels_last else sizes
        self.input_format = InputFormat(
            (height or DEFAULT_INPUT_SIZE, width or DEFAULT_INPUT_SIZE),
            BYTE_RANGE if self.takes_bytes else None,
            "grey" if channel_count == 1 else "rgb",
        )
        self._runtime: Runtime = self._run_reference

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        return self._run(self._runtime, inputs)

    def run_translation(self, inputs: Tensor) -> dict[str, Tensor]:
        """Run the graph's translation to torch. It serves only for gradients, which are checked against `forward`."""

        def run_batch(batch: Tensor) -> dict[str, Tensor]:
            output = self._translation(batch.permute(0, 2, 3, 1) if self.is_channels_last else batch)
            return dict(zip(self._output_names, [output] if torch.is_tensor(output) else output, strict=True))

        with warnings.catch_warnings(action="ignore"):  # The translator uses deprecated forms of indexing.
            return {
                name: value.to(inputs.device)
                for name, value in run_in_batches(run_batch, inputs.cpu(), self._batch_size).items()
            }

    def select_runtime(self, probe: Tensor) -> bool:
        """Use OpenCV if it loads the graph and agrees with the reference on `probe`. Return whether it does."""
        try:
            opencv_runtime = partial(self._run_opencv, cv2.dnn.readNetFromONNX(str(self._path)))
            actual = self._run(opencv_runtime, probe)
        except cv2.error:
            return False
        with suppress(NotImplementedError):  # The reference lacks some vendors' operators.
            for name, expected in self._run(self._run_reference, probe).items():
                tolerance = RUNTIME_TOLERANCE * float(expected.abs().max())
                if actual[name].numel() != expected.numel() or not torch.allclose(
                    actual[name].flatten().float(), expected.flatten().float(), rtol=0, atol=tolerance
                ):
                    return False
        self._runtime = opencv_runtime
        return True

    def get_first_layer_input(self, inputs: Tensor) -> Tensor | None:
        """Run the nodes that precede the first learned layer."""
        nodes = list(self.model.graph.node)
        index = next((index for index, node in enumerate(nodes) if node.op_type in LEARNED_OPERATORS), None)
        if index is None:
            return None
        used_names = {name for node in nodes[:index] for name in node.input}
        graph = onnx.helper.make_graph(
            nodes[:index],
            "preprocessing",
            [onnx.ValueInfoProto(name=self._input_name)],
            [onnx.ValueInfoProto(name=nodes[index].input[0])],
            [initializer for initializer in self.model.graph.initializer if initializer.name in used_names],
        )
        with suppress(NotImplementedError):
            evaluator: Any = ReferenceEvaluator(
                graph, opsets={item.domain: item.version for item in self.model.opset_import}
            )
            feed = {self._input_name: self._convert_inputs(inputs.expand(self._batch_size, -1, -1, -1))}
            return torch.tensor(evaluator.run(None, feed)[0].astype(np.float32))
        return None

    def _run(self, runtime: Runtime, inputs: Tensor) -> dict[str, Tensor]:
        def run_batch(batch: Tensor) -> dict[str, Tensor]:
            outputs = zip(self._output_names, runtime(self._convert_inputs(batch)), strict=True)
            return {name: torch.tensor(output, device=inputs.device) for name, output in outputs}

        return run_in_batches(run_batch, inputs.detach(), self._batch_size)

    def _convert_inputs(self, inputs: Tensor) -> np.ndarray:
        inputs = inputs.round().clamp(0, 255) if self.takes_bytes else inputs
        inputs = inputs.permute(0, 2, 3, 1) if self.is_channels_last else inputs
        return np.ascontiguousarray(inputs.cpu().numpy(), self._dtype)

    def _run_opencv(self, network: Any, inputs: np.ndarray) -> Sequence[np.ndarray]:
        network.setInput(inputs)
        return network.forward(self._output_names)

    def _run_reference(self, inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self._reference.run(None, {self._input_name: inputs})

    @cached_property
    def _translation(self) -> Callable[[Tensor], Any]:
        return ConvertModel(self.model, experimental=True).eval().requires_grad_(False).forward

    @cached_property
    def _reference(self) -> Any:
        return ReferenceEvaluator(self.model)


def _read_labels(model: Any) -> list[str] | None:
    """Exporters store the names as JSON or as a Python literal."""
    for entry in model.metadata_props:
        if entry.key in JSON_KEYS:
            with suppress(ValueError, SyntaxError):
                return convert_labels(ast.literal_eval(entry.value))
    return None
