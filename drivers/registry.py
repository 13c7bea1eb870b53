"""Every driver, by device kind and name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from labrig.core.registry import Registry
from labrig.core.settings import Settings
from labrig.drivers.base import DeviceKind

MOCK_DRIVER = "mock"

type Driver = Callable[..., Any]


def _validate_driver(required_method: str, candidate: Any) -> None:
    if not callable(candidate) or (isinstance(candidate, type) and not hasattr(candidate, required_method)):
        raise TypeError(f"it must be a class with a {required_method} method")


def get_settings_class(driver: Driver) -> type[Settings] | None:
    """A driver with a nested Settings class is passed an instance of it. Any other gets keyword arguments."""
    settings_class = getattr(driver, "Settings", None)
    return settings_class if isinstance(settings_class, type) and issubclass(settings_class, Settings) else None


DRIVERS: dict[DeviceKind, Registry[Driver]] = {
    "projector": Registry(
        "driver",
        "labrig.projectors",
        {
            "pyglet": "labrig.drivers.projectors.window:PygletProjector",
            MOCK_DRIVER: "labrig.drivers.mock.devices:MockProjector",
        },
        partial(_validate_driver, "show"),
    ),
    "camera": Registry(
        "driver",
        "labrig.cameras",
        {
            "opencv": "labrig.drivers.cameras.opencv:OpenCVCamera",
            "basler": "labrig.drivers.cameras.basler:BaslerCamera",
            "micromanager": "labrig.drivers.cameras.micromanager:MicroManagerCamera",
            MOCK_DRIVER: "labrig.drivers.mock.devices:MockCamera",
        },
        partial(_validate_driver, "read"),
    ),
    "stage": Registry(
        "driver",
        "labrig.stages",
        {
            "grbl": "labrig.drivers.stages.grbl:GrblStage",
            "zaber": "labrig.drivers.stages.zaber:ZaberStage",
            "micromanager": "labrig.drivers.stages.micromanager:MicroManagerStage",
            "manual": "labrig.drivers.stages.manual:ManualStage",
            MOCK_DRIVER: "labrig.drivers.mock.devices:MockStage",
        },
        partial(_validate_driver, "move_to"),
    ),
}
