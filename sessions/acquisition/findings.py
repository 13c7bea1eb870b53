"""Creates and reports the results of checks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from labrig.core.errors import DeviceError
from labrig.core.pose import Pose
from labrig.sessions.storage.events import CheckResult


def make_check_result(
    name: str, value: str, advice: str, is_problem: Any = False, is_warning: Any = False
) -> CheckResult:
    if is_problem or is_warning:
        return CheckResult(name, value, "problem" if is_problem else "warning", advice)
    return CheckResult(name, value)


def select_pose_findings(results: Sequence[CheckResult], pose: Pose) -> list[CheckResult]:
    """Return the warnings and problems, named for `pose`."""
    return [replace(result, name=f"{result.name} at {pose}") for result in results if result.level != "ok"]


def has_problem(results: Sequence[CheckResult]) -> bool:
    return any(result.level == "problem" for result in results)


def report_findings(results: Sequence[CheckResult], show_message: Callable[[str], None]) -> None:
    """Show each warning, and raise DeviceError if there is a problem."""
    for result in results:
        if result.level == "warning":
            show_message(str(result))
    if problems := [str(result) for result in results if result.level == "problem"]:
        raise DeviceError("\n".join(["The rig would give wrong data, so the run stopped.", *problems]))
