"""A Gray-code decoder: the independent reference for correspondences in real frames."""

import numpy as np

MIN_CONTRAST_LEVELS = 5


def make_gray_codes(width, height):
    """Reflected Gray code: columns and then rows, most significant bit first, each bit followed by its inverse."""
    planes = []
    for position, size in zip(np.meshgrid(np.arange(width), np.arange(height)), (width, height), strict=True):
        for bit in reversed(range((size - 1).bit_length())):
            plane = (position ^ position >> 1) >> bit & 1
            planes += [plane, 1 - plane]
    return 255 * np.stack(planes).astype(np.uint8)


def decode_gray_codes(frames, width, height):
    """Return each pixel's column and row, and a mask of the pixels at which every bit differs from its inverse."""
    contrast = frames[0::2].astype(np.int16) - frames[1::2]
    is_valid = (np.abs(contrast) >= MIN_CONTRAST_LEVELS).all(axis=0)
    indices = []
    for planes, size in zip(np.split(contrast > 0, [(width - 1).bit_length()]), (width, height), strict=True):
        index = np.zeros(is_valid.shape, np.int32)
        for bit in np.logical_xor.accumulate(planes):
            index = index << 1 | bit
        is_valid &= index < size
        indices.append(index)
    return np.dstack(indices), is_valid
