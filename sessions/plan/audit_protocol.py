"""The audit's fixed protocols. Any change to what an audit does needs a new `version`."""

from labrig.core.errors import InputError
from labrig.core.pose import PAPER_POSES
from labrig.core.settings import Settings
from labrig.sessions.plan.model import Poses

DEFAULT_PROTOCOL = "standard"


class AuditProtocol(Settings):
    """Sessions store the field names, so they may not change."""

    version: str
    poses: Poses
    pattern_size: int
    substitutes: tuple[str, ...]
    steps: int  # Of an attack that runs in full.
    all_pose_steps: int
    transfer_screening_steps: int
    query_screening_steps: int


PROTOCOLS = {
    DEFAULT_PROTOCOL: AuditProtocol(
        version="1",
        poses=PAPER_POSES,
        pattern_size=256,
        substitutes=("mobilenetv3_large_100.ra_in1k", "resnet18", "efficientnet_b0.ra_in1k", "resnet50"),
        steps=160,
        all_pose_steps=42,
        transfer_screening_steps=6,
        query_screening_steps=2,
    ),
    "smoke": AuditProtocol(
        version="smoke",
        poses=PAPER_POSES[:2],
        pattern_size=128,
        substitutes=("mobilenetv3_large_100.ra_in1k",),
        steps=12,
        all_pose_steps=4,
        transfer_screening_steps=1,
        query_screening_steps=1,
    ),
}


def select_protocol(preset: str | None, poses: Poses | None = None) -> AuditProtocol:
    """Other `poses` give a protocol of another version, so that its numbers are not mistaken for the standard's."""
    if (protocol := PROTOCOLS.get((preset or DEFAULT_PROTOCOL).lower())) is None:
        raise InputError(f"preset: an audit has no {preset!r}. Use one of: {', '.join(PROTOCOLS)}.")
    if poses is None or set(poses) == set(protocol.poses):
        return protocol
    return protocol.model_copy(update={"version": f"{protocol.version}, other poses", "poses": tuple(poses)})
