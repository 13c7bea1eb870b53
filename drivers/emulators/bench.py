"""A bench for the real drivers: an X screen illuminates the mock scene, and a GRBL emulator sets its pose."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ImageGrab

from labrig.core.errors import DeviceError
from labrig.core.images import Image
from labrig.core.pose import Pose
from labrig.drivers.emulators.grbl import GrblEmulator
from labrig.drivers.emulators.grbl_firmware import TRAVEL
from labrig.drivers.emulators.video import VideoServer
from labrig.drivers.mock.bench import MockBench
from labrig.drivers.mock.devices import MIN_ZOOM_MM

SCREEN_SIZE = (400, 300)
RIG_TEMPLATE = """\
# An emulated bench. It lasts as long as `labrig emulate` runs.
simulated = true
focal_mm = 35

[projector]
driver = "pyglet"
display = "{display}"

[camera]
driver = "opencv"
device = "{url}"

[stage]
driver = "grbl"
port = "{port}"
settle_s = 0.5
angle = {{ axis = "X", zero = -90, limits = [-50, 50], speed = 120 }}
zoom = {{ axis = "Y", zero = -90, limits = [-10, 10], speed = 120 }}
"""


@dataclass(frozen=True)
class EmulatedBench:
    rig_toml: str
    display: str
    camera: VideoServer
    stage: GrblEmulator


@contextmanager
def start_virtual_display(width: int, height: int) -> Iterator[str]:
    if not shutil.which("Xvfb"):
        raise DeviceError("An emulated bench needs Xvfb. On Debian or Ubuntu: apt install xvfb libgl1 libglu1-mesa")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", f"{width}x{height}x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        assert server.stdout
        try:
            yield f":{os.fsdecode(server.stdout.readline()).strip()}"
        finally:
            server.terminate()


@contextmanager
def start_emulated_bench(bench: MockBench) -> Iterator[EmulatedBench]:
    """`bench` must run on the real clock."""
    with start_virtual_display(*SCREEN_SIZE) as display, GrblEmulator() as stage:
        previous_screen = np.zeros(1)

        def read_frame() -> Image:
            nonlocal previous_screen
            if not any(motor.is_moving for motor in stage.motors):  # Tracing a pose takes several frames.
                angle, zoom = (motor.load + TRAVEL / 2 for motor in stage.motors[:2])
                bench.set_pose(Pose(angle, max(zoom, MIN_ZOOM_MM)))
            screen = np.asarray(ImageGrab.grab(xdisplay=display))
            left = (SCREEN_SIZE[0] - SCREEN_SIZE[1]) // 2
            if not np.array_equal(screen, previous_screen):
                previous_screen = screen
                bench.show(screen[:, left : left + SCREEN_SIZE[1]])
            return bench.read()

        with VideoServer(read_frame) as camera:
            yield EmulatedBench(
                RIG_TEMPLATE.format(display=display, url=camera.url, port=stage.port), display, camera, stage
            )
