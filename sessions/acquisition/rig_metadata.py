"""Records a rig in a session's metadata, and compares a rig with that record."""

from pathlib import Path

from labrig.core.errors import InputError
from labrig.drivers.rig.rig import Rig
from labrig.drivers.rig.trust import save_trusted_rig
from labrig.sessions.storage.metadata import SessionKind, SessionMetadata


def describe_rig(rig: Rig, kind: SessionKind, name: str) -> SessionMetadata:
    config = rig.config
    subject = Path(config.mock.scene).stem if config.has_mock_camera else name
    return SessionMetadata(
        kind=kind,
        name=name or subject or kind,
        subject=subject,
        rig=rig.public_config,
        rig_id=save_trusted_rig(config),
        simulated=config.has_mock_camera or config.simulated,
        moves=config.moves,
        zoom=rig.zoom.mode,
        asks_operator=rig.prompts_operator,
        devices=rig.get_device_settings(),
    )


def require_same_rig(rig: Rig, stored: SessionMetadata) -> None:
    current = describe_rig(rig, stored.kind, "")
    comparisons = {key: (getattr(current, key), getattr(stored, key)) for key in ("moves", "zoom", "simulated")}
    comparisons["size"] = current.rig["size"], stored.rig.get("size")
    for key, (current_value, stored_value) in comparisons.items():
        if current_value != stored_value:
            raise InputError(
                f"{key}: the rig has {current_value}, but the session has {stored_value}. Use the same rig."
            )
