"""Halts and closes the open rigs on a signal, on the Windows console's close event and at interpreter exit.

The handlers are installed with the first rig, and removed with the last. They write nothing, because stdout may be a
closed terminal.
"""

import _thread
import atexit
import ctypes
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any, Protocol

from labrig.drivers.signals import get_catchable_signals, is_main_thread

HALT_TIMEOUT_S = 2.0
CONSOLE_UNWIND_TIMEOUT_S = 2.0  # Windows ends the process 5 s after the close event.
CONSOLE_EXIT_EVENTS = (2, 5, 6)  # CTRL_CLOSE_EVENT, CTRL_LOGOFF_EVENT and CTRL_SHUTDOWN_EVENT.
SIGNAL_EXIT_STATUS_BASE = 128


class HaltableRig(Protocol):
    def halt_stage(self) -> None: ...

    def close(self) -> None: ...


_open_rigs: dict[HaltableRig, None] = {}  # An ordered set.
_signal_handlers: dict[signal.Signals, _SignalHandler] = {}
_registry_lock = threading.RLock()


@dataclass(frozen=True)
class _SignalHandler:
    previous_handler: Any

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _halt_stages()  # First, because `previous_handler` may end the process without unwinding.
        if callable(self.previous_handler):
            self.previous_handler(number, frame)
            return
        threading.Thread(target=_close_rigs_after_main_thread, daemon=True).start()
        raise SystemExit(SIGNAL_EXIT_STATUS_BASE + number)


def register_rig(rig: HaltableRig) -> None:
    """Python lets only the main thread install signal handlers. In any other, only the other exits are handled."""
    with _registry_lock:
        if not _open_rigs:
            atexit.unregister(_close_rigs)
            atexit.register(_close_rigs)  # Registered last, it runs before the exit hooks of libraries loaded so far.
            _set_console_handler(is_enabled=True)
        _open_rigs[rig] = None
        if is_main_thread():
            _install_signal_handlers()


def unregister_rig(rig: HaltableRig) -> None:
    with _registry_lock:
        if rig not in _open_rigs:
            return
        del _open_rigs[rig]
        if not _open_rigs:
            _set_console_handler(is_enabled=False)
            if is_main_thread():
                _restore_signal_handlers()


def handle_console_event(event: int) -> bool:
    """Windows calls this on a new thread, and ends the process when it returns. False passes the event on."""
    if event in CONSOLE_EXIT_EVENTS:
        _halt_stages()
        _thread.interrupt_main()
        deadline = time.monotonic() + CONSOLE_UNWIND_TIMEOUT_S
        while _open_rigs and time.monotonic() < deadline:
            time.sleep(0.02)
        _close_rigs()
    return False


def _install_signal_handlers() -> None:
    for number in get_catchable_signals():
        previous_handler = signal.getsignal(number)
        # KeyboardInterrupt already unwinds through Rig.move_to and Rig.close.
        raises_keyboard_interrupt = number == signal.SIGINT and previous_handler is signal.default_int_handler
        if not (raises_keyboard_interrupt or isinstance(previous_handler, _SignalHandler)):
            _signal_handlers[number] = _SignalHandler(previous_handler)
            signal.signal(number, _signal_handlers[number])


def _restore_signal_handlers() -> None:
    while _signal_handlers:
        number, handler = _signal_handlers.popitem()
        is_still_installed = signal.getsignal(number) is handler  # The program may have replaced it since.
        if is_still_installed:
            signal.signal(number, handler.previous_handler)


def _halt_stages() -> None:
    """Each halt has its own thread and a timeout, because the interrupted code may hold a lock that `stop` needs."""
    threads = [threading.Thread(target=rig.halt_stage, daemon=True) for rig in list(_open_rigs)]
    deadline = time.monotonic() + HALT_TIMEOUT_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def _close_rigs() -> None:
    rigs = list(_open_rigs)
    for rig in rigs:
        rig.halt_stage()
    for rig in reversed(rigs):
        rig.close()


def _close_rigs_after_main_thread() -> None:
    """atexit waits for non-daemon threads, and one of them may still be running a session."""
    threading.main_thread().join()
    _close_rigs()


def _set_console_handler(is_enabled: bool) -> None:
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetConsoleCtrlHandler(_get_console_callback(), is_enabled)


@cache  # Windows keeps only a pointer to the callback.
def _get_console_callback() -> Any:
    return ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(handle_console_event)  # type: ignore[attr-defined]


def _reset_after_fork() -> None:
    """A forked worker inherits the devices' descriptors, and its exit must not halt its parent's stage."""
    global _registry_lock
    _registry_lock = threading.RLock()
    _open_rigs.clear()
    _restore_signal_handlers()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
