"""Times one step of each loop, at any precision. `speed.py` calls `time_step` in a process of its own."""

import time

import torch

import labrig
from labrig.runtime.allocator import retain_freed_memory
from labrig.sessions.pipeline.models import ModelCache
from tests.benchmarks.loops import LOOPS, LoopInputs


class TimingCheckpointer:
    """Runs one step to warm up, then `timed_step_count` steps, and adds the fastest to `seconds`."""

    def __init__(self, device, timed_step_count):
        self.seconds, self._timed_step_count = 0.0, timed_step_count
        self._synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def iterate_steps(self, step_count, state):
        durations = []
        for step in range(self._timed_step_count + 1):
            start_time = time.perf_counter()
            yield step
            self._synchronize()
            durations.append(time.perf_counter() - start_time)
        self.seconds += min(durations[1:])


def time_step(loop, size, precision):
    inputs = LoopInputs(labrig.load_plan(preset="paper"), ModelCache(precision=precision))
    if not inputs.is_baseline:
        retain_freed_memory()
    timer = TimingCheckpointer(inputs.backend.device, 10 if inputs.backend.device.type == "cuda" else 2)
    LOOPS[loop](inputs, size, timer)
    return {"seconds": timer.seconds}
