"""The protocols of a projector, a camera and a stage, and of the optional capabilities that a driver may add."""

import time
from collections.abc import Collection
from typing import Any, Literal, Protocol, TypeIs, get_protocol_members

from labrig.core.images import Image
from labrig.core.pose import Pose

type DeviceKind = Literal["projector", "camera", "stage"]
DEVICE_KINDS: tuple[DeviceKind, ...] = ("projector", "camera", "stage")


class Projector(Protocol):
    def show(self, image: Image) -> None:
        """Display an RGB image, fitted to the screen."""

    def close(self) -> None: ...


class Camera(Protocol):
    def read(self) -> Image:
        """Return the stream's next RGB frame, which may be stale."""

    def close(self) -> None: ...


class Stage(Protocol):
    def move_to(self, pose: Pose) -> None:
        """Return once the stage is at rest."""

    def close(self) -> None: ...


class ReportsSettings(Protocol):
    settings: Any  # If it is a dict, session.json stores its numbers, its flags and its public keys.


class DeclaresPublicKeys(Protocol):
    public_keys: Collection[str]  # The keys, of the driver's table or its `settings`, whose text is no secret.


class ExposureControl(Protocol):
    """Exposure may be in any unit that is proportional to the light collected."""

    def get_exposure(self) -> float: ...

    def set_exposure(self, value: float) -> None: ...


class ZoomControl(Protocol):
    def set_zoom(self, value: float) -> None: ...


class TimesOutReads(Protocol):
    has_deadline: bool  # If true, `read` enforces its own timeout, and is called without a watchdog thread.


class Homeable(Protocol):
    def home(self) -> None:
        """Establish the position. Called before the first move, and after a fault."""


class Stoppable(Protocol):
    def stop(self) -> None:
        """Halt any motion. It may be called at rest, and from another thread while `move_to` or `home` runs."""


class ValidatesPoses(Protocol):
    def check_pose(self, pose: Pose) -> None:
        """Raise DeviceError if `pose` is out of range."""


class OperatorMoved(Protocol):
    manual: bool  # If true, a person moves the stage.


def has_capability[Capability](device: object, capability: type[Capability]) -> TypeIs[Capability]:
    """Unlike isinstance with a runtime protocol, this also finds members that a driver forwards with __getattr__."""
    return all(getattr(device, member, None) is not None for member in get_protocol_members(capability))


class Clock:
    """The devices' time base. The mock bench replaces it with a virtual clock."""

    def now(self) -> float:
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        time.sleep(max(0.0, seconds))
