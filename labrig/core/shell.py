"""Quotes the arguments of commands that labrig prints for the user to run."""

import re
import shlex
import sys

_NEEDS_NO_WINDOWS_QUOTES = re.compile(r"[\w.:/\\+-]+")
# Inside double quotes, cmd.exe expands %NAME% and PowerShell expands $NAME. A backslash before a quote escapes it.
_UNQUOTED_PART = re.compile(r"(\\*[$%]|\\+\Z)")
_LEADING_CHARACTERS = re.compile(r"\\*[\w.]")


def quote_argument(argument: object) -> str:
    return quote_windows_argument(str(argument)) if sys.platform == "win32" else shlex.quote(str(argument))


def quote_windows_argument(text: str) -> str:
    """Quote `text` for the cmd.exe prompt, in a form that PowerShell reads the same way.

    The exception is a backtick or a typographic double quote, for which the two shells have no common form.
    """
    if _NEEDS_NO_WINDOWS_QUOTES.fullmatch(text):
        return text
    # If an argument starts with a quote, PowerShell ends it at the closing one.
    leading_match = _LEADING_CHARACTERS.match(text) if _UNQUOTED_PART.search(text) else None
    prefix = leading_match[0] if leading_match else ""
    parts = _UNQUOTED_PART.split(text.removeprefix(prefix))
    parts[::2] = ['"' + part.replace('"', '""') + '"' for part in parts[::2]]
    has_empty_ending = len(parts) > 1 and parts[-1] == '""'
    return prefix + "".join(parts[:-1] if has_empty_ending else parts)
