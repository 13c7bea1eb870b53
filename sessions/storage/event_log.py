"""events.jsonl: an append-only log that stays readable if it is truncated at any byte."""

import json
import os
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from labrig.core.file_names import escape_undecodable_values
from labrig.core.files import write_atomically

EVENT_LOG_FILE = "events.jsonl"
LOG_SIZE_FILE = "events.size"  # The log's LogSize after its last append, as a JSON list.
MAX_SIZE_FILE_BYTES = 100

type LogEntry = dict[str, Any]


class LogSize(NamedTuple):
    """A log with fewer lines has lost entries. `byte_count` only saves an append from counting them again."""

    line_count: int
    byte_count: int


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def read_entries(path: Path) -> Iterator[tuple[int, LogEntry | None]]:
    """Yield each line number with its entry, or with None if it is corrupt. An unterminated last line is skipped."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            try:
                entry = json.loads(line)
            except ValueError, RecursionError:
                entry = None
            yield line_number, entry if isinstance(entry, dict) and isinstance(entry.get("kind"), str) else None


def append_entries(path: Path, entries: Iterable[LogEntry]) -> None:
    lines = (json.dumps({**escape_undecodable_values(entry), "time": format_current_time()}) for entry in entries)
    data = "".join(f"{line}\n" for line in lines).encode()
    size_path = path.with_name(LOG_SIZE_FILE)
    with path.open("a+b") as file:
        _truncate_partial_line(file)
        size, byte_count = read_committed_size(size_path), file.seek(0, os.SEEK_END)
        line_count = size.line_count if size and size.byte_count == byte_count else count_lines(path)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    write_atomically(size_path, json.dumps(LogSize(line_count + data.count(b"\n"), byte_count + len(data))).encode())


def count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(line.endswith(b"\n") for line in file)


def read_committed_size(size_path: Path) -> LogSize | None:
    if not size_path.is_file():
        return None
    try:
        with size_path.open("rb") as file:
            return LogSize(*map(int, json.loads(file.read(MAX_SIZE_FILE_BYTES))))
    except ValueError, TypeError, OverflowError:
        return None


def _truncate_partial_line(file: BinaryIO) -> None:
    end = size = file.tell()
    while end:
        file.seek(end - 1)
        if file.read(1) == b"\n":
            break
        end -= 1
    if end < size:
        file.truncate(end)
