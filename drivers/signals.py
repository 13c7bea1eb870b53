"""The signals that end a process, and a critical section that they cannot interrupt."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

EXIT_SIGNALS = tuple(
    signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK") if hasattr(signal, name)
)
MAX_DEFERRAL_S = 10.0


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def get_catchable_signals() -> list[signal.Signals]:
    """Omits a signal that is ignored, as under nohup, or whose handler Python did not install and cannot restore."""
    return [number for number in EXIT_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]


@contextmanager
def defer_exit_signals() -> Iterator[None]:
    """Deliver exit signals after the block, so that a second Ctrl-C cannot abort a halt.

    A signal that arrives after MAX_DEFERRAL_S raises KeyboardInterrupt, so a hung driver can still be interrupted.
    """
    if not is_main_thread():  # Handlers raise only in the main thread.
        yield
        return
    pending_signals: list[int] = []
    deadline = time.monotonic() + MAX_DEFERRAL_S

    def record_signal(number: int, _frame: FrameType | None) -> None:
        pending_signals.append(number)
        if time.monotonic() > deadline:
            raise KeyboardInterrupt

    previous_handlers = {number: signal.getsignal(number) for number in get_catchable_signals()}
    try:
        for number in previous_handlers:
            signal.signal(number, record_signal)
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        for pending_signal in dict.fromkeys(pending_signals):
            signal.raise_signal(pending_signal)
