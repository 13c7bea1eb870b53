"""Converts file names, which on Linux are arbitrary bytes, to text that can be stored and printed."""

from typing import Any

from labrig.core.errors import InputError


def escape_undecodable(text: str) -> str:
    r"""Replace each byte that was not valid UTF-8 with an escape: a Latin-1 `café` becomes `caf\xe9`."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def escape_undecodable_values(value: Any) -> Any:
    """Apply `escape_undecodable` to each string in a JSON value."""
    if isinstance(value, dict):
        return {escape_undecodable_values(key): escape_undecodable_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape_undecodable_values(item) for item in value]
    return escape_undecodable(value) if isinstance(value, str) else value


def require_utf_8(value: Any) -> None:
    """Refuse a string, or a JSON value that holds one, with a byte that was not valid UTF-8."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            require_utf_8(item)
    elif isinstance(value, str) and (escaped := escape_undecodable(value)) != value:
        raise InputError(f"The path {escaped} is not valid UTF-8, so a session cannot store it. Rename it.")
