"""Imports the vendor libraries that are optional extras."""

import importlib
from types import ModuleType

from labrig.core.errors import DeviceError, summarize_error


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise DeviceError(
            f"The {extra_name} driver needs the {extra_name} extra ({summarize_error(error)}). "
            f'In a clone, run: pip install ".[{extra_name}]"'
        ) from error
