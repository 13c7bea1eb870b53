"""A session's files, metadata and index, and the only way to add to its log."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from labrig.core.files import write_atomically
from labrig.core.hashing import compute_key
from labrig.sessions.storage.event_log import EVENT_LOG_FILE, append_entries, read_entries
from labrig.sessions.storage.events import Event, ExportEvent
from labrig.sessions.storage.files import ContentStore
from labrig.sessions.storage.index import SessionIndex, serialize_unit
from labrig.sessions.storage.metadata import FORMAT_VERSION, METADATA_FILE, SessionMetadata, read_metadata
from labrig.sessions.storage.records import Unit


class SessionStore(ContentStore):
    def __init__(self, root: Path | str, metadata: SessionMetadata | None = None) -> None:
        super().__init__(root)
        self.metadata = metadata or read_metadata(self)
        self.reload_index()

    def reload_index(self) -> None:
        self.index = SessionIndex(read_entries(self.resolve_path(EVENT_LOG_FILE)))

    def save_metadata(self) -> None:
        self.metadata.format_version = FORMAT_VERSION
        write_atomically(self.resolve_path(METADATA_FILE), self.metadata.model_dump_json(indent=1).encode())

    def log_event(self, event: Event) -> None:
        self.commit_units([], event)

    def commit_units(self, units: Sequence[Unit], *events: Event) -> None:
        """Append `events` and then `units` in one write. The units' files must already be on disk."""
        event_entries = [{"kind": event.kind, **to_jsonable_python(event)} for event in events]
        append_entries(self.resolve_path(EVENT_LOG_FILE), [*event_entries, *(*serialize_unit(u) for u in units)])
        self.index.events += event_entries
        for unit in units:
            self.index.add_unit(unit)

    def get_or_compute[Item](
        self,
        topic: str | None,
        items: Mapping[str, Item],
        compute: Callable[[list[Item]], Iterable[Any]],
        batch_size: int,
    ) -> dict[str, Any]:
        """Return a JSON value for each key of `items`, from the log if it has one. No `topic` means no cache."""
        values = {**unit.result for unit in self.index.find_units_by_topic(topic)} if topic else {}
        for keys in batched([key for key in items if key not in values], batch_size, strict=False):
            computed = to_jsonable_python(dict(zip(keys, compute([items[key] for key in keys]), strict=True)))
            if topic:
                self.commit_units([Unit(key=compute_key(topic, keys), topic=topic, result=computed)])
            values |= computed
        return values

    def write_exports(self, files: Mapping[str, bytes]) -> None:
        """Write files with fixed names, which can always be regenerated."""
        self.log_event(ExportEvent())  # If the process is killed from here on, the old checksums must not apply.
        for name, data in files.items():
            write_atomically(self.resolve_path(name), data)
        self.log_event(ExportEvent(checksums={name: str(self.compute_checksum(name)) for name in files}))
