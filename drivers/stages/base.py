"""The logic that all motorised stages share: limits, position tracking, backlash, settling and stopping."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from labrig.core.errors import DeviceError
from labrig.core.pose import Pose
from labrig.drivers.operator import confirm_action
from labrig.drivers.signals import defer_exit_signals
from labrig.drivers.stages.settings import POSE_FIELDS, AxisSettings, StageSettings

MAX_DISPLACEMENT = 0.05  # In pose units, between the end of one move and the start of the next.
MOVE_TIMEOUT_FACTOR, MOVE_TIMEOUT_MARGIN_S = 2, 5.0
CLOSE_TIMEOUT_S = 10.0  # How long `close` waits for another thread's move to halt.

type AxisPositions = dict[str, float]  # By axis name: `angle`, `zoom` or `distance`.


class MotorStage(ABC):
    """Opening moves nothing. The first move homes. After a fault or `stop`, it refuses to move until `home`."""

    public_keys: tuple[str, ...] = (*StageSettings.model_fields, *AxisSettings.model_fields)

    def __init__(self, options: StageSettings) -> None:
        self.options = options
        self.position: AxisPositions | None = None  # In pose units, or None while unknown.
        self._origin = {name: axis.zero for name, axis in options.axes.items()}
        self._rest_position: AxisPositions = {}  # As the controller reported it after the last motion.
        self._is_stopped = self._may_be_moving = self._is_backlash_taken_up = False
        self._motion_lock = threading.Lock()
        try:
            self.settings = self._connect_controller()
        except BaseException:
            self._disconnect_controller()
            raise

    def check_pose(self, pose: Pose) -> None:
        for name, field in POSE_FIELDS.items():
            value, axis = getattr(pose, field), self.options.axes.get(name)
            if axis is None and value:
                raise DeviceError(
                    f"poses: {pose} needs a {name} axis. Add [stage.{name}] to the rig, or drop the pose."
                )
            if axis and not axis.limits[0] + axis.backlash <= value <= axis.limits[1]:
                raise DeviceError(
                    f"poses: {pose} is outside stage.{name}.limits, which with the backlash allow "
                    f"{axis.limits[0] + axis.backlash:g} to {axis.limits[1]:g}. Change the pose or the limits."
                )

    def home(self) -> None:
        self._is_stopped = self._is_backlash_taken_up = False
        with self._guard_motion():
            if not self.options.home:
                self._confirm_zero()
            self._raise_if_stopped()
            self._home_axes()

    def move_to(self, pose: Pose) -> None:
        self.check_pose(pose)
        self._raise_if_stopped()
        if self.position is None:
            self.home()
        axes = self.options.axes
        target = {name: getattr(pose, POSE_FIELDS[name]) for name in axes}
        start = self.position or {}
        with self._guard_motion():
            self._verify_rest_position()
            for waypoint in self._plan_waypoints(start, target):
                duration_s = sum(abs(waypoint[name] - start[name]) / axis.speed for name, axis in axes.items())
                self._raise_if_stopped()
                self._move_axes(self._convert_to_controller_units(waypoint), duration_s)
                start = waypoint
            time.sleep(self.options.settle_s)
        self.position, self._is_backlash_taken_up = target, True

    def stop(self) -> None:
        """If a motion is in progress, on another thread or below a signal handler, that call completes the halt."""
        self.position, self._is_stopped = None, True
        with defer_exit_signals():
            if self._motion_lock.acquire(blocking=False):
                try:
                    self._halt_if_moving()
                finally:
                    self._motion_lock.release()
            else:
                with suppress(DeviceError):
                    self._interrupt_motion()

    def close(self) -> None:
        self.stop()
        if self._motion_lock.acquire(timeout=CLOSE_TIMEOUT_S):
            self._motion_lock.release()
        self._disconnect_controller()

    @contextmanager
    def _guard_motion(self) -> Iterator[None]:
        """Halt on any exception. Otherwise, record the position at which the motion ended."""
        with self._motion_lock:
            try:
                self.position, self._may_be_moving = None, True
                yield
                self._rest_position = self._read_position()
                self._raise_if_stopped()
            except BaseException:
                self._is_stopped = True
                with defer_exit_signals():
                    self._halt_if_moving()
                raise
            self.position, self._may_be_moving = self._convert_to_pose_units(self._rest_position), False

    def _halt_if_moving(self) -> None:
        if self._may_be_moving:
            with suppress(DeviceError):  # Without a link, the stage cannot be stopped.
                self._halt_motion()
                self._may_be_moving = False

    def _raise_if_stopped(self) -> None:
        if self._is_stopped:
            raise DeviceError("stage: it was halted, so its position is unknown. Run `labrig resume`, which homes it.")

    def _verify_rest_position(self) -> None:
        """Detect an alarm, a jog or a reboot since the last motion, even if the controller's message was lost."""
        for name, actual in self._read_position().items():
            expected = self._rest_position[name]
            if abs((actual - expected) / self.options.axes[name].scale) > MAX_DISPLACEMENT:
                raise DeviceError(
                    f"stage: {name} is at {actual:g}, but its last move ended at {expected:g}. It was moved, or its "
                    "controller rebooted. Run `labrig resume`, which homes it."
                )

    def _plan_waypoints(self, start: AxisPositions, target: AxisPositions) -> list[AxisPositions]:
        """Every axis arrives in the positive direction, so that backlash is always on the same side."""
        approach = {
            name: value - self.options.axes[name].backlash
            if value < start[name] or not self._is_backlash_taken_up
            else value
            for name, value in target.items()
        }
        return [target] if approach == target else [approach, target]

    def _convert_to_pose_units(self, position: AxisPositions) -> AxisPositions:
        return {name: (position[name] - self._origin[name]) / axis.scale for name, axis in self.options.axes.items()}

    def _convert_to_controller_units(self, position: AxisPositions) -> AxisPositions:
        return {name: self._origin[name] + position[name] * axis.scale for name, axis in self.options.axes.items()}

    @staticmethod
    def _compute_deadline(duration_s: float) -> float:
        return time.monotonic() + MOVE_TIMEOUT_FACTOR * duration_s + MOVE_TIMEOUT_MARGIN_S

    @staticmethod
    def _verify_arrival(name: str, actual: float, expected: float, tolerance: float) -> None:
        if abs(actual - expected) > tolerance:
            raise DeviceError(f"stage: {name} stopped at {actual:g}, not {expected:g}. Check it, then resume.")

    def _confirm_zero(self) -> None:
        confirm_action("Put the stage at its zero: 0°, with no zoom.")

    def _interrupt_motion(self) -> None:
        """Start a halt while another call is in a motion. Override it if `_halt_motion` is not thread-safe."""
        self._halt_motion()

    def _disconnect_controller(self) -> None:  # noqa: B027
        """Release the link. It is also called if `_connect_controller` raises."""

    @abstractmethod
    def _connect_controller(self) -> dict[str, str]:
        """Verify that the controller responds, and return its settings."""

    @abstractmethod
    def _home_axes(self) -> None:
        """Home the axes, or with `home = false` take their current position as pose 0."""

    @abstractmethod
    def _read_position(self) -> AxisPositions:
        """Return the position in controller units. Raises unless the controller is idle and referenced."""

    @abstractmethod
    def _move_axes(self, target: AxisPositions, duration_s: float) -> None:
        """Move to `target`, in controller units, and verify the arrival. `duration_s` is the expected duration."""

    @abstractmethod
    def _halt_motion(self) -> None: ...
