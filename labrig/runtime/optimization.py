"""Building blocks that make an optimisation loop resumable."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

SEED_STRIDE = 1_000_003


def create_step_generator(seed: int, step: int) -> torch.Generator:
    """Return a generator that depends only on `seed` and `step`, so that a checkpoint needs no generator state."""
    return torch.Generator().manual_seed((seed * SEED_STRIDE + step) % 2**63)


@contextmanager
def seed_global_generator(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for the CPU and `device`, and restore their states on exit."""
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=cuda_devices, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if cuda_devices:
            torch.cuda.manual_seed(seed)
        yield


def create_adam(parameter_groups: Mapping[str, dict[str, Any]]) -> tuple[torch.optim.Adam, dict[str, Tensor]]:
    """Return Adam with its moments already allocated, and a named state dict of the parameters and moments."""
    optimizer = torch.optim.Adam(list(parameter_groups.values()))
    state: dict[str, Tensor] = {}
    for group_name, group in zip(parameter_groups, optimizer.param_groups, strict=True):
        for index, parameter in enumerate(group["params"]):
            moments = {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
            optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
            tensors = {"value": parameter, **optimizer.state[parameter]}
            state |= {f"{group_name}.{index}.{name}": tensor for name, tensor in tensors.items()}
    return optimizer, state
