"""The device, precision and memory format in which networks run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from labrig.core.errors import InputError

CPU_BATCH_SIZE = 4
MAX_CUDA_BATCH_SIZE = 128
MAX_BYTES_PER_IMAGE = 700_000_000  # Activations and gradients of the largest default ensemble.


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype = torch.float32
    optimize_networks: bool = True  # False runs each network as it was loaded, in the default memory format.
    allows_int8: bool = False  # For the networks that attacks differentiate, never for scoring.

    @property
    def uses_x86_kernels(self) -> bool:
        """Whether Winograd and int8 convolutions apply. On other devices, torch's own kernels are kept."""
        is_x86 = self.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        return self.optimize_networks and is_x86

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.optimize_networks else torch.contiguous_format

    @property
    def batch_size(self) -> int:
        if self.device.type != "cuda":
            return CPU_BATCH_SIZE
        total_bytes = torch.cuda.get_device_properties(self.device).total_memory
        return max(1, min(MAX_CUDA_BATCH_SIZE, total_bytes // MAX_BYTES_PER_IMAGE))

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def disable_tf32(self) -> Iterator[None]:
        """SSIM and predictions need true float32. cuDNN's flag is process-wide, so it is restored on exit."""
        if self.device.type != "cuda":
            yield
            return
        was_allowed = torch.backends.cudnn.allow_tf32
        torch.backends.cudnn.allow_tf32 = False
        try:
            yield
        finally:
            torch.backends.cudnn.allow_tf32 = was_allowed


def select_backend(device: str = "auto", precision: str = "auto") -> Backend:
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available_devices = [name for name, is_available in availability.items() if is_available]
    if device == "auto":
        device = available_devices[0]
    if device not in available_devices:
        raise InputError(f"device: this machine has no {device!r}. Use auto or one of: {', '.join(available_devices)}.")
    dtype = torch.bfloat16 if precision == "auto" and _has_native_bfloat16(device) else torch.float32
    return Backend(
        torch.device(device), dtype, optimize_networks=precision != "baseline", allows_int8=precision == "auto"
    )


def _has_native_bfloat16(device: str) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
