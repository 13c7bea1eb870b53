"""The live page's latency in Chromium, its server's CPU time on a long log, and its cost to a running sweep."""

import time
from contextlib import closing
from dataclasses import replace
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from selenium.webdriver.support.wait import WebDriverWait

import labrig
from labrig.core.progress import Progress
from labrig.sessions.acquisition.controller import BATCH_SIZE
from labrig.sessions.acquisition.stream import FrameStream
from labrig.sessions.live.process import WatchProcess
from labrig.sessions.live.publisher import publish_live_status
from labrig.sessions.live.view import SessionView
from labrig.sessions.storage.directory import reopen_session
from labrig.sessions.storage.events import StartEvent
from labrig.sessions.storage.records import CAPTURE_TOPIC, Unit
from tests.browser import open_browser
from tests.support import make_textures

LONG_LOG_FRAME_COUNT, SWEEP_PATTERN_COUNT = 100_000, 20
SAMPLE_COUNT, SWEEP_REPEAT_COUNT = 20, 3
TIMEOUT_S, BROWSER_POLL_S, MAX_PAUSE_S = 60, 0.02, 0.5
LOADED_SOURCE_SCRIPT = "const image = document.getElementById('latest-frame'); return image?.complete && image.src"


class WatchedProgress(Progress):
    """Serves the session as `--watch` does, and opens its page."""

    def __init__(self, browser):
        self._browser = browser

    def enter_session(self, directory):
        self._server = WatchProcess(directory)
        self._browser.get(self._server.url)

    def close(self):
        self._server.close()


def run_sweep(directory, progress):
    """Return the session, and the CPU time of this process, which excludes the server's and the browser's."""
    with labrig.mock_rig() as rig:
        start_time = time.process_time()
        session = labrig.sweep(rig, make_textures(SWEEP_PATTERN_COUNT), [0], directory, progress=progress)
        return session, time.process_time() - start_time


def wait_for_new_frame(browser, previous_source):
    def get_new_source(_):
        source = browser.execute_script(LOADED_SOURCE_SCRIPT)
        return source != previous_source and source

    return WebDriverWait(browser, TIMEOUT_S, BROWSER_POLL_S).until(get_new_source)


def report_latency(title, browser, produce_frame):
    """A random pause before each frame decorrelates it from the polling."""
    rng, source, latencies_s = np.random.default_rng(0), wait_for_new_frame(browser, None), []
    for index in range(SAMPLE_COUNT):
        time.sleep(rng.uniform(0, MAX_PAUSE_S))
        produce_frame(index)
        start_time = time.perf_counter()
        source = wait_for_new_frame(browser, source)
        latencies_s.append(time.perf_counter() - start_time)
    print(f"{title} to its display: median {np.median(latencies_s):.2f} s, maximum {max(latencies_s):.2f} s")


def measure_cpu_time(function):
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def report_long_log(browser, session):
    frames = [frame for frame in session.frames if frame.name]
    with reopen_session(session.path) as store, labrig.mock_rig() as rig:

        def log_frames(key, records):
            store.commit_units([Unit(key=key, topic=CAPTURE_TOPIC, frames=tuple(records))])

        for names in batched(map(str, range(LONG_LOG_FRAME_COUNT)), BATCH_SIZE, strict=False):
            log_frames(names[0], (replace(frames[-1], name=name) for name in names))
        view = SessionView(session.path)
        opening_s, *polls_s = (measure_cpu_time(view.render_sections) for _ in range(1 + SAMPLE_COUNT))
        print(f"{LONG_LOG_FRAME_COUNT:,} frames: {opening_s:.2f} s to open, {1000 * np.median(polls_s):.1f} ms a poll")

        store.log_event(StartEvent())
        with closing(WatchProcess(session.path)) as server:
            browser.get(server.url)
            report_latency("A logged frame", browser, lambda index: log_frames(f"new {index}", [frames[index]]))
            stream = FrameStream(rig)
            stream.capture_after_delay(session.image(frames[0].pattern), 0)
            logged_source = wait_for_new_frame(browser, None)
            with publish_live_status(store, Progress(), stream):
                wait_for_new_frame(browser, logged_source)
                report_latency("A camera frame", browser, lambda _: stream.read_frame())


def main():
    with TemporaryDirectory() as directory, open_browser(Path(directory, "profile")) as browser:
        unwatched_s, watched_s = [], []
        for index in range(SWEEP_REPEAT_COUNT):
            browser.get("about:blank")
            session, cpu_time_s = run_sweep(Path(directory, f"unwatched{index}"), Progress())
            unwatched_s.append(cpu_time_s)
            with closing(WatchedProgress(browser)) as progress:
                watched_s.append(run_sweep(Path(directory, f"watched{index}"), progress)[1])
        print(f"A sweep's least CPU time: {min(unwatched_s):.2f} s unwatched, {min(watched_s):.2f} s watched")
        report_long_log(browser, session)


if __name__ == "__main__":
    main()
