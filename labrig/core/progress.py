"""The steps of a run, with their estimated costs, and the callback interface that reports progress on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

type ProgressCounter = Callable[[int], None]  # Takes the number of items that have just been completed.


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@dataclass(frozen=True)
class Step:
    """One progress bar. `key` identifies it in `Progress.update`; `label` is only displayed."""

    key: str
    label: str
    seconds: float
    frame_count: int = 0
    byte_count: int = 0
    phase: str = ""
    victim_names: tuple[str, ...] = ()  # If given, `seconds` is proportional to the mean cost of these victims.

    @property
    def uses_bench(self) -> bool:
        return self.frame_count > 0


class Progress:
    """Callback interface for a run's progress. The base class ignores every call."""

    def enter_session(self, directory: Path) -> None: ...

    def start(self, steps: Sequence[Step]) -> None: ...

    def update(self, step_key: str, fraction: float) -> None: ...

    def finish_phase(self, phase: str) -> None: ...

    def show_message(self, text: str) -> None: ...

    def show_records(self, records: Sequence[Any]) -> None:
        """Called with the finished patterns' records, and then with the results so far."""

    def create_counter(self, step_key: str, total_count: int) -> ProgressCounter:
        completed_count = 0

        def add_completed(count: int) -> None:
            nonlocal completed_count
            completed_count += count
            self.update(step_key, completed_count / max(total_count, 1))

        return add_completed
