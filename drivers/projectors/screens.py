"""Selects a pyglet screen, and covers it with a window on each platform."""

import ctypes
import sys
from contextlib import suppress
from typing import Any

import pyglet
lazy from pyglet.libs.x11 import xlib

CAPTION = "labrig projector"


class ScreenError(Exception):
    """The requested screen cannot be used. The message is for the user."""


def describe_screen(screen: Any) -> dict[str, str]:
    name = ""
    with suppress(Exception):  # Several platforms and X servers do not report a name.
        name = str(screen.get_monitor_name())
    return {"name": name, "geometry": f"{screen.width}x{screen.height}{screen.x:+d}{screen.y:+d}"}


def select_screen(screens: list[Any], screen_name: str) -> Any:
    def get_aliases(screen: Any) -> tuple[str, ...]:
        return "", f"{screen.width}x{screen.height}", *(text.lower() for text in describe_screen(screen).values())

    matches = [screen for screen in screens if screen_name.strip().lower() in get_aliases(screen)]
    if len(matches) != 1:
        available = "; ".join("{name} {geometry}".format(**describe_screen(screen)).strip() for screen in screens)
        problem = f"{len(matches)} screens match {screen_name!r}" if screen_name else "there are several screens"
        raise ScreenError(f"{problem}. Set projector.screen to the name or geometry of one of: {available}.")
    return matches[0]


def open_fullscreen_window(screen: Any, platform: str = sys.platform) -> Any:
    pixels_per_unit = 1.0
    if platform == "darwin":
        # Cocoa measures screens in points. With dpi_scaling = "real", pyglet would divide them by the scale again.
        pyglet.options.dpi_scaling, pixels_per_unit = "platform", screen.get_scale()
        window = pyglet.window.Window(fullscreen=True, screen=screen, caption=CAPTION)
        # pyglet passes Quartz's top-left origin to Cocoa, whose origin is bottom-left.
        window._nswindow.setFrameOrigin_(screen.get_nsscreen().frame().origin)
    elif platform == "win32":
        window = pyglet.window.Window(fullscreen=True, screen=screen, caption=CAPTION)
    else:
        window = _open_override_redirect_window(screen)
    window.set_mouse_visible(False)
    window.push_handlers(on_key_press=lambda *_: True, on_close=lambda: True)  # Escape must not end a session.
    window.dispatch_events()
    width, height = window.get_framebuffer_size()
    expected_width, expected_height = round(screen.width * pixels_per_unit), round(screen.height * pixels_per_unit)
    if (width, height) != (expected_width, expected_height):
        raise ScreenError(
            f"its window has {width}x{height} pixels, but the screen has {expected_width}x{expected_height}. "
            "Turn off display scaling for that screen."
        )
    return window


def _open_override_redirect_window(screen: Any) -> Any:
    """Open an X11 window that no window manager focuses, moves, decorates or hides.

    pyglet grabs the pointer for a fullscreen window, and takes the focus for one that is created visible.
    """
    window = pyglet.window.Window(screen.width, screen.height, screen=screen, caption=CAPTION, visible=False)
    attributes = xlib.XSetWindowAttributes(override_redirect=True)
    xlib.XChangeWindowAttributes(window._x_display, window._window, xlib.CWOverrideRedirect, ctypes.byref(attributes))
    window.set_location(screen.x, screen.y)
    window.set_visible(True)
    return window
