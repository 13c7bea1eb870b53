"""Every catchable exit halts the stage and blanks the projector."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import tomli_w

import labrig
from labrig.drivers.rig import exit_handlers
from labrig.drivers.signals import EXIT_SIGNALS
from tests.drivers import exit_script
from tests.drivers.stage_support import GRBL_ANGLE, SLOW_SPEED, create_emulator, is_moving, wait_until
from tests.support import make_textures, write_images

SAFE_ENDING = ["stop", "blank", "close", "close", "close"]


@pytest.fixture(autouse=True)
def _isolate_process_state(tmp_path, monkeypatch):
    """Other tests may have left rigs open, and with them labrig's handlers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(exit_handlers, "_open_rigs", {})
    monkeypatch.setattr(exit_handlers, "_signal_handlers", {})
    inherited = {number: signal.signal(number, signal.SIG_DFL) for number in EXIT_SIGNALS}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in inherited.items():
        signal.signal(number, handler)


def read_calls():
    return Path("calls.txt").read_text().split() if Path("calls.txt").exists() else []


def get_handlers():
    return {number: signal.getsignal(number) for number in EXIT_SIGNALS}


@contextmanager
def start_process(*arguments, **options):
    with subprocess.Popen([sys.executable, *arguments], **options) as process:
        try:
            yield process
            process.wait(120)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("scenario", "number", "exit_status"),
    [
        ("run_in_with_block", signal.SIGTERM, 143),
        ("run_without_closing", signal.SIGQUIT, 131),
        ("run_in_worker_thread", signal.SIGHUP, 129),
        ("run_until_interpreter_exit", None, 0),
    ],
)
def test_script_exit_halts_and_blanks(scenario, number, exit_status):
    with start_process(exit_script.__file__, scenario) as process:
        if number:
            wait_until(lambda: "move" in read_calls() or process.poll() is not None)
            process.send_signal(number)
    calls = read_calls()
    assert (process.returncode, calls.count("close")) == (exit_status, 3)
    assert {"stop", "blank"} <= set(calls[calls.index("move") : calls.index("close")])


def test_stage_is_halted_before_a_handler_that_exits_immediately():
    with start_process(exit_script.__file__, "run_with_immediate_exit_handler") as process:
        wait_until(lambda: "move" in read_calls() or process.poll() is not None)
        process.terminate()
    assert (process.returncode, read_calls()[-1]) == (7, "stop")


def test_closing_the_terminal_halts_a_grbl_stage_in_the_cli(tmp_path):
    """The kernel sends SIGHUP, and every later write to stdout or stderr fails."""
    write_images(tmp_path / "patterns", make_textures(1))
    terminal, child_terminal = os.openpty()
    with create_emulator("grbl", pty=False) as emulator:
        tables = {kind: {"driver": f"{exit_script.__name__}:{kind.title()}"} for kind in ("projector", "camera")}
        stage = {"driver": "grbl", "port": emulator.port, "angle": {**GRBL_ANGLE, "speed": SLOW_SPEED}}
        Path("rig.toml").write_text(tomli_w.dumps({**tables, "stage": stage}))
        program = "import os; os.login_tty(os.dup(0)); from labrig.cli import main; main()"
        arguments = ["sweep", "patterns", "--rig", "rig.toml", "--poses", "0", "--out", "session"]
        with start_process(
            "-c", program, *arguments, **dict.fromkeys(("stdin", "stdout", "stderr"), child_terminal)
        ) as process:
            os.close(child_terminal)
            os.set_blocking(terminal, False)
            output = bytearray()

            def has_started_moving():
                with suppress(OSError):
                    output.extend(os.read(terminal, 65536))
                return b"G4" in emulator.received or process.poll() is not None

            wait_until(has_started_moving)
            assert is_moving(emulator), output.decode()
            os.close(terminal)
        assert not is_moving(emulator) and emulator.settings[1] == 25
    assert read_calls()[-3:] == ["blank", "close", "close"]
    assert labrig.open_session("session").status == "interrupted"


def test_exception_halts_and_blanks():
    with pytest.raises(ZeroDivisionError), labrig.open_rig(exit_script.RIG):
        raise ZeroDivisionError
    assert read_calls() == SAFE_ENDING


def test_handlers_last_until_the_last_rig_closes():
    original_handlers = get_handlers()
    first_rig, second_rig = labrig.open_rig(exit_script.RIG), labrig.open_rig(exit_script.RIG)
    with pytest.raises(SystemExit):
        signal.raise_signal(signal.SIGTERM)
    assert read_calls() == ["stop", "stop"]
    first_rig.close()
    assert get_handlers() != original_handlers
    second_rig.close()
    assert get_handlers() == original_handlers


def test_failed_open_restores_the_handlers():
    original_handlers = get_handlers()
    with pytest.raises(labrig.DeviceError):
        labrig.open_rig({**exit_script.RIG, "camera": {**exit_script.RIG["camera"], "unknown": 1}})
    assert get_handlers() == original_handlers and read_calls() == SAFE_ENDING[:-1]


def test_signal_ignored_by_nohup_stays_ignored():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with labrig.open_rig(exit_script.RIG):
        signal.raise_signal(signal.SIGHUP)
        assert read_calls() == []
    assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN


def test_handler_installed_while_the_rig_is_open_is_kept():
    with labrig.open_rig(exit_script.RIG):
        signal.signal(signal.SIGTERM, print)
    assert signal.getsignal(signal.SIGTERM) is print


def test_move_fails_if_the_previous_handler_lets_the_program_continue():
    def send_signal_during_move():
        wait_until(lambda: "move" in read_calls())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: exit_script.record_call("handler"))
    with labrig.open_rig(exit_script.RIG) as rig, ThreadPoolExecutor(1) as executor:
        executor.submit(send_signal_during_move)
        with pytest.raises(labrig.DeviceError, match="halted"):
            rig.move_to(labrig.Pose(10))
        assert rig.pose is None and read_calls()[:3] == ["move", "stop", "handler"]


def test_second_ctrl_c_does_not_abort_closing():
    rig = labrig.open_rig(exit_script.RIG)
    stop = rig.stage.stop
    rig.stage.stop = lambda: (signal.raise_signal(signal.SIGINT), stop())
    with pytest.raises(KeyboardInterrupt):
        rig.close()
    assert read_calls() == SAFE_ENDING


def test_rig_opens_and_closes_outside_the_main_thread():
    original_handlers = get_handlers()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(lambda: labrig.open_rig(exit_script.RIG).close()).result()
    assert read_calls() == SAFE_ENDING and get_handlers() == original_handlers


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_terminating_a_forked_worker_leaves_the_stage_alone():
    with labrig.open_rig(exit_script.RIG):
        if not (process_id := os.fork()):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGTERM
        assert read_calls() == []


def test_console_close_event_closes_the_rig_before_it_returns(monkeypatch):
    """Only the callback is tested. Windows itself calls it, on a thread of its own."""
    monkeypatch.setattr(exit_handlers, "CONSOLE_UNWIND_TIMEOUT_S", 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # As if the main thread were blocked in native code.
    with labrig.open_rig(exit_script.RIG), ThreadPoolExecutor(1) as executor:
        assert not executor.submit(exit_handlers.handle_console_event, 0).result() and read_calls() == []  # Ctrl-C
        executor.submit(exit_handlers.handle_console_event, 2).result()
        assert read_calls()[-5:] == SAFE_ENDING
