"""Printed commands must reach labrig with their arguments unchanged."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labrig.core.shell import quote_argument, quote_windows_argument

WINDOWS_PATHS = [
    r"C:\runs\teddy",
    r"C:\Users\Zoë O'Neil\R&D (1); a,b=c^!{x}#@",
    r"C:\my runs\100%\%PATH%",
    r"C:\$HOME\$(echo x) $$ y$",
    r"\\server\c$\my runs",
    "runs\\my session\\",
]


def parse_with_cmd(text):
    """Apply cmd.exe's rules, then the C runtime's, to one argument in which no backslash may escape a quote."""
    assert not re.search(r"%\w+%", text) and '\\"' not in text
    assert not re.search(r"[\s&|<>^()]", "".join(text.split('"')[::2]))
    return re.sub(r'"((?:[^"]|"")*)"', lambda match: match[1].replace('""', '"'), text)


@pytest.mark.parametrize(
    ("platform", "argument", "expected"),
    [
        ("linux", "my runs/$x", "'my runs/$x'"),
        ("win32", r"C:\runs\teddy", r"C:\runs\teddy"),
        ("win32", r"C:\my runs\R&D", r'"C:\my runs\R&D"'),
    ],
)
def test_quoting_follows_the_platform(platform, argument, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        quoted = quote_argument(argument)
    assert quoted == expected


@given(st.sampled_from(WINDOWS_PATHS) | st.text("aB1.:\\ %$&^()!';`", max_size=12))
def test_windows_argument_survives_cmd(path):
    assert parse_with_cmd(quote_windows_argument(path)) == path


@pytest.mark.skipif(not shutil.which("pwsh"), reason="needs PowerShell")
def test_windows_argument_survives_powershell(tmp_path, monkeypatch):
    monkeypatch.setenv("POWERSHELL_TELEMETRY_OPTOUT", "1")
    arguments = " ".join(map(quote_windows_argument, WINDOWS_PATHS))
    script = f"& '{sys.executable}' -c 'import json, sys; print(json.dumps(sys.argv[1:]))' {arguments}"
    (tmp_path / "command.ps1").write_text(script, encoding="utf-8-sig")
    output = subprocess.check_output(["pwsh", "-NoProfile", "-File", tmp_path / "command.ps1"])
    assert json.loads(output) == WINDOWS_PATHS
