"""Logs the start and the end of a run, and leaves the bench safe however it ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from labrig.core.errors import is_disk_full
from labrig.core.shell import quote_argument
from labrig.drivers.rig.scrubbing import scrub_text
from labrig.sessions.acquisition.controller import CaptureController
from labrig.sessions.storage.events import FaultEvent, RunStatus, StartEvent, StopEvent
from labrig.sessions.storage.store import SessionStore


@dataclass
class RunOutcome:
    status: RunStatus = "complete"


@contextmanager
def record_run(store: SessionStore, controller: CaptureController | None = None) -> Iterator[RunOutcome]:
    outcome = RunOutcome()
    try:
        store.log_event(StartEvent())
        yield outcome
        store.log_event(StopEvent(status=outcome.status))
    except BaseException as error:
        if controller:
            controller.rig.halt_stage()
        with suppress(OSError):  # The disk may be the cause.
            if isinstance(error, Exception):
                store.log_event(FaultEvent(message=scrub_text(str(error))))
            store.log_event(StopEvent(status="failed" if isinstance(error, Exception) else "interrupted"))
        if is_disk_full(error):
            error.add_note("Free some space on the disk.")
        error.add_note(f"Completed work is kept. To continue: labrig resume {quote_argument(store.root)}")
        raise
    finally:
        if controller:
            controller.rig.blank_projector()
            controller.stream.close()
