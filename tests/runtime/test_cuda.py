"""Behaviour that only a GPU shows. On a machine with one, the other tests run on it too."""

import numpy as np
import pytest
import torch

import labrig
from labrig.calibration.surrogates.light.fitting import fit_light_model
from labrig.runtime.tensors import to_tensor
from labrig.sessions.pipeline.models import ModelCache
from tests.benchmarks.loops import LOOPS, LoopInputs
from tests.support import make_textures, open_small_rig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(scope="module")
def inputs(autoencoder):
    rfcoa = {"classifiers": "resnet18", "autoencoder": autoencoder, "size": 32}
    return LoopInputs(labrig.load_plan(classifiers="resnet18", rfcoa=rfcoa), ModelCache())


class SyncForbiddingCheckpointer:
    """Makes any synchronisation with the GPU after a loop's first step an error."""

    def iterate_steps(self, step_count, state):
        yield 0
        torch.cuda.set_sync_debug_mode("error")
        yield from range(1, 16)
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("loop", LOOPS)
def test_no_step_synchronises(loop, inputs, request):
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    LOOPS[loop](inputs, 2, SyncForbiddingCheckpointer())
    assert torch.cuda.get_sync_debug_mode() == 0  # The loop ran to its end.


def test_gpu_and_cpu_fit_the_same_light_model(inputs, backend):
    cpu_frames, gpu_frames = (
        fit_light_model(inputs.patterns, inputs.frames, device)(
            to_tensor(np.stack(make_textures(2, 256)), device)
        ).cpu()
        for device in (torch.device("cpu"), backend.device)
    )
    assert (cpu_frames - gpu_frames).abs().mean() < 0.2 / 255


def test_goals_that_exceed_gpu_memory_are_split(tmp_path, request):
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 6e8) / torch.cuda.mem_get_info()[1])
    initial_error_count = torch.cuda.memory_stats().get("num_ooms", 0)
    plan = {"methods": "anypose", "classifiers": "resnet18", "poses": [0], "anypose": {"steps": 2, "rounds": 0}}
    with open_small_rig() as rig:
        session = labrig.run_session(rig, {**plan, "targets": range(64)}, tmp_path)
    assert torch.cuda.memory_stats()["num_ooms"] > initial_error_count
    assert {row.target for row in session.results} == {None, *range(64)}
