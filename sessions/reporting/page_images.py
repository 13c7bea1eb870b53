"""The images that a session's page embeds: thumbnails, and full-size frames within a size limit."""

from typing import NamedTuple

import numpy as np

from labrig.core.images import GREY_LEVEL, Image, crop_and_resize, encode_image
from labrig.sessions.reporting.html import encode_data_url
from labrig.sessions.storage.files import ContentStore

THUMBNAIL_SIZE, THUMBNAIL_QUALITY = 176, 82
DIFFERENCE_GAIN = 8
MAX_FULL_SIZE_BYTES = 18_000_000  # Holds about 150 lossless frames of 320x240.
JPEG_QUALITIES = (98, 94, 88, 75)


class Thumbnail(NamedTuple):
    url: str
    width: int  # Of the image itself.
    height: int


class PageImages:
    def __init__(self, store: ContentStore) -> None:
        self._store = store
        self._thumbnails: dict[str, Thumbnail] = {}
        self._class_names: dict[str, str] = {}

    def get_thumbnail(self, path: str) -> Thumbnail:
        if path not in self._thumbnails:
            image = self._store.load_image(path)
            self._thumbnails[path] = Thumbnail(_encode_thumbnail(image), image.shape[1], image.shape[0])
        return self._thumbnails[path]

    def encode_difference(self, frame: str, reference: str) -> str:
        difference = self._store.load_image(frame).astype(np.int16) - self._store.load_image(reference)
        return _encode_thumbnail((GREY_LEVEL + DIFFERENCE_GAIN * difference).clip(0, 255).astype(np.uint8))

    def register_full_size(self, path: str) -> str:
        """Return the CSS class whose background is this image, so that the page holds each image once."""
        return self._class_names.setdefault(path, f"image-{len(self._class_names)}")

    def is_lossless(self) -> bool:
        return sum(self._store.require_file(path).stat().st_size for path in self._class_names) <= MAX_FULL_SIZE_BYTES

    def encode_full_size(self) -> dict[str, str]:
        """Return the data URL for each class that is registered."""
        if self.is_lossless():
            return {name: encode_data_url(self._store.load_bytes(p), "png") for p, name in self._class_names.items()}
        max_bytes = MAX_FULL_SIZE_BYTES // len(self._class_names)
        return {
            name: encode_data_url(_compress_image(self._store.load_image(path), max_bytes), "jpeg")
            for path, name in self._class_names.items()
        }


def _compress_image(image: Image, max_bytes: int) -> bytes:
    """Lower the JPEG quality, and then the resolution, until the image fits."""
    for quality in JPEG_QUALITIES:
        if len(data := encode_image(image, ".jpg", quality)) <= max_bytes:
            return data
    height, width = image.shape[:2]
    return _compress_image(crop_and_resize(image, max(1, width * 3 // 4), max(1, height * 3 // 4)), max_bytes)


def _encode_thumbnail(image: Image) -> str:
    thumbnail = crop_and_resize(image, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    return encode_data_url(encode_image(thumbnail, ".jpg", THUMBNAIL_QUALITY), "jpeg")
