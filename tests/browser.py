"""Headless Chromium, for tests and benchmarks."""

import os
import shutil

from selenium import webdriver

BROWSER_FLAGS = (
    *("headless", "no-first-run", "disable-gpu", "disable-quic", "disable-sync"),
    *("disable-background-networking", "disable-component-update"),
)


def open_browser(profile_directory):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    root_flags = ["no-sandbox"] if os.geteuid() == 0 else []
    for flag in [*BROWSER_FLAGS, f"user-data-dir={profile_directory}", *root_flags]:
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
