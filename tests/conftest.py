import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers, and their subprocesses, must not compete for cores.
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
        os.environ[variable] = "1"

lazy from labrig.drivers.emulators.bench import start_virtual_display
lazy from labrig.runtime.backend import select_backend
lazy from tests.browser import open_browser
lazy from tests.support import DATA_DIRECTORY, ROOT, run_tiny_session, save_tiny_autoencoder

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with SIGINT ignored.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_directories(tmp_path_factory):
    """Redirect labrig's cache and trusted rigs. Downloaded weights stay in the user's Hugging Face cache."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache_directory / "huggingface")))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("PYLON_CAMEMU", "1")
        patch.setenv("PYMM_LOG_FILE", "0")
        if DATA_DIRECTORY:
            patch.setenv("LABRIG_DATA", str(DATA_DIRECTORY.resolve()))
        for variable in ("XDG_CACHE_HOME", "XDG_STATE_HOME"):
            patch.setenv(variable, str(tmp_path_factory.mktemp(variable)))
        yield


@pytest.fixture(scope="session")
def backend():
    return select_backend()


@pytest.fixture(scope="session")
def display():
    with start_virtual_display(320, 200) as name:
        yield name


@pytest.fixture
def browser(tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    with open_browser(tmp_path / "profile") as driver:
        yield driver


@pytest.fixture(scope="session")
def autoencoder(tmp_path_factory):
    return save_tiny_autoencoder(tmp_path_factory.mktemp("autoencoder"))


@pytest.fixture(scope="session")
def complete_session(tmp_path_factory, autoencoder):
    """Computed on the CPU, where a second run gives the same bytes."""
    return run_tiny_session(tmp_path_factory.mktemp("complete"), autoencoder=autoencoder, name="<b>a & b</b>")


@pytest.fixture
def session_copy(complete_session, tmp_path):
    return shutil.copytree(complete_session.path, tmp_path / "a cópy")
