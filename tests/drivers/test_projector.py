"""A real window on a real X server, read back from the screen."""

import signal
import threading
from contextlib import closing, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ImageGrab
from Xlib import XK, X
from Xlib.display import Display

from labrig.core.errors import DeviceError
from labrig.drivers.projectors import screens, window
from labrig.drivers.projectors.window import ProjectorSettings, PygletProjector
from tests.drivers import desktop


def capture_screen(display):
    return np.asarray(ImageGrab.grab(xdisplay=display))


def make_noise_image(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def open_projector(display, screen=""):
    return closing(PygletProjector(ProjectorSettings(display=display, screen=screen)))


@pytest.fixture(scope="module")
def two_screen_display(tmp_path_factory):
    with desktop.start_two_screen_display(tmp_path_factory.mktemp("xorg")) as name:
        yield name


@pytest.fixture(params=["no window manager", "openbox"])
def connection(request, two_screen_display, tmp_path):
    with (
        closing(Display(two_screen_display)) as connection,
        desktop.start_window_manager(connection, tmp_path) if request.param == "openbox" else nullcontext(),
    ):
        yield connection


def test_pixels_are_exact_and_a_square_is_centred(display):
    noise = make_noise_image(320, 200)
    with open_projector(display, "320x200+0+0") as projector:
        projector.show(noise)
        assert np.array_equal(capture_screen(display), noise)
        projector.show(np.full((64, 64, 3), (10, 128, 250), np.uint8))
        expected = np.zeros_like(noise)
        expected[:, 60:260] = (10, 128, 250)
        assert np.array_equal(capture_screen(display), expected)
    assert not capture_screen(display).any()


@pytest.mark.parametrize(("output", "screen"), [("DUMMY0", "400x300"), ("DUMMY1", "dummy1")])
def test_window_covers_only_the_selected_screen(two_screen_display, connection, output, screen):
    left, top, width, height = desktop.SCREENS[output]
    expected = capture_screen(two_screen_display).copy()
    noise = expected[top : top + height, left : left + width] = make_noise_image(width, height)
    with open_projector(two_screen_display, screen) as projector:
        projector.show(noise)
        assert np.array_equal(capture_screen(two_screen_display), expected)
    assert (projector.settings["name"], projector.settings["geometry"]) == (output, f"{width}x{height}+{left}+{top}")


def test_terminal_keeps_the_keyboard_and_the_pointer(two_screen_display, connection):
    terminal = desktop.open_terminal_window(connection)
    desktop.move_pointer(connection, 50, 80)
    with open_projector(two_screen_display, "320x200") as projector:
        projector.show(make_noise_image(8, 8))
        assert connection.get_input_focus().focus == terminal
        assert desktop.get_pointer_position(connection) == (50, 80)
        assert terminal.grab_pointer(False, 0, X.GrabModeAsync, X.GrabModeAsync, 0, 0, X.CurrentTime) == X.GrabSuccess
        connection.ungrab_pointer(X.CurrentTime)
        desktop.move_pointer(connection, 500, 100)
        desktop.click_pointer(connection)
        projector.show(make_noise_image(8, 8))
        assert desktop.press_key(connection, XK.XK_Return) == terminal
        desktop.move_pointer(connection, 60, 90)
        assert desktop.get_pointer_position(connection) == (60, 90)
    assert desktop.press_key(connection, XK.XK_Return) == terminal


def test_unspecified_screen_error_lists_both_screens(two_screen_display):
    with pytest.raises(DeviceError, match=r"several screens.*DUMMY0 400x300\+0\+0; DUMMY1 320x200\+400\+40"):
        open_projector(two_screen_display)


def test_unknown_screen_error_lists_the_screens(display):
    with pytest.raises(DeviceError, match=r"projector\.screen.*320x200\+0\+0"):
        open_projector(display, "HDMI-9")


def test_killed_window_raises_device_error(display):
    with open_projector(display) as projector:
        projector._process.kill()
        with pytest.raises(DeviceError, match="window has closed"):
            projector.show(np.zeros((8, 8, 3), np.uint8))


def test_blocked_show_times_out_and_leaves_the_next_image_intact(display, monkeypatch):
    """The image is larger than the pipe's buffer, so both exceptions arrive in mid-write."""
    with open_projector(display) as projector:
        projector._process.send_signal(signal.SIGSTOP)
        interrupt = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            projector.show(make_noise_image(8, 8))
        with monkeypatch.context() as patch, pytest.raises(DeviceError, match="did not respond"):
            patch.setattr(window, "FLIP_TIMEOUT_S", 0.1)
            projector.show(make_noise_image(8, 8))
        projector._process.send_signal(signal.SIGCONT)
        projector.show(noise := make_noise_image(320, 200))
        assert np.array_equal(capture_screen(display), noise)


def test_missing_display_raises_device_error(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    with pytest.raises(DeviceError, match="no window can be opened"):
        PygletProjector(ProjectorSettings())


@pytest.fixture
def retina_screen(monkeypatch):
    """A 2x screen, and a fake of pyglet 2.1's CocoaWindow, which sizes itself in points."""
    options = SimpleNamespace(dpi_scaling="real")

    def create_window(screen, **_):
        divisor = screen.get_scale() if options.dpi_scaling == "real" else 1
        size = tuple(int(points / divisor * screen.get_scale()) for points in (screen.width, screen.height))
        return Mock(get_framebuffer_size=lambda: size)

    fake_pyglet = SimpleNamespace(options=options, window=SimpleNamespace(Window=create_window))
    monkeypatch.setattr(screens, "pyglet", fake_pyglet)
    return Mock(width=1920, height=1080, get_scale=lambda: 2.0)


def test_window_fills_a_retina_screen(retina_screen):
    cocoa_window = screens.open_fullscreen_window(retina_screen, "darwin")
    assert cocoa_window.get_framebuffer_size() == (3840, 2160)
    cocoa_window._nswindow.setFrameOrigin_.assert_called_once_with(retina_screen.get_nsscreen().frame().origin)


def test_window_that_covers_a_quarter_of_a_retina_screen_is_refused(retina_screen):
    screens.pyglet.window.Window = lambda **_: Mock(get_framebuffer_size=lambda: (1920, 1080))
    with pytest.raises(screens.ScreenError, match="has 1920x1080 pixels, but the screen has 3840x2160"):
        screens.open_fullscreen_window(retina_screen, "darwin")
