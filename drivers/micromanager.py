"""The Micro-Manager core, which a camera and a stage share if they name one configuration file."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from labrig.core.errors import DeviceError
from labrig.core.settings import Settings
from labrig.drivers.base import DeviceKind
from labrig.drivers.extras import import_extra

PYTHON_DEVICE_PREFIX = b"#py "
DEFAULT_DEVICE_ROLES = ("Camera", "Focus", "XYStage")

# A device can be opened only once, so there is one core for each configuration file.
_cores: dict[Path, Any] = {}
_reference_counts: Counter[Path] = Counter()


class CoreSettings(Settings):
    config: str  # The path of a hardware configuration (.cfg) file.
    adapter_directory: str = ""  # The default is the Micro-Manager installation that pymmcore-plus finds.


def import_pymmcore_plus() -> ModuleType:
    root_logger = logging.getLogger()
    level = root_logger.level
    try:
        return import_extra("pymmcore_plus", "micromanager")
    finally:
        root_logger.setLevel(level)  # The import sets it to DEBUG.


@contextmanager
def open_core(options: CoreSettings, kind: DeviceKind) -> Iterator[Any]:
    """Yield the core for `options.config`. Its devices are unloaded when its last user exits."""
    config_path = Path(options.config).expanduser().resolve()
    if config_path not in _cores:
        _cores[config_path] = _load_core(config_path, options.adapter_directory, kind)
    _reference_counts[config_path] += 1
    try:
        yield _cores[config_path]
    finally:
        _reference_counts[config_path] -= 1
        if not _reference_counts[config_path]:
            _cores.pop(config_path).unloadAllDevices()


def get_device_labels(core: Any, type_name: str) -> list[str]:
    """`type_name` is a member of pymmcore_plus.DeviceType."""
    return list(core.getLoadedDevicesOfType(import_pymmcore_plus().DeviceType[type_name]))


def describe_device(core: Any, label: str) -> str:
    return f"{core.getDeviceLibrary(label)} {core.getDeviceName(label)}"


def list_configurations() -> dict[str, str]:
    """Map each configuration in the working directory and in Micro-Manager's own to its default camera and stages.

    The files are only parsed, since loading an adapter can move a stage or search a network.
    """
    directories = [Path.cwd(), *map(Path, import_pymmcore_plus().find_micromanager(return_first=False))]
    descriptions = {}
    for path in (path for directory in directories for path in sorted(directory.glob("*.cfg")) if path.is_file()):
        lines = path.read_bytes().replace(PYTHON_DEVICE_PREFIX, b"").decode(errors="replace").splitlines()
        devices = []
        for line in lines:
            match line.strip().split(","):
                case ["Property", "Core", role, label] if role in DEFAULT_DEVICE_ROLES:
                    devices.append(f'{role} "{label}"')
        if devices:
            descriptions[str(path)] = ", ".join(devices)
    return descriptions


def _load_core(config_path: Path, adapter_directory: str, kind: DeviceKind) -> Any:
    core_class = import_pymmcore_plus().CMMCorePlus
    if not config_path.is_file():
        raise DeviceError(f"{kind}.config: there is no file {config_path}. See `labrig devices`.")
    if any(line.startswith(PYTHON_DEVICE_PREFIX) for line in config_path.read_bytes().splitlines()):
        core_class = import_extra("pymmcore_plus.experimental.unicore", "micromanager").UniMMCore
    core = core_class(mm_path=str(Path(adapter_directory).expanduser()) if adapter_directory else None)
    try:
        core.loadSystemConfiguration(config_path)
    except Exception as error:  # The core and its adapters raise several types.
        core.unloadAllDevices()
        cause = " ".join(str(error).split())  # The first line names only the position in the file.
        raise DeviceError(
            f"{kind}.config: Micro-Manager cannot load {config_path.name} ({cause}). Close Micro-Manager, check the "
            f"devices, and set {kind}.adapter_directory if its adapters were not found."
        ) from error
    return core
