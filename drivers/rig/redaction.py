"""The allow-list for the rig tables and device settings that a session stores, because people share sessions.

Numbers and flags are stored. Text is stored only under a key that its driver lists in `public_keys`.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from labrig.core.errors import InputError
from labrig.core.registry import is_import_path
from labrig.drivers.base import DEVICE_KINDS, DeclaresPublicKeys, DeviceKind, has_capability
from labrig.drivers.registry import DRIVERS
from labrig.drivers.rig.config import RigConfig

HIDDEN = "(hidden)"
_KEY_NAME = re.compile(r"[\w$ .-]{1,64}")
_PLAIN_TEXT = re.compile(r"[^=@?]*")  # Excludes pipelines, connection strings and user@host.
# It does not match if an @ follows the host, since the apparent host may then be part of a password.
_URL = re.compile(r"(?P<scheme>\w[\w+.-]*://)([^/?#]*@)?(?P<host>([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?)([/?#][^@]*)?")
# A password or a PIN can be a number, so the numbers under these keys are hidden too.
_CREDENTIAL_KEY = re.compile(r"pass|pwd|secret|token|auth(?!or)|credential|psk|apikey|(\b|_)(pin|pw|key)(\b|_)", re.I)


@dataclass(frozen=True)
class RedactedTable:
    values: dict[str, Any]  # Safe to store.
    secrets: set[str]  # The original text of each value that was hidden or shortened.


def get_public_keys(driver: object) -> Collection[str]:
    return driver.public_keys if has_capability(driver, DeclaresPublicKeys) else ()


def resolve_public_keys(kind: DeviceKind, driver_name: str) -> Collection[str]:
    """Return a registered driver's public keys. An import path has none here, since resolving it would run its code."""
    try:
        return () if is_import_path(driver_name) else get_public_keys(DRIVERS[kind].resolve(driver_name, kind))
    except InputError:
        return ()


def redact_url(url: str) -> str:
    """Return only the scheme, host and port."""
    match = _URL.fullmatch(url)
    return match["scheme"] + match["host"] if match else HIDDEN


def redact_table(table: Mapping[Any, Any], public_keys: Collection[str] = ()) -> RedactedTable:
    """`public_keys` match at any depth, in any letter case."""
    lowercase_public_keys = {key.lower() for key in public_keys}
    secrets: set[str] = set()

    def redact_mapping(mapping: Mapping[Any, Any], is_credential: bool) -> dict[str, Any]:
        redacted = {}
        for index, (key, value) in enumerate(mapping.items()):
            name = str(key)
            if not _KEY_NAME.fullmatch(name):
                secrets.add(name)
                name = f"{HIDDEN} {index}"
            is_public = name.lower() in lowercase_public_keys
            has_credential_name = not is_public and bool(_CREDENTIAL_KEY.search(name))
            redacted[name] = redact_value(value, is_public, is_credential or has_credential_name)
        return redacted

    def redact_value(value: Any, is_public: bool, is_credential: bool) -> Any:
        match value:
            case None | bool():
                return value
            case np.generic() | np.ndarray():
                return redact_value(value.tolist(), is_public, is_credential)
            case Mapping():
                return redact_mapping(value, is_credential)
            case list() | tuple() | set():
                return [redact_value(item, is_public, is_credential) for item in value]
            case Real() if not is_credential:
                return int(value) if isinstance(value, Integral) else float(value)
        text = str(value)
        stored_text = _redact_public_text(text) if is_public and not is_credential else HIDDEN
        if stored_text != text:
            secrets.add(text)
        return stored_text

    return RedactedTable(redact_mapping(table, False), secrets)


def redact_rig_config(
    config: RigConfig, public_keys: Mapping[DeviceKind, Collection[str]] | None = None
) -> RedactedTable:
    """Only the device tables are free-form. The other keys are labrig's own, and reopen a mock rig."""
    values, secrets = config.model_dump(mode="json", exclude=set[str](DEVICE_KINDS)), set()
    for kind in DEVICE_KINDS:
        driver_name = config.get_driver_name(kind)
        keys = public_keys[kind] if public_keys else resolve_public_keys(kind, driver_name)
        options = redact_table(config.get_driver_options(kind), keys)
        values[kind] = {"driver": driver_name, **options.values}
        secrets |= options.secrets
    return RedactedTable(values, secrets)


def _redact_public_text(text: str) -> str:
    if "://" in text:
        return redact_url(text)
    return text if _PLAIN_TEXT.fullmatch(text) else HIDDEN
