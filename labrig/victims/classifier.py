"""A torch network as a victim, with its own preprocessing, output format and labels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from labrig.core.errors import InputError
from labrig.runtime.acceleration import accelerate_network
from labrig.runtime.backend import Backend
from labrig.runtime.optimization import seed_global_generator
from labrig.runtime.serialization import hash_weights
from labrig.runtime.validation import validate_tensor
from labrig.victims.base import DifferentiableVictim
from labrig.victims.checkpoints import CheckpointDetails, load_checkpoint
from labrig.victims.labels import get_imagenet_labels, standardize_labels
from labrig.victims.names import VictimName
from labrig.victims.options import load_model_options
from labrig.victims.outputs import LogitsNetwork, detect_activation, get_named_outputs, select_output_key
from labrig.victims.preprocessing import IMAGENET_MEAN, IMAGENET_STD, InputFormat, Preprocessor, infer_normalization
from labrig.victims.probes import create_probe_frames
from labrig.victims.tracing import OperationTrace, trace_network

INSPECTION_FRAME_COUNT = 2

type Precision = Literal["plain", "exact", "approximate"]  # As loaded; sped up for scoring; sped up for attacks.


@dataclass(frozen=True)
class LoadedNetwork:
    network: nn.Module
    input_format: InputFormat
    labels: Sequence[str] | None = None  # None means that the model does not name its classes.


class NetworkVictim(DifferentiableVictim):
    """What classifiers and detectors share. A subclass defines `load_network`, and sets `_tensor_network`."""

    is_acceleratable: ClassVar[bool] = True
    _tensor_network: nn.Module  # `network`, adapted to return one tensor.

    def __init__(self, name: VictimName, backend: Backend) -> None:
        super().__init__(name, backend)
        self.options, weights_path = load_model_options(name), Path(name.weights_path).expanduser()
        if name.weights_path and not weights_path.is_file():
            raise InputError(f"the weights file {name.weights_path} does not exist. Correct the path.")
        loaded, details = self.load_network(name.model, pretrained=not name.weights_path), CheckpointDetails()
        if name.weights_path:
            details = load_checkpoint(loaded.network, weights_path, self.options.weights_key)
        self.network = loaded.network.eval().requires_grad_(False).to(backend.device)
        self._given_labels = self.options.labels or self._get_own_labels(loaded, details) or details.labels
        normalization = details.normalization or loaded.input_format.normalization
        input_format = replace(loaded.input_format, normalization=normalization).apply_options(self.options)
        self._accelerated_networks: dict[Precision, Callable[[Tensor], Tensor]] = {}
        self.input_size = max(input_format.size)
        self.preprocess = Preprocessor(self._complete_input_format(input_format)).to(backend.device)

    def load_network(self, model: str, pretrained: bool) -> LoadedNetwork:
        raise NotImplementedError

    @cached_property
    def weights_hash(self) -> str:
        return hash_weights(self.network)

    def get_code_objects(self) -> Iterable[Any]:
        return [*super().get_code_objects(), *(*type(module).__mro__ for module in self.network.modules())]

    def _get_own_labels(self, loaded: LoadedNetwork, details: CheckpointDetails) -> Sequence[str] | None:
        return None if details.is_head_resized else loaded.labels

    def _complete_input_format(self, input_format: InputFormat) -> InputFormat:
        return input_format

    def _run_network(self, frames: Tensor, precision: Precision) -> Tensor:
        if precision == "plain" or not self.is_acceleratable:
            return self._tensor_network(self.preprocess(frames))
        if precision not in self._accelerated_networks:
            probe = self.preprocess(create_probe_frames(1, self.backend.device))
            dtype = torch.float32 if precision == "exact" else self.backend.dtype
            self._accelerated_networks[precision] = accelerate_network(
                self._tensor_network, probe, self.backend, dtype, approximate=precision == "approximate"
            )
        return self._accelerated_networks[precision](self.preprocess(frames))


class Classifier(NetworkVictim):
    """A subclass defines `load_network` for one source of models."""

    def __init__(self, name: VictimName, backend: Backend) -> None:
        super().__init__(name, backend)
        self._tensor_network = self._create_logits_network()
        self.labels = self._select_labels(len(self.probe_output))

    @property
    def logits_network(self) -> nn.Module:
        """Maps `preprocess(frames)` to logits, without speed-ups."""
        return self._tensor_network

    def compute_logits(self, frames: Tensor) -> Tensor:
        return self._run_network(frames, "approximate")

    def compute_exact_logits(self, frames: Tensor) -> Tensor:
        return self._run_network(frames, "exact")

    def compute_plain_logits(self, frames: Tensor) -> Tensor:
        return self._run_network(frames, "plain")

    def _compute_probe_output(self, frames: Tensor) -> list[float]:
        return validate_tensor(self.compute_plain_logits(frames), [1, None], self.description)[0].tolist()

    def _create_logits_network(self) -> nn.Module:
        return self.network

    def _select_labels(self, class_count: int) -> Sequence[str]:
        if labels := self._given_labels:
            if len(labels) != class_count:
                raise InputError(
                    f"it has {class_count} outputs but {len(labels)} class names, from {labels[0]!r} to "
                    f"{labels[-1]!r}. Give one name an output."
                )
            return standardize_labels(labels)
        if class_count == len(get_imagenet_labels()):
            return get_imagenet_labels()
        return tuple(f"class {index}" for index in range(class_count))


class InspectedClassifier(Classifier):
    """A model from no known library. Its normalisation and output format are found by running it."""

    def get_first_layer_input(self, inputs: Tensor) -> Tensor | None:
        return trace_network(self.network, inputs).first_layer_input

    def run_with_sigmoid_output(self, inputs: Tensor) -> tuple[Any, Tensor | None]:
        """Return the network's output, and that of its last sigmoid."""
        with OperationTrace() as trace:
            return self.network(inputs), trace.last_sigmoid_output

    def _get_own_labels(self, loaded: LoadedNetwork, details: CheckpointDetails) -> Sequence[str] | None:
        return loaded.labels

    def _complete_input_format(self, input_format: InputFormat) -> InputFormat:
        if self.options.mean:
            return input_format
        shape = (INSPECTION_FRAME_COUNT, input_format.channel_count, *input_format.size)
        with seed_global_generator(0, self.backend.device):
            normalization = infer_normalization(
                lambda value: self.get_first_layer_input(torch.full(shape, value, device=self.backend.device)),
                input_format.normalization,
            )
        if normalization is None:
            if input_format.channels != "rgb":
                raise InputError(
                    f"its input is {input_format.channels}, and it does not state its normalisation. Set mean and std."
                )
            self.assumptions = [
                f"{self.name} neither normalises its input nor states a mean and std, so it gets ImageNet's. If it was "
                "trained with others, set them."
            ]
        return replace(input_format, normalization=normalization or (IMAGENET_MEAN, IMAGENET_STD))

    @torch.no_grad()
    def _create_logits_network(self) -> nn.Module:
        inputs = self.preprocess(create_probe_frames(INSPECTION_FRAME_COUNT, self.backend.device))
        with seed_global_generator(0, self.backend.device):
            output, sigmoid_output = self.run_with_sigmoid_output(inputs)
        class_count = len(self._given_labels or get_imagenet_labels())
        key = select_output_key(output, len(inputs), class_count, self.options.output_key)
        scores = get_named_outputs(output)[key].float().reshape(len(inputs), -1)
        return LogitsNetwork(self.network, key, detect_activation(scores, sigmoid_output)).eval()
