"""Resolves and validates a rig's drivers before any device is opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from labrig.core.config import validate_settings
from labrig.core.errors import DeviceError, InputError, summarize_error
from labrig.core.settings import Settings
from labrig.drivers.base import DeviceKind
from labrig.drivers.registry import DRIVERS, Driver, get_settings_class
from labrig.drivers.rig.config import RigConfig
from labrig.drivers.rig.redaction import get_public_keys, redact_table
from labrig.drivers.rig.scrubbing import ScrubbedError, register_secrets, scrub_exception, scrub_raised_errors
lazy from labrig.drivers.mock.bench import MockBench


@contextmanager
def wrap_device_errors(kind: DeviceKind) -> Iterator[None]:
    """Re-raise any exception from a driver as a DeviceError that names its device, and holds no secret."""
    try:
        yield
    except Exception as error:
        scrubbed = scrub_exception(error)
        if isinstance(scrubbed, DeviceError):
            raise
        summary = summarize_error(scrubbed).removeprefix(f"{ScrubbedError.__name__}: ")
        raise DeviceError(f"{kind}: {summary}. Check the device and [{kind}] in the rig file.") from scrubbed


@dataclass(frozen=True)
class ResolvedDriver:
    driver: Driver
    options: dict[str, Any]
    settings: Settings | None  # The validated options, if the driver declares a Settings class.
    is_mock: bool

    def open_device(self, mock_bench: MockBench | None) -> Any:
        if self.is_mock:
            return self.driver(mock_bench)
        return self.driver(**self.options) if self.settings is None else self.driver(self.settings)


def resolve_driver(config: RigConfig, kind: DeviceKind) -> ResolvedDriver:
    driver = DRIVERS[kind].resolve(config.get_driver_name(kind), f"{kind}.driver")
    options, is_mock = config.get_driver_options(kind), kind in config.mock_devices
    if is_mock and options:
        raise InputError(f"{kind}.{min(options)}: a mock device has no options. Put its physics under [mock].")
    settings_class = get_settings_class(driver)
    with register_secrets(redact_table(options, get_public_keys(driver)).secrets), scrub_raised_errors():
        settings = validate_settings(settings_class, options, kind) if settings_class else None
    return ResolvedDriver(driver, options, settings, is_mock)
