"""Runs Python in a checkout, as a child process, and measures it."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
POLL_INTERVAL_S = 0.02


class Measurement(NamedTuple):
    wall_s: float
    cpu_s: float
    memory_gb: float
    output: str

    def __str__(self):
        return f"{self.wall_s:.2f} s, {self.cpu_s:.2f} s of CPU, {self.memory_gb:.2f} GB"


def measure_python(*arguments, checkout=ROOT, on_poll=lambda elapsed_s: None):
    """`on_poll` is called repeatedly while the process runs."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(checkout)}
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, cwd=checkout, env=environment)
        while not (result := os.wait4(process.pid, os.WNOHANG))[0]:
            on_poll(time.perf_counter() - start_time)
            time.sleep(POLL_INTERVAL_S)
        wall_s, (_, status, usage) = time.perf_counter() - start_time, result
        process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode == 0, command
        output.seek(0)
        return Measurement(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6, output.read())


def measure_cli(*arguments, **options):
    return measure_python("-m", "labrig", *arguments, **options)


@contextmanager
def occupy_one_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()
