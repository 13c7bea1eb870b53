"""Lists the connected devices. Each function maps a rig file's value to a description."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from serial.tools import list_ports

from labrig.core.errors import DeviceError
from labrig.drivers import micromanager
from labrig.drivers.cameras import basler
from labrig.drivers.cameras.opencv import CameraSettings, OpenCVCamera
from labrig.drivers.projectors.window import list_screens

MAX_CAMERA_COUNT = 5


def discover_screens() -> dict[str, str]:
    try:
        return {screen["geometry"]: screen["name"] for screen in list_screens()}
    except DeviceError:
        return {}


def discover_cameras() -> dict[str, str]:
    if sys.platform == "linux":
        # Indices change on replugging, and each camera has a second node that carries only metadata.
        stable_paths = sorted(Path("/dev/v4l/by-id").glob("*-video-index0"))
        return {str(path): path.resolve().name for path in stable_paths or sorted(Path("/dev").glob("video*"))}
    descriptions = {}
    for index in range(MAX_CAMERA_COUNT):
        try:
            camera = OpenCVCamera(CameraSettings(device=index))
        except DeviceError:
            break
        descriptions[str(index)] = "{frame_width}x{frame_height}".format_map(camera.settings)
        camera.close()
    return descriptions


def discover_ports() -> dict[str, str]:
    return {port.device: port.description for port in list_ports.comports()}


def discover_vendor_devices(list_devices: Callable[[], dict[str, str]]) -> dict[str, str]:
    try:
        return list_devices()
    except DeviceError as error:  # The extra is not installed.
        return {"not searched:": str(error)}


DEVICE_LISTS: dict[str, Callable[[], dict[str, str]]] = {
    "Screens (projector.screen)": discover_screens,
    "Cameras (camera.device)": discover_cameras,
    "Basler cameras (camera.serial)": partial(discover_vendor_devices, basler.list_cameras),
    "Ports (stage.port)": discover_ports,
    "Micro-Manager configurations (camera.config, stage.config)": partial(
        discover_vendor_devices, micromanager.list_configurations
    ),
}
