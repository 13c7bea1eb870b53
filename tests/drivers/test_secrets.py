"""No secret of a rig reaches a session's files or an error message."""

import json
import shutil
import traceback
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markupsafe import escape

import labrig
from labrig.core.hashing import compute_key
from labrig.drivers.rig.config import MOCK_DEVICES, load_rig_config
from labrig.drivers.rig.opening import wrap_device_errors
from labrig.drivers.rig.redaction import HIDDEN, redact_rig_config, redact_table
from labrig.drivers.rig.scrubbing import register_secrets, scrub_text
from labrig.drivers.rig.trust import load_trusted_rig, save_trusted_rig
from labrig.sessions.acquisition.rig_metadata import describe_rig
from labrig.sessions.storage.events import ExportEvent, FaultEvent
from labrig.sessions.storage.store import SessionStore
from tests.drivers.stage_support import GRBL_ANGLE, configure_timeouts, create_emulator  # noqa: F401
from tests.support import ROOT, make_textures

SECRET = "hunter2"
URL = f"rtsp://admin:{SECRET}@camera.invalid:554/stream"
OPTIONS = {
    "urls": [URL],
    "pipeline": f"rtspsrc location={URL} ! appsink",
    "pwd": SECRET,
    "auth": ["admin", SECRET],
    "cameras": [{"login": SECRET, "index": 2}],
    "gains": {URL: 1.5},
}


class Device:
    def __init__(self, **options):
        self.settings = {"source": URL, "fps": np.float32(30), "is_locked": True}

    def show(self, image):
        pass

    def read(self):
        raise ConnectionError(f"{URL} refused the password {SECRET}")

    def move_to(self, pose):
        pass

    def close(self):
        pass


class UneditableError(Exception):
    def __str__(self):
        return f"login {SECRET} failed"


CUSTOM_DEVICES = {kind: {"driver": f"{__name__}:Device"} for kind in MOCK_DEVICES}
CUSTOM_RIG = {**CUSTOM_DEVICES, "camera": {**CUSTOM_DEVICES["camera"], **OPTIONS}}


@pytest.fixture(autouse=True)
def _isolate_trusted_rigs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def find_files_with(text, directory):
    return [path.name for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def format_traceback(error):
    return "".join(traceback.format_exception(error))


def create_stream_config(url=URL):
    return load_rig_config({**MOCK_DEVICES, "camera": {"driver": "opencv", "device": url}})


def test_failed_sweep_stores_and_raises_no_secret(tmp_path):
    with pytest.raises(labrig.DeviceError, match="ConnectionError: .* refused") as raised:  # noqa: SIM117, RUF043
        with labrig.open_rig(CUSTOM_RIG) as rig:
            labrig.sweep(rig, make_textures(1), [0], tmp_path / "session")
    assert SECRET not in format_traceback(raised.value)
    assert find_files_with(SECRET, tmp_path) == []
    session = labrig.open_session(tmp_path / "session")
    assert session.metadata.rig["camera"]["cameras"] == [{"login": HIDDEN, "index": 2}]
    assert session.metadata.devices["camera"] == {"source": HIDDEN, "fps": 30, "is_locked": True}
    assert any("refused" in event.get("message", "") for event in session.events)


@pytest.mark.parametrize(
    "create_cause",
    [
        lambda: OSError(2, "no such stream", URL),
        lambda: KeyError({"pwd": SECRET}),
        UneditableError,
        lambda: ExceptionGroup("all attempts failed", [ValueError(URL), UneditableError()]),
        lambda: RuntimeError("x" * 280 + URL),  # The summary is cut inside the password.
    ],
)
@pytest.mark.parametrize("wrapper", [None, labrig.DeviceError, RuntimeError])
@pytest.mark.parametrize("is_driver_call", [False, True])
def test_exception_chain_is_scrubbed(create_cause, wrapper, is_driver_call):
    def fail():
        if wrapper:
            raise wrapper("the stream failed") from create_cause()
        raise create_cause()

    with pytest.raises(Exception) as raised, labrig.open_rig(CUSTOM_RIG):
        wrap_device_errors("camera")(fail)() if is_driver_call else fail()
    assert SECRET[:4] not in format_traceback(raised.value)
    assert isinstance(raised.value, labrig.DeviceError) or not is_driver_call


def test_scrubbed_os_error_keeps_its_type():
    with pytest.raises(FileNotFoundError, match="hidden"), labrig.open_rig(CUSTOM_RIG):
        Path(f"missing-{SECRET}").read_bytes()


@pytest.mark.parametrize("camera", [URL, {"driver": "opencv", "device": [URL]}, {"driver": "opencv", "fps": URL}])
def test_invalid_rig_error_quotes_no_secret(camera):
    with pytest.raises(labrig.InputError, match="camera") as raised:
        labrig.open_rig({**CUSTOM_DEVICES, "camera": camera})
    assert SECRET not in format_traceback(raised.value)


def test_grblhal_passwords_are_discarded():
    with create_emulator("grblhal", settings={75: SECRET, 330: "87654321"}) as emulator:
        stage = {"driver": "grbl", "port": emulator.port, "angle": GRBL_ANGLE}
        with labrig.open_rig({**CUSTOM_DEVICES, "stage": stage}) as rig:
            metadata = describe_rig(rig, "sweep", "")
            assert not {"$75", "$330"} & set(rig.stage.settings)
    assert metadata.devices["stage"]["$110"] == "30000" and metadata.rig["stage"]["angle"]["axis"] == "X"
    assert HIDDEN not in json.dumps([metadata.devices["stage"], metadata.rig["stage"]])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("/dev/v4l/by-id/usb-046d_C920-video-index0", "/dev/v4l/by-id/usb-046d_C920-video-index0"),
        (URL, "rtsp://camera.invalid:554"),
        ("http://[::1]:8080/live?key=1", "http://[::1]:8080"),
        ("rtsp://lab:p@ss/w@camera.invalid/live", HIDDEN),
        ("rtsp://lab:1234/5@camera.invalid", HIDDEN),
        ("rtspsrc user-pw=x ! appsink", HIDDEN),
        ("admin:x@camera.invalid", HIDDEN),
    ],
)
def test_text_under_a_public_key(value, expected):
    assert redact_table({"Device": value}, ["device"]).values == {"Device": expected}


