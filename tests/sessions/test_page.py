"""A session's report, in a browser."""

import base64
import re
import shutil
from dataclasses import replace

import cv2
import numpy as np
from selenium.webdriver import ActionChains, Keys

import labrig
from labrig.sessions.reporting import page_images
from labrig.sessions.reporting.exports import write_exports
from labrig.sessions.storage.directory import reopen_session
from labrig.sessions.storage.results import save_results
from labrig.victims.boxes import Box


def open_page(browser, directory, tmp_path):
    browser.get(shutil.copy(directory / "report.html", tmp_path / "alone.html").as_uri())


def find(browser, selector):
    return browser.find_element("css selector", selector)


def get_displayed_error(browser, expected):
    """Return the mean difference between the open viewer's pixels, without their magnification, and `expected`."""
    data = find(browser, ":popover-open .layers").screenshot_as_png
    screenshot = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert screenshot.shape[1] >= expected.shape[1]
    image = cv2.resize(screenshot, expected.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return np.abs(image - expected.astype(int)).mean()


def test_page_is_self_contained_and_flips_each_frame_losslessly(complete_session, browser, tmp_path):
    open_page(browser, complete_session.path, tmp_path)
    count = browser.execute_script("return [document.scripts.length, document.querySelectorAll('#grid td img').length]")
    assert count == [0, len(complete_session.results)]
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
    text = find(browser, "body").text
    assert text.startswith("<b>a & b</b>\nUntargeted: ")
    for expected in ("Simulated", "<script>alert(1)</script>", "Attention", "Noise floor", "pcnet at 0°"):
        assert expected in text

    result = complete_session.results[0]
    frame, reference = complete_session.image(result.frame), complete_session.image(result.reference)
    find(browser, "#grid td button").click()
    assert get_displayed_error(browser, frame) == 0 < get_displayed_error(browser, reference)
    ActionChains(browser).send_keys(Keys.SPACE).perform()
    assert get_displayed_error(browser, reference) == 0
    find(browser, ":popover-open .layers").click()
    assert get_displayed_error(browser, frame) == 0
    ActionChains(browser).send_keys(Keys.ESCAPE).perform()
    assert not browser.find_elements("css selector", ":popover-open")


def test_large_page_is_compressed_and_shows_boxes_and_conditions(session_copy, browser, tmp_path, monkeypatch):
    monkeypatch.setattr(page_images, "MAX_FULL_SIZE_BYTES", 40_000)
    session, box = labrig.open_session(session_copy), Box(0.25, 0.5, 0.75, 1, 0, "<i>ball", 0.9, True)
    with reopen_session(session_copy) as store:
        save_results(store, [replace(row, boxes=(box,), gradients="queries") for row in session.results])
        save_results(store, [replace(row, condition="dark") for row in session.results], "condition-dark")
        write_exports(store)
    embedded_images = re.findall(r"url\(data:image/\w+;base64,(.*?)\)", (session_copy / "report.html").read_text())
    assert 0 < sum(len(base64.b64decode(data)) for data in embedded_images) <= 40_000
    open_page(browser, session_copy, tmp_path)
    text = find(browser, "body").text
    for expected in ("By condition", "Replayed: dark. Non-adaptive", "condition dark", "gradients: queries"):
        assert expected in text
    find(browser, "#grid td button").click()
    assert 0 < get_displayed_error(browser, session.image(session.results[0].frame)) < 10
    assert "too many frames" in find(browser, ":popover-open").text
    layers, drawn_box = find(browser, ":popover-open .layers").rect, find(browser, ":popover-open .box")
    assert drawn_box.text == "<i>ball 0.90"
    assert abs(drawn_box.rect["width"] - layers["height"] / 2) <= 1
    assert abs(drawn_box.rect["x"] + drawn_box.rect["width"] / 2 - layers["x"] - layers["width"] / 2) <= 1
