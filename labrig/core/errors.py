"""The exceptions that labrig raises. Each message names the cause and the next step."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

MAX_SUMMARY_LENGTH = 300
FRAMEWORK_PACKAGES = ("labrig", "contextlib", "torch")


class InputError(ValueError):
    """An argument or a file that the user gave cannot be used."""


class PluginError(InputError):
    """An attack, surrogate, victim, metric or defence raised an exception or returned an invalid value."""


class DeviceError(RuntimeError):
    """A device failed, or the bench is in a state that would give wrong data."""


def summarize_error(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:MAX_SUMMARY_LENGTH]}"


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def wrap_plugin_errors(description: str, passthrough: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Re-raise exceptions as a PluginError that starts with `description`, such as "The attack 'pgd'"."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (InputError, DeviceError, *passthrough)) or is_disk_full(error):
            raise
        raise PluginError(
            f"{description} raised {summarize_error(error)} ({_locate_error(error)}). Correct it, or remove it."
        ) from error


def _locate_error(error: Exception) -> str:
    """Return the file and line of the innermost frame in the plug-in's own package."""
    frames = [
        (frame.f_globals.get("__name__", "").partition(".")[0], f"{frame.f_code.co_filename}, line {line_number}")
        for frame, line_number in traceback.walk_tb(error.__traceback__)
    ]
    plugin_package = next((package for package, _ in frames if package not in FRAMEWORK_PACKAGES), "labrig")
    return [location for package, location in frames if package == plugin_package][-1]
