"""Reduces 16-bit images to 8 bits. Cameras also store 10, 12 and 14-bit values in such files, unscaled."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
from PIL import ImageOps

from labrig.core.errors import InputError
from labrig.core.image_formats import PagePath, open_image

BIT_DEPTHS = (8, 10, 12, 14, 16)
FULL_BIT_DEPTH = 16
MAX_16_BIT_VALUE = 65535
MIN_UNAMBIGUOUS_PEAK = 2**14  # No sensor with fewer than 16 bits reaches this value.
STEPS_PER_8_BIT_LEVEL = 257
BIG_TIFF_VERSION = 43
TIFF_BITS_PER_SAMPLE_TAG = 258
TIFF_PHOTOMETRIC_TAG, TIFF_WHITE_IS_ZERO = 262, 0


def is_high_bit_depth(file: Any) -> bool:
    """Whether the samples have more than 8 bits. Call it before the pixels are loaded."""
    if file.mode.startswith("I"):
        return True
    match file.format:  # Pillow opens 16-bit colour in an 8-bit mode.
        case "TIFF":
            return _get_tiff_bit_depth(file) == FULL_BIT_DEPTH
        case "PNG":
            return any(";16" in tile.args for tile in file.tile)
        case "PPM":
            return any(tile.args[-1] == MAX_16_BIT_VALUE for tile in file.tile)
    return False


def reduce_to_8_bits(file: Any, path: Path, bit_depth: int | None) -> PIL.Image.Image:
    """`bit_depth` is the number of low bits in use. If it is None, an image that may use fewer than 16 is refused."""
    image = ImageOps.exif_transpose(file)
    if bit_depth in (None, FULL_BIT_DEPTH) and _is_full_range_color(image):
        return image
    samples = _read_samples(file, image, path)
    peak = int(samples.max())
    bit_depth = bit_depth or _get_known_bit_depth(file, samples)
    if bit_depth is None:
        raise InputError(
            f"{path} is a 16-bit file whose largest value is {peak}, so it is either {_get_min_bit_depth(peak)}-bit "
            f"data or a dark image. Scale it to the range that you mean, and save it with 8 bits."
        )
    if peak >= 2**bit_depth:
        raise InputError(f"{path} has the value {peak}, which exceeds a bit depth of {bit_depth}. Give a higher one.")
    reduced = PIL.Image.fromarray((samples * np.float32(255 / (2**bit_depth - 1))).round().astype(np.uint8))
    if file.format == "TIFF" and file.tag_v2.get(TIFF_PHOTOMETRIC_TAG) == TIFF_WHITE_IS_ZERO:
        return ImageOps.invert(reduced)  # Pillow inverts only 8-bit samples.
    if "A" in image.mode:
        reduced.putalpha(image.getchannel("A"))
    return reduced


def infer_bit_depth(paths: Iterable[Path]) -> int | None:
    """Return the bit depth of one camera's frames, from their largest value, or None if each file defines its own."""
    peak, peak_path = 0, None
    for path in paths:
        with open_image(path) as file:
            if not is_high_bit_depth(file):
                continue
            image = ImageOps.exif_transpose(file)
            if _is_full_range_color(image):
                return FULL_BIT_DEPTH
            samples = _read_samples(file, image, path)
            if samples.max() >= MIN_UNAMBIGUOUS_PEAK:
                return FULL_BIT_DEPTH
            if not _get_known_bit_depth(file, samples) and samples.max() > peak:
                peak, peak_path = int(samples.max()), path
    if peak_path is None:
        return None
    bit_depth = _get_min_bit_depth(peak)
    if peak < 2 ** (bit_depth - 1):
        raise InputError(
            f"The largest value in the 16-bit captures is {peak}, in {peak_path}. That is dark at every bit depth, so "
            f"the camera's is unknown. Give it, as in --bit-depth {bit_depth}."
        )
    return bit_depth


def _is_full_range_color(image: PIL.Image.Image) -> bool:
    """If so, the high bytes that Pillow has decoded are the 8-bit values."""
    return not image.mode.startswith("I") and np.asarray(image)[..., :3].max() >= MIN_UNAMBIGUOUS_PEAK >> 8


def _get_min_bit_depth(peak: int) -> int:
    return next(bit_depth for bit_depth in BIT_DEPTHS if peak < 2**bit_depth)


def _get_tiff_bit_depth(file: Any) -> int:
    return max(file.tag_v2.get(TIFF_BITS_PER_SAMPLE_TAG, (1,)))


def _get_known_bit_depth(file: Any, samples: np.ndarray) -> int | None:
    if file.format == "TIFF" and _get_tiff_bit_depth(file) < FULL_BIT_DEPTH:
        return _get_tiff_bit_depth(file)
    if samples.max() >= MIN_UNAMBIGUOUS_PEAK or not (samples % STEPS_PER_8_BIT_LEVEL).any():
        return FULL_BIT_DEPTH
    return None


def _read_samples(file: Any, image: PIL.Image.Image, path: Path) -> np.ndarray:
    """Return the grey or RGB values. `image` is Pillow's decoding of `file`, which for colour lacks the low bytes."""
    if image.mode.startswith("I"):
        samples = np.asarray(image)
        if samples.min() < 0 or samples.max() > MAX_16_BIT_VALUE:
            raise InputError(f"{path} has values outside 0 to {MAX_16_BIT_VALUE}. Save it with 8 or 16 bits.")
        return samples
    bgr_samples = _decode_with_opencv(file, path.file_path if isinstance(path, PagePath) else path)
    high_bytes = np.asarray(image)[..., 2::-1].astype(np.int16)
    # OpenCV decodes some layouts, such as planar TIFF, to wrong values without an error.
    if (
        bgr_samples is None
        or bgr_samples.shape != high_bytes.shape
        or np.abs((bgr_samples >> 8) - high_bytes).max() > 1
    ):
        raise InputError(f"{path} has 16-bit colour in a layout that cannot be decoded exactly. Save it as PNG.")
    return bgr_samples[..., ::-1]


def _decode_with_opencv(file: Any, path: Path) -> np.ndarray | None:
    """Return the current page as 16-bit BGR."""
    data, flags = np.memmap(path, mode="c"), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    if file.format == "TIFF":  # OpenCV would parse every earlier page, so point a private copy's header at this one.
        byte_order = "<" if file.tag_v2.prefix == b"II" else ">"
        offset_type = np.dtype(f"{byte_order}u8" if BIG_TIFF_VERSION in data[2:4] else f"{byte_order}u4")
        data[offset_type.itemsize : 2 * offset_type.itemsize].view(offset_type)[0] = file.tag_v2.offset
        return cv2.imdecode(data, flags)
    pages = cv2.imdecodemulti(data, flags, range=(file.tell(), file.tell() + 1))[1]
    return pages[0] if pages else None
