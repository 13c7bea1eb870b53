"""Prompts for the person at the bench."""

from labrig.core.errors import DeviceError


def confirm_action(instruction: str) -> None:
    try:
        answer = input(f"{instruction} Press Enter when done, or type no to stop: ")
    except EOFError:
        raise DeviceError(f"Standard input is closed, so nobody can confirm: {instruction} Use a terminal.") from None
    if answer.strip().lower() not in ("", "y", "yes", "ok"):
        raise DeviceError(f"The operator stopped at: {instruction}")
