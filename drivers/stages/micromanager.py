"""Micro-Manager's single-axis and XY stages through pymmcore-plus."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, Self

import numpy as np
from pydantic import model_validator

from labrig.core.errors import DeviceError, summarize_error
from labrig.drivers.micromanager import CoreSettings, describe_device, get_device_labels, open_core
from labrig.drivers.stages.base import MAX_DISPLACEMENT, AxisPositions, MotorStage
from labrig.drivers.stages.settings import StageSettings

SEGMENT_DURATION_S = 0.25
POLL_INTERVAL_S = 0.01


class AxisAddress(NamedTuple):
    label: str
    coordinate_index: int | None  # 0 for X and 1 for Y, or None on a single-axis stage.


class MicroManagerStageSettings(CoreSettings, StageSettings):
    @model_validator(mode="after")
    def _validate_scales(self) -> Self:
        for name, axis in self.axes.items():
            if "scale" not in axis.model_fields_set:
                raise ValueError(f"{name}.scale is needed: the adapter's units (µm) in one degree or millimetre")
        return self


class MicroManagerStage(MotorStage):
    """Micro-Manager has no speed control, and an adapter may block during a move or have no `stop`.

    A move is therefore sent in segments of SEGMENT_DURATION_S at `speed`. That limits the mean speed, and the travel
    after a halt, on any adapter.
    """

    Settings = MicroManagerStageSettings
    public_keys = (*MotorStage.public_keys, *CoreSettings.model_fields, "core_version")
    options: MicroManagerStageSettings

    def __init__(self, options: MicroManagerStageSettings) -> None:
        self._resources = ExitStack()
        super().__init__(options)

    def _connect_controller(self) -> dict[str, str]:
        self._core = core = self._resources.enter_context(open_core(self.options, "stage"))
        available = {label: AxisAddress(label, None) for label in get_device_labels(core, "Stage")}
        for label in get_device_labels(core, "XYStage"):
            available |= {f"{label}/{letter}": AxisAddress(label, index) for index, letter in enumerate("XY")}
        self._addresses: dict[str, AxisAddress] = {}
        for name, axis in self.options.axes.items():
            if str(axis.axis) not in available:
                raise DeviceError(
                    f"stage.{name}.axis: the configuration has no axis {axis.axis!r}. "
                    f"Set it to one of: {', '.join(available) or 'none'}."
                )
            self._addresses[name] = available[str(axis.axis)]
        self._labels = list(dict.fromkeys(address.label for address in self._addresses.values()))
        adapters = {name: describe_device(core, address.label) for name, address in self._addresses.items()}
        return {"core_version": core.getVersionInfo(), **adapters}

    def _disconnect_controller(self) -> None:
        self._resources.close()

    def _home_axes(self) -> None:
        if not self.options.home:
            self._origin = self._read_position()
            return
        for label in self._labels:
            self._raise_if_stopped()
            with _wrap_adapter_errors(f"cannot home {label}", "If its adapter has no homing, set stage.home = false."):
                self._core.home(label)
            self._wait_until_idle(time.monotonic() + self.options.home_timeout_s)

    def _read_position(self) -> AxisPositions:
        if self._is_busy():
            raise DeviceError("stage: it is moving. Check its joystick, then run `labrig resume`.")
        with _wrap_adapter_errors("cannot read its position"):
            position = {
                name: self._core.getPosition(label) if index is None else self._core.getXYPosition(label)[index]
                for name, (label, index) in self._addresses.items()
            }
        if not all(map(math.isfinite, position.values())):
            raise DeviceError(f"stage: it reports the position {position}. Check it, then run `labrig resume`.")
        return position

    def _move_axes(self, target: AxisPositions, duration_s: float) -> None:
        start = self._read_position()
        segment_count = max(1, math.ceil(duration_s / SEGMENT_DURATION_S))
        segment_duration_s = duration_s / segment_count
        # An XY stage takes both coordinates. One that the rig does not use is read once, so rounding cannot add up.
        with _wrap_adapter_errors("cannot read its position"):
            xy_positions = {
                label: list(self._core.getXYPosition(label))
                for label, index in self._addresses.values()
                if index is not None
            }
        for values in np.linspace([start[name] for name in target], list(target.values()), segment_count + 1)[1:]:
            waypoint = dict(zip(target, values.tolist(), strict=True))
            earliest_end_time = time.monotonic() + segment_duration_s
            self._raise_if_stopped()
            self._send_waypoint(waypoint, xy_positions)
            self._wait_until_idle(self._compute_deadline(segment_duration_s), earliest_end_time)
            for name, actual in self._read_position().items():
                tolerance = MAX_DISPLACEMENT * abs(self.options.axes[name].scale)
                self._verify_arrival(name, actual, waypoint[name], tolerance)

    def _halt_motion(self) -> None:
        for label in self._labels:
            with suppress(Exception):  # Without `stop`, an axis halts at the end of its segment.
                self._core.stop(label)

    def _send_waypoint(self, waypoint: AxisPositions, xy_positions: dict[str, list[float]]) -> None:
        with _wrap_adapter_errors("refused a move", "Check its limits, scale and zero, then run `labrig resume`."):
            for name, (label, index) in self._addresses.items():
                if index is None:
                    self._core.setPosition(label, waypoint[name])
                else:
                    xy_positions[label][index] = waypoint[name]
            for label, (x, y) in xy_positions.items():
                self._core.setXYPosition(label, x, y)

    def _wait_until_idle(self, deadline: float, earliest_end_time: float = -math.inf) -> None:
        while self._is_busy() or time.monotonic() < earliest_end_time:
            self._raise_if_stopped()
            if time.monotonic() > deadline:
                raise DeviceError("stage: it did not arrive in time. Check it and its speed, then run `labrig resume`.")
            time.sleep(POLL_INTERVAL_S)

    def _is_busy(self) -> bool:
        with _wrap_adapter_errors("does not respond"):
            return any(self._core.deviceBusy(label) for label in self._labels)


@contextmanager
def _wrap_adapter_errors(problem: str, advice: str = "Check its cable, then run `labrig resume`.") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The core and its adapters raise several types.
        raise DeviceError(f"stage: it {problem} ({summarize_error(error)}). {advice}") from error
