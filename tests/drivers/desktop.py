"""An X server with two RandR outputs, an optional window manager, and a window that stands for the terminal."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from Xlib import X
from Xlib.ext import xtest

XORG = Path("/usr/lib/xorg/Xorg")  # Not Debian's wrapper, which admits only console users.
XORG_CONFIG = """
Section "ServerFlags"
    Option "AutoAddDevices" "false"
    Option "AutoAddGPU" "false"
EndSection
Section "Device"
    Identifier "card"
    Driver "dummy"
    VideoRam 16384
EndSection
Section "Screen"
    Identifier "screen"
    Device "card"
    DefaultDepth 24
    SubSection "Display"
        Virtual 1024 768
    EndSubSection
EndSection
"""
SCREENS = {"DUMMY0": (0, 0, 400, 300), "DUMMY1": (400, 40, 320, 200)}  # Left, top, width and height.
TIMEOUT_S = 30


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not met in {TIMEOUT_S} s."
        time.sleep(0.02)
    return result


@contextmanager
def start_process(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def start_two_screen_display(directory):
    """Xvfb has only one RandR output, so this uses Xorg's dummy video driver."""
    if not ((XORG.parent / "modules/drivers/dummy_drv.so").exists() and shutil.which("xrandr")):
        pytest.skip("needs xserver-xorg-video-dummy and x11-xserver-utils")
    (directory / "xorg.conf").write_text(XORG_CONFIG)
    arguments = ["-config", directory / "xorg.conf", "-logfile", directory / "xorg.log", "-nolisten", "tcp"]
    with start_process(XORG, "-displayfd", "1", "-noreset", *arguments) as server:
        display = f":{int(server.stdout.readline())}"
        for output, (left, top, width, height) in SCREENS.items():
            mode = f"{output}-mode"
            timings = [width, width + 8, width + 16, width + 24, height, height + 1, height + 2, height + 3]
            for options in (
                ["--newmode", mode, "8", *map(str, timings)],
                ["--addmode", output, mode],
                ["--output", output, "--mode", mode, "--pos", f"{left}x{top}"],
            ):
                subprocess.run(["xrandr", "--display", display, *options], check=True)
        yield display


@contextmanager
def start_window_manager(connection, directory):
    if not shutil.which("openbox"):
        pytest.skip("needs openbox")
    environment = {**os.environ, "DISPLAY": connection.get_display_name(), "HOME": str(directory)}
    with start_process("openbox", "--sm-disable", "--startup", "touch ready", env=environment):  # It runs in HOME.
        wait_until((directory / "ready").exists)
        yield


def open_terminal_window(connection):
    window = connection.screen().root.create_window(
        20, 40, 200, 100, 0, X.CopyFromParent, background_pixel=0xFFFFFF, event_mask=X.KeyPressMask
    )
    window.map()
    wait_until(lambda: window.get_attributes().map_state == X.IsViewable)
    window.set_input_focus(X.RevertToParent, X.CurrentTime)
    wait_until(lambda: connection.get_input_focus().focus == window)
    return window


def press_key(connection, keysym):
    """Return the window that receives the key, which must be one of this connection's."""
    for event_type in (X.KeyPress, X.KeyRelease):
        xtest.fake_input(connection, event_type, connection.keysym_to_keycode(keysym))
    connection.sync()
    while wait_until(connection.pending_events):
        if (event := connection.next_event()).type == X.KeyPress:
            return event.window
    return None


def get_pointer_position(connection):
    pointer = connection.screen().root.query_pointer()
    return pointer.root_x, pointer.root_y


def move_pointer(connection, x, y):
    xtest.fake_input(connection, X.MotionNotify, x=x, y=y)
    connection.sync()


def click_pointer(connection):
    for event_type in (X.ButtonPress, X.ButtonRelease):
        xtest.fake_input(connection, event_type, X.Button1)
    connection.sync()
