"""Builds a faster equivalent of a frozen network, and keeps only the rewrites that reproduce it on a probe."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from labrig.runtime.backend import Backend
from labrig.runtime.folding import LayerCall, fold_batch_norms, record_layer_calls, replace_full_size_convolutions
from labrig.runtime.optimization import seed_global_generator
from labrig.runtime.quantization import use_int8
from labrig.runtime.tensors import broadcast_per_image
from labrig.runtime.winograd import use_winograd


class Tolerance(NamedTuple):
    """The largest L2 errors on the probe, relative to the plain network's values."""

    output: float
    gradient: float


# Rounding errors move a few ReLUs across zero, which changes the gradient far more than the output.
EXACT_TOLERANCE = Tolerance(output=1e-4, gradient=0.05)
APPROXIMATE_TOLERANCE = Tolerance(output=0.15, gradient=1.0)

type Rewrite = Callable[[RewrittenNetwork, Sequence[LayerCall]], None]  # Modifies the network in place.
type Stage = tuple[Sequence[Rewrite], Tolerance]


def accelerate_network(
    network: nn.Module, probe: Tensor, backend: Backend, dtype: torch.dtype, approximate: bool = False
) -> Callable[[Tensor], Tensor]:
    """Return a differentiable equivalent of `network` that computes in `dtype`, with float32 inputs and outputs.

    `probe` is a typical input. `network` must return one tensor, and is not modified. With `approximate`, the result
    may compute in int8: its output and gradient then suit an optimisation, but not scoring.
    """
    if not backend.optimize_networks or any(map(_has_hooks, network.modules())):
        return network
    exact_rewrites: list[Rewrite] = [fold_batch_norms, replace_full_size_convolutions, _set_channels_last]
    stages: list[Stage] = [(exact_rewrites, EXACT_TOLERANCE)]
    if dtype != torch.float32:
        stages.append(([lambda rewritten, _: rewritten.set_dtype(dtype)], APPROXIMATE_TOLERANCE))
    elif backend.uses_x86_kernels and approximate and backend.allows_int8:
        stages.append(([_set_int8, use_winograd], APPROXIMATE_TOLERANCE))
    elif backend.uses_x86_kernels:
        exact_rewrites.append(use_winograd)
    return AcceleratedNetwork(network, probe, backend, stages, expects_gradients=approximate)


class AcceleratedNetwork:
    """Selects its rewrites on first use.

    Without `expects_gradients`, it does so separately for calls with and without gradients. So scoring never pays for
    the check of the gradient, and its results do not depend on an earlier call.
    """

    def __init__(
        self, network: nn.Module, probe: Tensor, backend: Backend, stages: Sequence[Stage], expects_gradients: bool
    ) -> None:
        self._network, self._probe, self._backend, self._stages = network, probe, backend, stages
        self._expects_gradients = expects_gradients
        self._selected_networks: dict[bool, nn.Module] = {}

    def __call__(self, inputs: Tensor) -> Tensor:
        network = self.get_network(self._expects_gradients or (torch.is_grad_enabled() and inputs.requires_grad))
        try:
            return network(inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # In channels-last format, a `view` can accept the probe's batch size and no other.
            return self._network(inputs)

    def get_network(self, needs_gradient: bool) -> nn.Module:
        if needs_gradient not in self._selected_networks:
            with torch.inference_mode(False), torch.no_grad(), self._backend.disable_tf32():
                self._selected_networks[needs_gradient] = self._select_network(needs_gradient)
        return self._selected_networks[needs_gradient]

    def _select_network(self, needs_gradient: bool) -> nn.Module:
        """Try each stage's rewrites together and, if that fails, one at a time."""
        selected = RewrittenNetwork(self._network)
        try:
            with record_layer_calls(selected) as calls:
                expected = _run_probe(selected, self._probe, needs_gradient)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # The caller gets the same error from the plain network.
            return self._network

        def apply_if_equivalent(rewrites: Sequence[Rewrite], tolerance: Tolerance) -> bool:
            nonlocal selected
            try:
                candidate = _copy_sharing_weights(selected)
                for rewrite in rewrites:
                    rewrite(candidate, calls)
                actual = _run_probe(candidate, self._probe, needs_gradient)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # A user's network can raise anything.
                return False
            if is_equivalent := all(map(_is_close, actual, expected, tolerance, strict=False)):
                selected = candidate
            return is_equivalent

        for rewrites, tolerance in self._stages:
            if not apply_if_equivalent(rewrites, tolerance) and len(rewrites) > 1:
                for rewrite in rewrites:
                    apply_if_equivalent([rewrite], tolerance)
        return selected


class RewrittenNetwork(nn.Module):
    """Converts the input to the dtype and memory format of a network's weights."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.dtype, self.memory_format = torch.float32, torch.preserve_format
        self.normalizes_gradients = False

    def set_dtype(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.network.to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        converted = inputs.to(self.dtype, memory_format=self.memory_format, copy=self.normalizes_gradients)
        if self.normalizes_gradients and converted.requires_grad:
            return self._run_with_normalized_gradients(converted)
        return self.network(converted).float()

    def _run_with_normalized_gradients(self, inputs: Tensor) -> Tensor:
        """A batch shares one int8 scale, under which an image with a small gradient would get none."""
        norms = inputs.new_ones(len(inputs))

        def normalize_gradient(gradient: Tensor) -> Tensor:
            norms[:] = gradient.reshape(len(norms), -1).abs().amax(dim=1).clamp(min=torch.finfo().tiny)
            return (gradient.movedim(0, -1) / norms).movedim(-1, 0)

        inputs.register_hook(lambda gradient: gradient * broadcast_per_image(norms))
        output = self.network(inputs).float()
        output.register_hook(normalize_gradient)
        return output


def _set_int8(network: RewrittenNetwork, calls: Sequence[LayerCall]) -> None:
    network.normalizes_gradients = True
    use_int8(network, calls)


def _set_channels_last(network: RewrittenNetwork, _: Sequence[LayerCall]) -> None:
    network.memory_format = torch.channels_last
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)


def _has_hooks(module: nn.Module) -> bool:
    """A hook can have effects that a probe does not show, and a replaced module would lose it."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks)


def _copy_sharing_weights(network: RewrittenNetwork) -> RewrittenNetwork:
    shared_weights = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in network.parameters()}
    return copy.deepcopy(network, shared_weights)


def _run_probe(network: nn.Module, probe: Tensor, needs_gradient: bool) -> list[Tensor]:
    """Return the output and, with `needs_gradient`, the input gradient of a fixed random projection of it."""
    inputs = probe.detach().clone().requires_grad_(needs_gradient)
    with torch.set_grad_enabled(needs_gradient), seed_global_generator(0, probe.device):
        output = network(inputs.clone())  # A network may modify its input in place.
    if not needs_gradient:
        return [output]
    projection = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return [output.detach(), *torch.autograd.grad(output, inputs, projection)]


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """The error is relative to the smaller spread about the mean, so neither an offset nor all zeros can pass."""
    spread = torch.minimum(*((values - values.mean()).norm() for values in (actual, expected)))
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * spread)
