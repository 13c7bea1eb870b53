"""What the command line needs from its environment: OpenMP's settings, the network and the optional extras."""

import socket
import subprocess
import sys

import pytest

import labrig
from labrig.cli import OPENMP_SPIN_COUNT
from labrig.runtime.backend import select_backend
from labrig.victims.loading import load_victim
from labrig.victims.vlm import VisionLanguageModel

SPIN_COUNT_SCRIPT = """import atexit, os, labrig.cli
atexit.register(lambda: print(os.environ.get("GOMP_SPINCOUNT")))
labrig.cli.main()"""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, str(OPENMP_SPIN_COUNT)), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")],
)
def test_spin_count_is_limited_unless_the_user_sets_a_policy(variables, expected, monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    output = subprocess.check_output([sys.executable, "-c", SPIN_COUNT_SCRIPT, "--help"], text=True)
    assert output.splitlines()[-1] == expected


def test_cached_weights_load_without_a_connection(backend, monkeypatch):
    expected_hash, attempts = load_victim("resnet18", backend).weights_hash, []

    def refuse_connection(*arguments, **_):
        attempts.append(arguments)
        raise ConnectionError

    for owner, name in [(socket, "getaddrinfo"), (socket.socket, "connect"), (socket.socket, "send")]:
        monkeypatch.setattr(owner, name, refuse_connection)
    assert load_victim("resnet18", backend).weights_hash == expected_hash
    assert not attempts


@pytest.mark.parametrize(
    ("module_name", "extra_name", "load"),
    [
        ("transformers", "hf", lambda backend: load_victim("hf:google/vit-base-patch16-224", backend)),
        ("transformers", "hf", lambda backend: VisionLanguageModel("HuggingFaceTB/SmolVLM-256M-Instruct", backend)),
        ("onnx2pytorch", "onnx", lambda backend: load_victim("model.onnx", backend)),
    ],
)
def test_a_missing_extra_is_named(module_name, extra_name, load, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module_name, None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").touch()
    with pytest.raises(labrig.InputError, match=rf'pip install "\.\[{extra_name}\]"'):
        load(select_backend("cpu"))
