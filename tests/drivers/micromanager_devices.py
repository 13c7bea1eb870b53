"""Micro-Manager devices in Python. The demo adapter's camera cannot see a scene, and its stages cannot fail."""

import numpy as np
from pymmcore_plus.experimental.unicore import SimpleCameraDevice, StageDevice

import labrig
from tests.drivers.linear_light import linearize_image, make_mosaic
from tests.support import SMALL_SIZE

UNITS_PER_DEGREE = 10
HOME_POSITION = -30.0
CONFIGURATION = f"""\
#py pyDevice,Bayer,{__name__},BenchCamera
#py pyDevice,Arm,{__name__},BenchStage
Property,Core,Initialize,1
#py Property,Core,Camera,Bayer
#py Property,Core,Focus,Arm
"""

bench = None  # A test sets it to the MockBench that these devices act on.
stage = None  # The most recently loaded BenchStage.


class BenchCamera(SimpleCameraDevice):
    """12-bit GRBG data in 16-bit words."""

    exposure_ms = 10.0

    def get_exposure(self):
        return self.exposure_ms

    def set_exposure(self, exposure):
        self.exposure_ms = exposure

    def sensor_shape(self):
        return SMALL_SIZE["size"][::-1]

    def dtype(self):
        return np.uint16

    def snap(self, buffer):
        buffer[:] = make_mosaic(linearize_image(bench.read(), 12), "grbg") if bench else 0
        return {}


class BenchStage(StageDevice):
    """It moves at once, however far, unless it is stalled."""

    def __init__(self):
        global stage
        super().__init__()
        stage, self.position, self.commands = self, 77.0, []
        self.is_stalled = self.is_busy = False
        self.on_move = lambda: None

    def busy(self):
        return self.is_busy

    def home(self):
        self.commands.append("home")
        self.position = HOME_POSITION

    def stop(self):
        self.commands.append("stop")

    def set_origin(self):
        raise AssertionError("labrig must not change the adapter's origin.")

    def get_position_um(self):
        return self.position

    def set_position_um(self, val):
        self.commands.append(val)
        if not self.is_stalled:
            self.position = val
            if bench:
                bench.set_pose(labrig.Pose(val / UNITS_PER_DEGREE))
        self.on_move()
