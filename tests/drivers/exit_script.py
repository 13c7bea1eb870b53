"""A user's program for test_exits.py. Its drivers append each call to calls.txt. Usage: exit_script.py SCENARIO"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import labrig

STAGE_STARTED = threading.Event()


def record_call(name):
    with Path("calls.txt").open("a") as file:
        print(name, file=file)


class Device:
    def close(self):
        record_call("close")


class Projector(Device):
    def show(self, image):
        record_call("light" if image.any() else "blank")


class Camera(Device):
    def read(self):
        return np.zeros((64, 64, 3), np.uint8)


class Stage(Device):
    def __init__(self):
        self._is_stopped = False

    def move_to(self, pose):
        record_call("move")
        STAGE_STARTED.set()
        while not self._is_stopped:
            time.sleep(0.01)

    def stop(self):
        self._is_stopped = True
        record_call("stop")


RIG = {kind: {"driver": f"{__name__}:{kind.title()}"} for kind in ("projector", "camera", "stage")}


def move_stage(rig):
    rig.projector.show(np.full((64, 64, 3), 255, np.uint8))
    rig.move_to(labrig.Pose(10))


def run_in_with_block():
    with labrig.open_rig(RIG) as rig:
        move_stage(rig)


def run_without_closing():
    move_stage(labrig.open_rig(RIG))


def run_in_worker_thread():
    """The worker would keep the interpreter alive, and go on moving, if nothing closed its rig."""

    def move_until_closed():
        while True:
            try:
                move_stage(rig)
            except labrig.DeviceError as error:
                if "closed" in str(error):
                    return
                time.sleep(0.1)

    rig = labrig.open_rig(RIG)
    threading.Thread(target=move_until_closed).start()
    while True:
        time.sleep(0.01)


def run_with_immediate_exit_handler():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    run_in_with_block()


def run_until_interpreter_exit():
    threading.Thread(target=move_stage, args=(labrig.open_rig(RIG),), daemon=True).start()
    STAGE_STARTED.wait()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
