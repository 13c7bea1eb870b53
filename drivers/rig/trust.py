"""Keeps the rigs that the user has opened in their state directory, so that `resume` never trusts a session's copy."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

from platformdirs import user_state_path

from labrig.core.errors import InputError
from labrig.core.files import write_atomically
from labrig.core.hashing import compute_key
from labrig.core.registry import is_import_path
from labrig.drivers.base import DEVICE_KINDS
from labrig.drivers.rig.config import RigConfig, load_rig_config
from labrig.drivers.rig.redaction import redact_rig_config

SALT_FILE = "salt"


def save_trusted_rig(config: RigConfig) -> str:
    """Return the identifier that `load_trusted_rig` takes. It is empty for a rig that `resume` never loads.

    The hash is salted, because with the rest of the rig in the session it would confirm a guessed password.
    """
    if config.is_all_mock:
        return compute_key(config)
    if _get_import_paths(config):
        return ""
    _get_rig_directory().mkdir(0o700, parents=True, exist_ok=True)
    if not (salt_path := _get_rig_directory() / SALT_FILE).is_file():
        write_atomically(salt_path, token_hex().encode())
    rig_id = compute_key(salt_path.read_bytes(), config)
    write_atomically(_get_rig_directory() / f"{rig_id}.json", config.model_dump_json().encode())
    return rig_id


def load_trusted_rig(session_copy: Mapping[str, Any], rig_id: str) -> RigConfig:
    stored_config = load_rig_config(session_copy)
    if stored_config.is_all_mock:
        return stored_config
    _refuse_import_paths(stored_config)
    if not (config := read_trusted_rig(rig_id) or _find_matching_rig(stored_config)):
        raise InputError("You have not opened this session's rig on this machine. Name it: --rig RIG.toml")
    _refuse_import_paths(config)
    return config


def read_trusted_rig(rig_id: str) -> RigConfig | None:
    if re.fullmatch(r"[0-9a-f]+", rig_id):
        with suppress(OSError, ValueError):
            return load_rig_config(json.loads((_get_rig_directory() / f"{rig_id}.json").read_bytes()))
    return None


def _find_matching_rig(stored_config: RigConfig) -> RigConfig | None:
    """Return the only trusted rig that has this redacted copy. An identifier from another machine has another salt."""
    expected_values = redact_rig_config(stored_config).values
    configs = filter(None, (read_trusted_rig(path.stem) for path in _get_rig_directory().glob("*.json")))
    matches = {compute_key(config): config for config in configs if redact_rig_config(config).values == expected_values}
    return matches.popitem()[1] if len(matches) == 1 else None


def _get_import_paths(config: RigConfig) -> list[str]:
    return [name for name in map(config.get_driver_name, DEVICE_KINDS) if is_import_path(name)]


def _refuse_import_paths(config: RigConfig) -> None:
    if names := _get_import_paths(config):
        raise InputError(f"This session used the driver {names[0]}, which is code. Name its rig again: --rig RIG.toml")


def _get_rig_directory() -> Path:
    return user_state_path("labrig") / "rigs"
