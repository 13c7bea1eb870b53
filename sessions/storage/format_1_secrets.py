"""Removes the secrets that format 1 stored in session.json, in the log's messages and in report.html."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from markupsafe import escape

from labrig.core.errors import InputError
from labrig.core.files import write_atomically
from labrig.drivers.base import DEVICE_KINDS
from labrig.drivers.rig.config import RigConfig, load_rig_config
from labrig.drivers.rig.redaction import redact_rig_config, redact_table, resolve_public_keys
from labrig.drivers.rig.scrubbing import register_secrets, scrub_text
from labrig.drivers.rig.trust import read_trusted_rig, save_trusted_rig
from labrig.sessions.storage.event_log import EVENT_LOG_FILE, LOG_SIZE_FILE, read_entries
from labrig.sessions.storage.events import ExportEvent, FaultEvent, RetakeEvent
from labrig.sessions.storage.metadata import METADATA_FILE, SessionMetadata
from labrig.sessions.storage.store import SessionStore

REPORT_FILE = "report.html"
MESSAGE_FIELDS = {FaultEvent.kind: "message", RetakeEvent.kind: "reason"}
# Format 1's report ends with a copy of session.json.
_METADATA_IN_REPORT = re.compile(rb"(?<=weight hashes</summary><pre>)[^<]*")


def scrub_format_1_secrets(store: SessionStore) -> None:
    """The caller holds the lock, and saves the metadata afterwards. Until then, an interrupted scrub is repeated."""
    try:
        stored_config = load_rig_config(store.metadata.rig)
    except InputError:  # A craft or an import has no rig.
        return
    if stored_config.is_all_mock:
        return
    with register_secrets(_redact_metadata(store.metadata, stored_config)):
        messages = {
            str(entry.get(MESSAGE_FIELDS[entry["kind"]]))
            for entry in store.index.events
            if entry["kind"] in MESSAGE_FIELDS
        }
        replacements = {message: scrubbed for message in messages if (scrubbed := scrub_text(message)) != message}
    _scrub_report(store, replacements)
    if replacements:
        _scrub_event_log(store, replacements)


def _redact_metadata(metadata: SessionMetadata, stored_config: RigConfig) -> set[str]:
    """Return the secrets. The user's trusted rig adds those that format 1 hid in session.json but not in messages."""
    redacted_config = redact_rig_config(stored_config)
    metadata.rig, secrets = redacted_config.values, redacted_config.secrets
    for kind in DEVICE_KINDS:
        if isinstance(settings := metadata.devices.get(kind), dict):
            redacted = redact_table(settings, resolve_public_keys(kind, stored_config.get_driver_name(kind)))
            metadata.devices[kind] = redacted.values
            secrets |= redacted.secrets
    trusted_config = read_trusted_rig(metadata.rig_id)
    metadata.rig_id = ""  # It was an unsalted hash of the secrets.
    if trusted_config:
        secrets |= redact_rig_config(trusted_config).secrets
        with suppress(OSError):
            metadata.rig_id = save_trusted_rig(trusted_config)
    return secrets


def _scrub_report(store: SessionStore, replacements: Mapping[str, str]) -> None:
    if not (path := store.resolve_path(REPORT_FILE)).is_file():
        return
    export = store.index.get_last_event(ExportEvent) or ExportEvent()
    was_intact = export.checksums.get(REPORT_FILE) == store.compute_checksum(REPORT_FILE)
    page = _METADATA_IN_REPORT.sub(f"See {METADATA_FILE}.".encode(), path.read_bytes())
    for message in sorted(replacements, key=len, reverse=True):
        page = page.replace(escape(message).encode(), escape(replacements[message]).encode())
    write_atomically(path, page)
    if was_intact:
        checksum = str(store.compute_checksum(REPORT_FILE))
        store.log_event(replace(export, checksums=export.checksums | {REPORT_FILE: checksum}))


def _scrub_event_log(store: SessionStore, replacements: Mapping[str, str]) -> None:
    """Every other line keeps its bytes and its number."""
    path = store.resolve_path(EVENT_LOG_FILE)
    lines = path.read_bytes().split(b"\n")
    for line_number, entry in read_entries(path):
        if entry and (field := MESSAGE_FIELDS.get(entry["kind"])) and str(entry.get(field)) in replacements:
            lines[line_number - 1] = json.dumps({**entry, field: replacements[str(entry[field])]}).encode()
    store.resolve_path(LOG_SIZE_FILE).unlink(missing_ok=True)  # Otherwise the shorter log would count as truncated.
    write_atomically(path, b"\n".join(lines))
    store.reload_index()
