"""The child process of `Window`. It reads images from stdin, and replies to each with one line of JSON."""

import json
import queue
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

import pyglet
from wakepy import keep

from labrig.drivers.projectors.screens import ScreenError, describe_screen, open_fullscreen_window, select_screen
from labrig.drivers.projectors.window import IMAGE_HEADER

REDRAW_INTERVAL_S = 0.25

type RawImage = tuple[int, int, bytes]  # Height, width and RGB rows.


def open_window(request: dict[str, Any], screens: list[Any]) -> Any:
    if "size" in request:
        return pyglet.window.Window(*request["size"], caption=request["caption"])
    return open_fullscreen_window(select_screen(screens, request["screen"]))


def draw_image(window: Any, texture: Any, raw_image: RawImage | None) -> None:
    window.switch_to()
    window.clear()
    if raw_image:
        height, width, data = raw_image
        texture.blit_into(pyglet.image.ImageData(width, height, "RGB", data), 0, 0, 0)
    if texture:
        # Image rows are top-down and OpenGL's are bottom-up, so the sprite is flipped vertically.
        sprite = pyglet.sprite.Sprite(texture, y=texture.height)
        sprite.scale_y = -1
        sprite.draw()
        sprite.delete()
    window.flip()
    pyglet.gl.glFinish()


def receive_images(image_queue: queue.Queue[RawImage | None]) -> None:
    while len(header := sys.stdin.buffer.read(IMAGE_HEADER.size)) == IMAGE_HEADER.size:
        height, width = IMAGE_HEADER.unpack(header)
        if len(data := sys.stdin.buffer.read(height * width * 3)) == height * width * 3:
            image_queue.put((height, width, data))
    image_queue.put(None)


def send_reply(**message: object) -> None:
    with suppress(BrokenPipeError):
        print(json.dumps(message), flush=True)


def main(request: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Windows, Ctrl-C reaches both processes. The parent handles it.
    pyglet.options.debug_gl = False
    try:
        screens = pyglet.display.get_display().get_screens()
        if request.get("list_screens"):
            return send_reply(screens=[describe_screen(screen) for screen in screens])
        window = open_window(request, screens)
    except ScreenError as error:
        return send_reply(error=str(error))
    except Exception as error:  # Each platform raises its own exception types.
        return send_reply(error=f"no window can be opened ({error}). Run labrig on the bench's desktop, or use --mock.")
    size, nearest_filter = window.get_framebuffer_size(), pyglet.gl.GL_NEAREST
    texture = pyglet.image.Texture.create(*size, min_filter=nearest_filter, mag_filter=nearest_filter)
    image_queue: queue.Queue[RawImage | None] = queue.Queue()
    threading.Thread(target=receive_images, args=(image_queue,), daemon=True).start()
    with keep.presenting(on_fail="pass") as wake_lock:
        draw_image(window, None, None)
        send_reply(size=size, kept_awake=bool(wake_lock.active), **describe_screen(window.screen))
        while not window.has_exit:
            window.dispatch_events()
            try:
                raw_image = image_queue.get(timeout=REDRAW_INTERVAL_S)
            except queue.Empty:
                draw_image(window, texture, None)  # Redraws any region that another window has exposed.
                continue
            if raw_image is None:
                break
            draw_image(window, texture, raw_image)
            send_reply()
        draw_image(window, None, None)
    return window.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
