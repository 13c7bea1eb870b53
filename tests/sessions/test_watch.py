"""The live page, over real HTTP and in a real browser."""

import hashlib
import http.client
import json
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from selenium.webdriver.support.wait import WebDriverWait

import labrig
from labrig.core.progress import Progress
from labrig.sessions.live import follower
from labrig.sessions.live.server import WatchServer
from labrig.sessions.live.view import SessionView
from labrig.sessions.storage.directory import reopen_session
from labrig.sessions.storage.events import CheckResult, FindingsEvent
from tests.benchmarks.angles import set_true_angles
from tests.support import create_tiny_plan, make_textures, open_small_rig, run_cli, write_images

TIMEOUT_S = 60


@contextmanager
def serve_session(directory):
    server = WatchServer(directory, port=0)
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    try:
        yield server.url
    finally:
        server.shutdown()
        thread.join()


def send_request(url, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_S)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def wait_for_text(browser, text):
    WebDriverWait(browser, TIMEOUT_S).until(lambda _: text in browser.execute_script("return document.body.innerText"))


def hash_directory(directory):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in directory.rglob("*") if path.is_file()}


def test_page_follows_a_running_sweep_and_then_shows_its_fault(browser, tmp_path):
    frame_sources = []

    with open_small_rig() as rig:

        def observe_page(frame, _):
            if not frame_sources:
                browser.get(server_context.enter_context(serve_session(tmp_path / "out")))
            wait_for_text(browser, "capture: sweep")
            script = "return document.getElementById('latest-frame')?.src"
            is_new = lambda _: (source := browser.execute_script(script)) not in [None, *frame_sources] and source  # noqa: E731
            frame_sources.append(WebDriverWait(browser, TIMEOUT_S).until(is_new))
            if frame.angle_deg == 15:
                rig.camera.read = lambda: 1 / 0

        with ExitStack() as server_context:
            with pytest.raises(labrig.DeviceError):
                labrig.sweep(rig, make_textures(1), [0, 15, 30], tmp_path / "out", on_frame=observe_page)
            for text in ("failed", "camera: ZeroDivisionError", "labrig resume", "latency", "retakes"):
                wait_for_text(browser, text)
    assert len(frame_sources) == 2
    wait_for_text(browser, "The server does not respond")


def test_complete_session_shows_its_verdicts_as_text_and_is_not_modified(session_copy, complete_session, browser):
    hashes = hash_directory(session_copy)
    with serve_session(session_copy) as url:
        browser.get(url)
        for text in ("<b>a & b</b>", "Complete", "→ <script>alert(1)</script>", "drift"):
            wait_for_text(browser, text)
        verdict_count = browser.execute_script("return document.querySelectorAll('.grid td div').length")
        assert verdict_count == len(complete_session.results)
        is_loaded = "return document.getElementById('latest-frame').naturalWidth"
        assert WebDriverWait(browser, TIMEOUT_S).until(lambda _: browser.execute_script(is_loaded)) == 96
        resources = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert resources and all(resource.startswith(url) for resource in resources)
    assert hash_directory(session_copy) == hashes


def test_grid_fills_with_patterns_then_frames_then_each_victims_verdicts(tmp_path):
    grids = []

    class GridRecorder(Progress):
        def update(self, step_key, fraction):
            if step_key in ("capture", "classify"):
                html = SessionView(tmp_path).render_sections()["grid"]
                grids.append((html.count('alt="frame"'), html.count("Tiny: ")))

    plan = create_tiny_plan(methods="anypose", targets=[], victims="tests.contracts.plugins:OtherTiny")
    with open_small_rig() as rig:
        session = labrig.run_session(rig, plan, tmp_path, progress=GridRecorder())
    row_count = len(session.results) // 4
    expected_counts = [(0, 0), (1, 0), (2, 0), (2, 2), (2, 4)]
    assert list(dict.fromkeys(grids)) == [
        (row_count * frames, row_count * verdicts) for frames, verdicts in expected_counts
    ]
    assert not list(tmp_path.glob(".live*"))


def test_page_drops_retired_frames_and_keeps_the_check_beside_later_findings(tmp_path):
    with open_small_rig() as rig, pytest.raises(labrig.DeviceError, match="travels"):
        set_true_angles(rig, lambda angle: 0.7 * angle)
        labrig.sweep(rig, make_textures(1), [0, 20, 40], tmp_path)
    with reopen_session(tmp_path) as store:
        store.log_event(FindingsEvent(findings=(CheckResult("exposure at 20°", "dim", "warning"),)))
    sections = SessionView(tmp_path).render_sections()
    assert f"{len(labrig.open_session(tmp_path).frames)} frames logged" in sections["status"]
    assert "0, 0°" in sections["grid"] and "20°" not in sections["grid"]
    assert all(text in sections["health"] for text in ("latency", "exposure at 20°", "unverified"))


def test_server_is_read_only_and_confined_to_the_session(session_copy, complete_session, tmp_path):
    frame = complete_session.frames[0].path
    (session_copy / "link.png").symlink_to(shutil.copy(session_copy / frame, tmp_path / "private.png"))
    with serve_session(session_copy) as url:
        assert urlsplit(url).hostname == "127.0.0.1"
        assert send_request(url, f"/images/{frame}") == (200, (session_copy / frame).read_bytes())
        for path in (
            "../private.png",
            "%2e%2e/private.png",
            "link.png",
            "session.json",
            "a%00.png",
            "..%5cprivate.png",
        ):
            assert send_request(url, f"/images/{path}")[0] == 404, path
        assert send_request(url, "/", Host="localhost:9999")[0] == 200
        for path in ("/", "/sections", f"/images/{frame}", "/static/live.js"):
            assert send_request(url, path, Host="foreign.invalid")[0] == 400
            assert {send_request(url, path, method)[0] for method in ("POST", "PUT", "DELETE")} == {405}


def test_each_poll_parses_only_new_lines_and_survives_corrupt_ones(session_copy, monkeypatch):
    view, parsed_lines = SessionView(session_copy), []
    view.render_sections()
    with (session_copy / "events.jsonl").open("ab") as log:
        log.write(b'\0\0\n[1]\n{"kind": "frame"}\n{"kind": "start"}\n{"kind": "no')
    monkeypatch.setattr(
        follower, "json", SimpleNamespace(loads=lambda line: parsed_lines.append(line) or json.loads(line))
    )
    assert "not running" in view.render_sections()["status"]
    assert len(parsed_lines) == 4


def test_watch_option_serves_the_page_while_the_command_runs(tmp_path):
    patterns = write_images(tmp_path / "patterns", make_textures(1))
    command = [sys.executable, "-P", "-m", "labrig", "sweep", patterns, "--mock", "--poses", "0", "--watch"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        first_line = process.stdout.readline()
        assert first_line.startswith("Live page: http://127.0.0.1:")
        status, page = send_request(first_line.removeprefix("Live page: "), "/")
        process.communicate()
    assert (status, process.returncode) == (200, 0) and b"frames logged" in page


def test_watch_command_names_a_busy_port_and_a_wrong_directory(session_copy, tmp_path):
    with serve_session(session_copy) as url:
        assert "port: cannot listen" in run_cli("watch", session_copy, "--port", urlsplit(url).port).stderr
    assert "not a session" in run_cli("watch", tmp_path).stderr
