"""Progress as bars on a terminal, or as lines in a log file."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import rich.progress

from labrig.cli.display import console, print_text
from labrig.core.progress import Step, format_duration
from labrig.core.time_estimate import TimeEstimator
lazy from labrig.sessions.live.process import WatchProcess

LOG_INTERVAL_S = 15


class ProgressBars(TimeEstimator):
    """Without a terminal or `is_live`, prints lines. With `watch`, also serves each session's live page."""

    def __init__(self, is_live: bool = True, watch: bool = False) -> None:
        super().__init__()
        columns = (rich.progress.BarColumn(), rich.progress.TaskProgressColumn(), "{task.fields[time_left]}")
        description = rich.progress.TextColumn("{task.description}", markup=False)
        self._is_live = is_live and console.is_terminal
        self._bars = rich.progress.Progress(description, *columns, console=console, disable=not self._is_live)
        self._task_ids: dict[str, rich.progress.TaskID] = {}
        self._last_line_time = time.monotonic()
        self._watch = watch
        self._watch_process: WatchProcess | None = None

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._is_live:
            self._bars.stop()
        if self._watch_process:
            self._watch_process.close()
        if isinstance(error, KeyboardInterrupt):
            print_text(" ".join(["Stopped.", *getattr(error, "__notes__", ())]))

    def enter_session(self, directory: Path) -> None:
        if self._watch_process:
            self._watch_process.show_session(directory)
        elif self._watch:
            self._watch_process = WatchProcess(directory)
            print_text(f"Live page: {self._watch_process.url}")

    def start(self, steps: Sequence[Step]) -> None:
        super().start(steps)
        for task_id in self._bars.task_ids:
            self._bars.remove_task(task_id)
        self._task_ids = {step.key: self._bars.add_task(step.label, total=1, time_left="") for step in steps}
        self._total_task_id = self._bars.add_task("whole run", total=1, time_left=self._format_time_left())

    def update(self, step_key: str, fraction: float) -> None:
        if fraction <= self.fractions.get(step_key, 1):
            return
        super().update(step_key, fraction)
        self._bars.update(self._task_ids[step_key], completed=fraction)
        self._bars.update(self._total_task_id, completed=self.get_total_fraction(), time_left=self._format_time_left())
        if not self._is_live and (fraction >= 1 or time.monotonic() > self._last_line_time + LOG_INTERVAL_S):
            step, state = self.steps[step_key], "done" if fraction >= 1 else f"{fraction:.0%}"
            print_text(", ".join(filter(None, [f"{step.phase}: {step.label}", state, self._format_time_left()])))
            self._last_line_time = time.monotonic()

    def show_message(self, text: str) -> None:
        print_text(text)

    def _format_time_left(self) -> str:
        return f"about {format_duration(seconds)} left" if (seconds := self.estimate_seconds_left()) else ""
