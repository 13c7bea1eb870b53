"""What an audit's session records of each attack, beside the results."""

from collections.abc import Sequence
from dataclasses import asdict, field
from typing import Any

from pydantic import TypeAdapter
from pydantic.dataclasses import dataclass

from labrig.core.hashing import compute_key
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.records import Unit
from labrig.sessions.storage.store import SessionStore

AUDIT_JOB_KEY = "audit"
ATTACKS_TOPIC = "audit attacks"
WHITE_BOX, TRANSFER, QUERIES, ALL_POSES = "white-box", "transfer", "queries", "all poses"
MIN_DIRECT_DELTA_E = 0.3  # A fainter pattern's ΔE is scaled down from that of a stronger copy.


@dataclass(frozen=True, kw_only=True)
class AuditJob:
    """The `job` of an audit's session. Sessions store the field names, so they may not change."""

    protocol: dict[str, Any]
    is_label_known: bool = True

    @property
    def version(self) -> str:
        return str(self.protocol["version"])


def get_audit_job(metadata: SessionMetadata) -> AuditJob:
    return AuditJob(**metadata.job[AUDIT_JOB_KEY])


def set_audit_job(metadata: SessionMetadata, job: AuditJob) -> None:
    metadata.job = {AUDIT_JOB_KEY: asdict(job)}


@dataclass(frozen=True, kw_only=True)
class AttackRun:
    """Sessions store the field names, so they may not change."""

    name: str  # The `variant` of its results.
    gradients: str = ""  # A GradientMode.
    step_count: int = 0
    is_screening: bool = False  # It was too far behind the white-box attack to be run in full.
    note: str = ""  # Why it did not work, or why it needed other gradients.
    predicted_delta_e: dict[str, float] = field(default_factory=dict)  # By pattern. Empty if the attack did not work.


_RUNS_ADAPTER = TypeAdapter(list[AttackRun])


def save_attack_runs(store: SessionStore, runs: Sequence[AttackRun]) -> None:
    result = {"runs": _RUNS_ADAPTER.dump_python(list(runs), mode="json")}
    store.commit_units([Unit(key=compute_key(ATTACKS_TOPIC), topic=ATTACKS_TOPIC, result=result)])


def load_attack_runs(store: SessionStore) -> list[AttackRun]:
    return _RUNS_ADAPTER.validate_python(store.index.units[compute_key(ATTACKS_TOPIC)].result["runs"])
