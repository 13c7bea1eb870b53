import ctypes

import torch

from labrig.runtime.backend import Backend, select_backend
from tests.support import run_tiny_session


def test_cpu_without_native_bfloat16_gets_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert select_backend("cpu").dtype == torch.float32


def test_tf32_setting_is_restored():
    assert torch.backends.cudnn.allow_tf32
    with Backend(torch.device("cuda")).disable_tf32():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_library_call_changes_neither_the_allocator_nor_the_global_generator(tmp_path, monkeypatch):
    libraries, load_library = [], ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *args, **kwargs: libraries.append(name) or load_library(name))
    generator_state = torch.get_rng_state()
    run_tiny_session(tmp_path, methods="anypose", poses=[0])
    assert None not in libraries  # None loads the process's own C library.
    assert torch.equal(torch.get_rng_state(), generator_state)
