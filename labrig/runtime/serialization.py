"""Encodes and hashes named tensors."""

import hashlib
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor, nn


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def deserialize_tensors(data: bytes, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in safetensors.torch.load(data).items()}


def hash_weights(network: nn.Module) -> str:
    """Return the SHA-256 of the state dict's values. Sessions store it, so the encoding may not change."""
    digest = hashlib.sha256()
    for value in network.state_dict().values():
        for tensor in filter(torch.is_tensor, value if isinstance(value, tuple) else [value]):
            plain_tensor = tensor.dequantize() if tensor.is_quantized else tensor
            digest.update(plain_tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
