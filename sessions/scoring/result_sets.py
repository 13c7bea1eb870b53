"""What a set of results is: its kind, and the victims that scored it. Imports no torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from labrig.core.hashing import compute_key
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.records import Result, Unit
from labrig.sessions.storage.results import MAIN_RESULTS
from labrig.sessions.storage.store import SessionStore
lazy from labrig.victims.base import Victim

IDENTITY_TOPIC = "victim identities"
HASH_LENGTH = 8


class VictimIdentity(NamedTuple):
    """What distinguishes two victims of one name. A field is empty if it is unknown. Sessions store it as a list."""

    weights: str = ""
    labels: str = ""


def is_evaluation(result_set_name: str, results: Sequence[Result]) -> bool:
    """The other kinds are a session's own results and those of a condition."""
    return result_set_name != MAIN_RESULTS and not any(result.condition for result in results)


def is_replay(metadata: SessionMetadata, results: Sequence[Result], own_results: Sequence[Result]) -> bool:
    """Return whether `results` show patterns under another condition than their own. A recalibration makes new ones."""
    if metadata.condition:
        return bool(metadata.job)
    own_patterns = {result.pattern for result in own_results}
    return all(result.condition and result.pattern in own_patterns for result in results)


def identify_victim(victim: Victim) -> VictimIdentity:
    labels = f"{len(victim.labels)} classes {compute_key(list(victim.labels))[:HASH_LENGTH]}"
    return VictimIdentity((victim.weights_hash or "")[:HASH_LENGTH], labels)


def save_victim_identities(
    store: SessionStore, identities: Mapping[str, VictimIdentity], result_set_name: str = MAIN_RESULTS
) -> None:
    values = {name: list(identity) for name, identity in identities.items()}
    unit = Unit(key=compute_key(IDENTITY_TOPIC, result_set_name), topic=IDENTITY_TOPIC, result=values)
    if store.index.units.get(unit.key) != unit:
        store.commit_units([unit])


def load_victim_identity(store: SessionStore, victim_name: str, result_set_name: str) -> VictimIdentity:
    """Format 1 has only the weights of a session's own victims."""
    unit = store.index.units.get(compute_key(IDENTITY_TOPIC, result_set_name))
    identity = VictimIdentity(*unit.result.get(victim_name, ())) if unit else VictimIdentity()
    if result_set_name == MAIN_RESULTS:
        return identity._replace(weights=store.metadata.weights.get(victim_name, "")[:HASH_LENGTH])
    return identity
