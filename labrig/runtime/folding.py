"""Rewrites the layers of a frozen network in place. Layers are found by hooks, so it need not be traceable."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

type ForwardHook = Callable[[nn.Module, tuple[Tensor, ...], Tensor], None]


class LayerCall(NamedTuple):
    """One call of a convolution, a batch norm or a linear layer."""

    name: str
    input_shape: torch.Size
    output_shape: torch.Size
    source_name: str | None  # The layer of the previous call, if its output is this call's input.


class FullSizeConvolution(nn.Module):
    """A convolution whose kernel covers its whole input, computed as a matrix product. timm's VGG head has two."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.linear = nn.Linear(convolution.weight[0].numel(), convolution.out_channels, device="meta")
        self.linear.weight = nn.Parameter(convolution.weight.flatten(1), requires_grad=False)
        self.linear.bias = convolution.bias  # type: ignore[assignment]

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features.flatten(1))[..., None, None]


def replace_full_size_convolutions(network: nn.Module, calls: Sequence[LayerCall]) -> None:
    for call in calls:
        layer = network.get_submodule(call.name)
        if is_plain_convolution(layer) and call.input_shape[2:] == layer.kernel_size and not any(layer.padding):
            network.set_submodule(call.name, FullSizeConvolution(layer))


def fold_batch_norms(network: nn.Module, calls: Sequence[LayerCall]) -> None:
    """Fold each batch norm into the convolution before it. That is wrong if a shortcut also uses the convolution."""
    for call in calls:
        layer = network.get_submodule(call.name)
        if call.source_name and isinstance(layer, nn.BatchNorm2d) and layer.running_mean is not None:
            source = network.get_submodule(call.source_name)
            if type(source) is nn.Conv2d:
                network.set_submodule(call.source_name, nn.utils.fuse_conv_bn_eval(source, layer).requires_grad_(False))
                network.set_submodule(call.name, getattr(layer, "act", nn.Identity()))  # timm's include the activation.


def is_plain_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return False
    return layer.groups == 1 and layer.dilation == (1, 1)


def count_multiplications_per_value(convolution: nn.Conv2d) -> float:
    """Return the multiplications for each input and output value, at a stride of 1."""
    return convolution.weight.numel() / (convolution.in_channels + convolution.out_channels)


@contextmanager
def record_layer_calls(network: nn.Module) -> Iterator[list[LayerCall]]:
    """Yield a list that receives the calls of the forward passes in the block."""
    names = {module: name for name, module in network.named_modules()}
    calls: list[LayerCall] = []
    previous_output: Tensor | None = None

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal previous_output
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.Linear) and inputs:
            source_name = calls[-1].name if inputs[0] is previous_output else None
            calls.append(LayerCall(names[module], inputs[0].shape, output.shape, source_name))
            previous_output = output

    with _register_hook(network, record_call):
        yield calls


@torch.no_grad()
def run_with_hook(network: nn.Module, inputs: Tensor, hook: ForwardHook) -> Tensor:
    """Run one forward pass with `hook` registered on every module."""
    with _register_hook(network, hook):
        return network(inputs)


@contextmanager
def _register_hook(network: nn.Module, hook: ForwardHook) -> Iterator[None]:
    with ExitStack() as handles:
        for module in network.modules():
            handles.enter_context(module.register_forward_hook(hook))
        yield
