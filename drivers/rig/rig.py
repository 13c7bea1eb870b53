"""The open devices of a rig."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from labrig.core.errors import DeviceError, InputError
from labrig.core.images import Image, crop_and_resize, make_flat_image
from labrig.core.pose import Pose
from labrig.drivers.base import (
    DEVICE_KINDS,
    Camera,
    Clock,
    DeviceKind,
    Homeable,
    OperatorMoved,
    Projector,
    ReportsSettings,
    Stage,
    Stoppable,
    ValidatesPoses,
    has_capability,
)
from labrig.drivers.rig.config import RigConfig, create_mock_config, load_rig_config
from labrig.drivers.rig.exit_handlers import register_rig, unregister_rig
from labrig.drivers.rig.opening import ResolvedDriver, resolve_driver, wrap_device_errors
from labrig.drivers.rig.redaction import RedactedTable, get_public_keys, redact_rig_config, redact_table
from labrig.drivers.rig.scrubbing import raise_if_replaced, register_secrets, scrub_raised_errors, scrub_text
from labrig.drivers.rig.zoom import ZoomController
from labrig.drivers.signals import defer_exit_signals
lazy from labrig.drivers.mock.assets import load_asset
lazy from labrig.drivers.mock.bench import MockBench
lazy from labrig.drivers.mock.scenes import Asset

BLANK_IMAGE = make_flat_image(0, 64)


class Rig:
    """`asset` replaces the mock scene that `config` names.

    While it is open, every catchable exit of the process halts its stage and blanks its projector.
    """

    projector: Projector
    camera: Camera
    stage: Stage

    def __init__(self, config: RigConfig, asset: Asset | None = None) -> None:
        self.config = config
        self.pose: Pose | None = None  # None while the position is unknown.
        self._is_homed = self._is_closed = False
        self._halt_count = 0
        self._open_kinds: list[DeviceKind] = []
        self._close_lock = threading.RLock()
        self._secret_registrations = ExitStack()
        self.bench = create_mock_bench(config, asset) if config.mock_devices else None
        self.clock: Clock = self.bench.clock if self.bench and config.has_mock_camera else Clock()
        drivers = {kind: resolve_driver(config, kind) for kind in DEVICE_KINDS}
        self._public_keys = {kind: get_public_keys(resolved.driver) for kind, resolved in drivers.items()}
        redacted_config = redact_rig_config(config, self._public_keys)
        self.public_config = redacted_config.values  # The copy that a session stores.
        try:
            if not config.is_all_mock:  # Programs often leave a mock rig open, and it must not keep the handlers.
                register_rig(self)
            self._register_secrets(redacted_config.secrets)
            self._open_devices(drivers)
        except BaseException:
            self.close()
            raise
        stage_settings = drivers["stage"].settings
        self.zoom = ZoomController(config, getattr(stage_settings, "has_zoom_axis", True), self.camera, self.clock)
        confirms_zero = not getattr(stage_settings, "home", True)
        self.prompts_operator = self.has_manual_stage or self.zoom.mode == "manual" or confirms_zero

    def __enter__(self) -> Self:
        register_rig(self)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None:
                raise_if_replaced(error)
        finally:
            self.close()

    @property
    def has_manual_stage(self) -> bool:
        return has_capability(self.stage, OperatorMoved) and self.stage.manual

    def close(self) -> None:
        """Halt the stage, blank the projector and close the devices. Any thread may call it, repeatedly."""
        try:
            with defer_exit_signals(), self._close_lock, self._secret_registrations:
                self._is_closed = True
                self.halt_stage()
                self.blank_projector()
                while self._open_kinds:
                    with suppress(Exception):  # One failed device must not keep the others open.
                        getattr(self, self._open_kinds.pop()).close()
        finally:
            unregister_rig(self)

    def blank_projector(self) -> None:
        if "projector" in self._open_kinds:
            with suppress(Exception):
                self.projector.show(BLANK_IMAGE)

    def halt_stage(self) -> None:
        """Stop the stage, and mark its position as unknown, so that the next move homes it."""
        self._halt_count += 1
        self.pose, self._is_homed = None, False
        if "stage" in self._open_kinds and has_capability(self.stage, Stoppable):
            with defer_exit_signals(), suppress(Exception):
                self.stage.stop()

    def check_poses(self, poses: Iterable[Pose]) -> None:
        for pose in poses:
            self.zoom.check_pose(pose)
            if has_capability(self.stage, ValidatesPoses):
                try:
                    self.stage.check_pose(self.zoom.get_stage_pose(pose))
                except DeviceError as error:
                    raise InputError(scrub_text(str(error))) from None

    def move_to(self, pose: Pose) -> None:
        self.check_poses([pose])
        if self._is_closed and not self.config.is_all_mock:
            raise DeviceError("stage: the rig is closed. Open it again.")
        self.pose, initial_halt_count = None, self._halt_count
        try:
            with wrap_device_errors("stage"):
                if not self._is_homed and has_capability(self.stage, Homeable):
                    self.stage.home()
                self._is_homed = True
                self._raise_if_halted_since(initial_halt_count)
                self.stage.move_to(self.zoom.get_stage_pose(pose))
                self._raise_if_halted_since(initial_halt_count)
        except BaseException:
            self.halt_stage()
            raise
        with wrap_device_errors("camera"):
            self.zoom.set_zoom(pose.zoom_mm)
        self.pose = pose

    def reseed(self, seed: int) -> None:
        if self.bench:
            self.bench.reseed(seed)

    def convert_frame(self, frame: Image) -> Image:
        """Crop and resize a camera frame to the rig's `size`, with any digital zoom."""
        return crop_and_resize(frame, *self.config.size, self.zoom.get_digital_magnification()).copy()

    def get_device_settings(self) -> dict[str, dict[str, Any]]:
        """Return the part of each device's `settings` that a session may store."""
        return {kind: table.values for kind in DEVICE_KINDS if (table := self._redact_device_settings(kind))}

    def _redact_device_settings(self, kind: DeviceKind) -> RedactedTable | None:
        device = getattr(self, kind)
        if has_capability(device, ReportsSettings) and isinstance(device.settings, dict):
            return redact_table(device.settings.copy(), self._public_keys[kind])  # A driver's thread may update it.
        return None

    def _register_secrets(self, secrets: set[str]) -> None:
        if secrets:
            self._secret_registrations.enter_context(register_secrets(secrets))

    def _raise_if_halted_since(self, halt_count: int) -> None:
        """A driver that a signal handler or another thread has stopped may return as if it had arrived."""
        if self._halt_count != halt_count:
            raise DeviceError("stage: it was halted before it reached the pose. Run `labrig resume`, which homes it.")

    def _open_devices(self, drivers: Mapping[DeviceKind, ResolvedDriver]) -> None:
        """Report the errors of all devices together."""
        errors = []
        for kind, driver in drivers.items():
            try:
                with wrap_device_errors(kind):
                    setattr(self, kind, driver.open_device(self.bench))
                    self._open_kinds.append(kind)
                    if settings := self._redact_device_settings(kind):
                        self._register_secrets(settings.secrets)
            except DeviceError as error:
                errors.append(str(error))
        if errors:
            raise DeviceError("\n".join(errors))


def create_mock_bench(config: RigConfig, asset: Asset | None = None, clock: Clock | None = None) -> MockBench:
    asset = asset or load_asset(config.mock.scene, config.mock.up_axis)
    return MockBench(asset, config.mock, config.moves == "object", clock)


def open_rig(source: Path | str | Mapping[str, Any]) -> Rig:
    """Open the devices that a rig file, or an equivalent dict, names. Use the result in a `with` block."""
    with scrub_raised_errors():
        config = load_rig_config(source)
    return Rig(config)


def mock_rig(scene: Path | str = "tennis", **physics: Any) -> Rig:
    """Open the mock bench. `physics` takes the keys of a rig file's [mock] table."""
    return Rig(create_mock_config(scene, **physics))