def test_numeric_credentials_are_hidden():
    redacted = redact_table({"pin": 4711, "Password": 12345678, "auth": {"code": 999}, "spindle": 3})
    assert redacted.values == {"pin": HIDDEN, "Password": HIDDEN, "auth": {"code": HIDDEN}, "spindle": 3}


@given(st.text("abXY019:/@?#%&=' \\", max_size=8), st.sampled_from(["rtsp://lab:{}@host/a", "http://host/a?key={}"]))
def test_password_with_any_punctuation_is_removed(middle, template):
    url = template.format(f"Qq{middle}Zz")
    redacted = redact_table({"device": url}, ["device"])
    with register_secrets(redacted.secrets):
        outputs = [str(redacted.values), scrub_text(f"cannot open {url}."), scrub_text(f"cannot open {url!r}")]
    assert not [output for output in outputs if "Qq" in output or "Zz" in output]


def test_ordinary_message_is_unchanged():
    message = "camera: automatic gain on socket://127.0.0.1:23; see https://example.org/docs/camera."
    with register_secrets(redact_table({"mode": "auto", "axis": "a", "file": "/etc/camera/gain.json"}).secrets):
        assert scrub_text(message) == message


def test_rig_id_cannot_confirm_a_guessed_password(tmp_path, monkeypatch):
    config = create_stream_config()
    rig_id = save_trusted_rig(config)
    assert save_trusted_rig(config) == rig_id != compute_key(config)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert save_trusted_rig(config) != rig_id


def test_trusted_rig_is_found_by_id_or_by_an_unambiguous_copy():
    config, session_copy = create_stream_config(), redact_rig_config(create_stream_config()).values
    with pytest.raises(labrig.InputError, match="--rig"):
        load_trusted_rig(session_copy, "0")
    rig_id = save_trusted_rig(config)
    assert load_trusted_rig(session_copy, "0") == config
    save_trusted_rig(create_stream_config(f"{URL}2"))
    assert load_trusted_rig(session_copy, rig_id) == config
    with pytest.raises(labrig.InputError, match="--rig"):
        load_trusted_rig(session_copy, "0")


def test_mock_rig_is_stored_whole():
    config = load_rig_config({**MOCK_DEVICES, "moves": "object", "mock": {"scene": "golf", "noise": 2}})
    assert load_trusted_rig(redact_rig_config(config).values, "") == config


def test_resume_scrubs_a_complete_format_1_session(tmp_path):
    directory = shutil.copytree(ROOT / "tests/released/format-1-complete", tmp_path / "session")
    metadata = json.loads((directory / "session.json").read_bytes())
    metadata["rig"] |= {"camera": CUSTOM_RIG["camera"], "stage": {"driver": "grbl", "port": "COM3"}}
    metadata |= {"rig_id": "abcdef0123", "devices": {"stage": {"$75": "wifi-key", "$110": "500.000"}}}
    (directory / "session.json").write_text(json.dumps(metadata))
    store, report_path, message = SessionStore(directory), Path(directory / "report.html"), f"'{URL}' closed"
    page = report_path.read_text().replace("<pre>{", f"<pre>{escape(json.dumps(metadata))}")
    report_path.write_text(f"{page}<div>Fault: {escape(message)}</div>")
    store.commit_units([], FaultEvent(message=message))
    store.log_event(ExportEvent(checksums={"report.html": store.compute_checksum("report.html")}))
    original = labrig.open_session(directory)

    labrig.resume(directory)

    assert [find_files_with(text, directory) for text in (SECRET, "wifi-key", "abcdef0123")] == [[], [], []]
    session = labrig.open_session(directory)
    assert (session.status, session.verify()) == ("complete", {})
    assert (session.frames, session.results) == (original.frames, original.results)
    assert session.metadata.devices["stage"]["$110"] == "500.000"
