"""Measures how long this machine takes, relative to the reference machine of `costs`."""

import time
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from labrig.runtime.acceleration import accelerate_network
from labrig.runtime.backend import Backend
from labrig.runtime.optimization import seed_global_generator

PROBE_CHANNEL_COUNTS = (3, 64, 128, 256)
PROBE_SHAPE = (2, 3, 112, 112)
MEASUREMENT_S = 0.3
REFERENCE_FORWARD_S, REFERENCE_GRADIENT_S = 0.009, 0.01  # Of the probe network, for the whole batch.


class TimeRatios(NamedTuple):
    """Each is this machine's time divided by the reference machine's."""

    forward: float  # In float32, with no rewrites.
    gradient: float  # As attacks compute it.


@cache
def measure_time_ratios(backend: Backend) -> TimeRatios:
    """Time a small convolutional network. The result includes the effects of the thread count and of other load."""
    with seed_global_generator(0, torch.device("cpu")):
        network = _create_probe_network().to(backend.device)
        inputs = torch.randn(PROBE_SHAPE).to(backend.device)
    accelerated = accelerate_network(network, inputs, backend, backend.dtype, approximate=True)

    @torch.enable_grad()
    def compute_gradient() -> Tensor:
        leaf = inputs.detach().requires_grad_()
        return torch.autograd.grad(accelerated(leaf).sum(), leaf)[0]

    network(inputs), compute_gradient()  # The first calls select rewrites and kernels.
    forward_s, gradient_s = measure_call_seconds(lambda: network(inputs)), measure_call_seconds(compute_gradient)
    return TimeRatios(forward_s / REFERENCE_FORWARD_S, gradient_s / REFERENCE_GRADIENT_S)


def measure_call_seconds(compute: Callable[[], Tensor], duration_s: float = MEASUREMENT_S) -> float:
    """Return the mean time of the calls that fill `duration_s`."""
    start_time, call_count = time.monotonic(), 0
    while True:
        compute().sum().item()  # Reading a value waits for the device.
        call_count += 1
        if (elapsed_s := time.monotonic() - start_time) >= duration_s:
            return elapsed_s / call_count


def _create_probe_network() -> nn.Module:
    layers: list[nn.Module] = []
    for input_count, output_count in pairwise(PROBE_CHANNEL_COUNTS):
        layers += [nn.Conv2d(input_count, output_count, 3, 2, 1), nn.ReLU()]
        layers += [nn.Conv2d(output_count, output_count, 3, 1, 1), nn.ReLU()]
    return nn.Sequential(*layers).requires_grad_(False)
