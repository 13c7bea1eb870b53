"""Live camera views for the operator."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import cv2
import numpy as np

from labrig.calibration.registration import register_frames
from labrig.core.errors import DeviceError
from labrig.core.images import Image
from labrig.drivers.operator import confirm_action
from labrig.drivers.projectors.window import Window
from labrig.drivers.rig.rig import Rig
from labrig.sessions.acquisition.lighting import CLIPPED_LEVEL
from labrig.sessions.acquisition.stream import FrameStream
from labrig.sessions.acquisition.timing import GREY, MAX_LATENCY_S

WINDOW_SIZE = (800, 600)
ALIGNMENT_TIMEOUT_S = 180.0
ALIGNMENT_HOLD_S = 1.0
LINE_HEIGHT_PX = 24


def run_preview(
    rig: Rig, describe_frame: Callable[[Image], list[str]], duration_s: float | None, opens_window: bool
) -> Image:
    """Show the camera under grey light until the window is closed or `duration_s` passes. Return the last view."""
    with closing(FrameStream(rig)) as stream, ThreadPoolExecutor(1) as executor:
        image = stream.capture_after_delay(GREY, MAX_LATENCY_S)[0].image
        descriptions, start_time = describe_frame(image), time.monotonic()
        view = render_aiming_view(image, descriptions)
        if not opens_window:
            return view
        pending = executor.submit(describe_frame, image)
        with closing(Window(size=WINDOW_SIZE, caption="labrig preview")) as window:
            while duration_s is None or time.monotonic() < start_time + duration_s:
                image = stream.read_frame().image
                if pending.done():
                    descriptions, pending = pending.result(), executor.submit(describe_frame, image)
                try:
                    window.show(view := render_aiming_view(image, descriptions))
                except DeviceError:  # The operator closed the window.
                    break
        return view


def render_aiming_view(image: Image, descriptions: Sequence[str]) -> Image:
    """Draw the classifiers' crop in green and clipped pixels in red, with a sharpness that peaks at best focus."""
    height, width = image.shape[:2]
    crop_size, is_clipped = min(height, width), image.max(axis=2) >= CLIPPED_LEVEL
    view = np.where(is_clipped[..., None], np.array([255, 0, 0], np.uint8), image)
    corner = np.array([width - crop_size, height - crop_size]) // 2
    cv2.rectangle(view, corner, corner + crop_size - 1, (0, 255, 0))
    sharpness = cv2.Laplacian(cv2.GaussianBlur(image, (0, 0), 0.8), cv2.CV_32F).std()
    return _add_caption(view, [f"sharpness {sharpness:.2f}   clipped {is_clipped.mean():.1%}", *descriptions])


def run_alignment(stream: FrameStream, reference: Image) -> None:
    """Overlay the live image on `reference` until they have matched for ALIGNMENT_HOLD_S."""
    caption = "labrig: move the camera until the colours vanish"
    with suppress(DeviceError), closing(Window(size=WINDOW_SIZE, caption=caption)) as window:
        start_time = last_mismatch_time = time.monotonic()
        while time.monotonic() < min(last_mismatch_time + ALIGNMENT_HOLD_S, start_time + ALIGNMENT_TIMEOUT_S):
            image = stream.read_frame().image
            if not (registration := register_frames(image, reference)).matches:
                last_mismatch_time = time.monotonic()
            previous, current = (cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) for rgb in (reference, image))
            overlay = np.dstack([previous, current, previous])
            window.show(_add_caption(overlay, ["magenta: before   green: now", str(registration)]))
    confirm_action("Line the camera up with its earlier view, and step out of the light.")


def _add_caption(image: Image, lines: Sequence[str]) -> Image:
    scale = WINDOW_SIZE[0] / image.shape[1]
    view = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
    view[: LINE_HEIGHT_PX * len(lines) + 8] //= 3
    for row, line in enumerate(lines, 1):
        cv2.putText(view, line, (10, LINE_HEIGHT_PX * row), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255,) * 3, 1, cv2.LINE_AA)
    return view
