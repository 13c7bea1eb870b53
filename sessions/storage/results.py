"""Saves and loads sets of results. The CSV files are exports of these."""

from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from labrig.core.errors import InputError
from labrig.core.hashing import compute_key
from labrig.sessions.storage.records import Result, Unit
from labrig.sessions.storage.store import SessionStore

MAIN_RESULTS = ""
RESULTS_TOPIC = "results"
_RESULTS_ADAPTER = TypeAdapter(list[Result])


def save_results(
    store: SessionStore, results: list[Result], name: str = MAIN_RESULTS, linked_paths: Sequence[str] = ()
) -> None:
    """`linked_paths` are the files that `results` name and that no other unit of `store` holds."""
    path = store.save_bytes("results/", _RESULTS_ADAPTER.dump_json(results), ".json")
    key = compute_key(RESULTS_TOPIC, name)
    store.commit_units([Unit(key=key, topic=RESULTS_TOPIC, files=(path, *linked_paths), result={"name": name})])


def load_results(store: SessionStore) -> dict[str, list[Result]]:
    """Return the session's own results under MAIN_RESULTS, and each evaluation's and condition's under its name."""
    try:
        return {
            unit.result["name"]: _RESULTS_ADAPTER.validate_json(store.load_bytes(unit.files[0]))
            for unit in store.index.find_units_by_topic(RESULTS_TOPIC)
        }
    except ValidationError, LookupError:
        raise InputError(f"The results in {store.root} are damaged. `labrig resume` regenerates them.") from None
