"""Converts images with an embedded ICC profile to sRGB."""

import io
import itertools
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
lazy from PIL import ImageCms

from labrig.core.errors import InputError

MODES_BY_COLOR_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
COMPATIBLE_MODES = {"RGB": ("RGB", "RGBA", "P", "PA", "L", "LA"), "L": ("L", "LA"), "CMYK": ("CMYK",)}
WIDE_GAMUT_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3, as ITU-T H.273 numbers them.
HDR_TRANSFER_CURVES = (16, 18)  # PQ and HLG.
PROBE_LEVELS = range(0, 256, 15)
MAX_ROUNDING_ERROR = 1  # In grey levels.


def convert_to_srgb(image: PIL.Image.Image, file_info: Mapping[Any, Any], path: Path) -> PIL.Image.Image:
    """Keep the alpha channel. A profile for another colour space than the image's is stale, and is ignored."""
    if not (profile := file_info.get("icc_profile")):
        code_points = file_info.get("nclx_profile", {})
        is_wide_gamut = code_points.get("color_primaries") in WIDE_GAMUT_PRIMARIES
        if is_wide_gamut or code_points.get("transfer_characteristics") in HDR_TRANSFER_CURVES:
            raise InputError(f"{path} is HDR or wide-gamut, and has no ICC profile. Export it in sRGB.")
        return image
    try:
        transform = _create_transform(profile)
    except (ImageCms.PyCMSError, OSError) as error:
        raise InputError(f"{path} has a damaged colour profile ({error}). Save it again in sRGB.") from None
    if transform is None or image.mode not in COMPATIBLE_MODES[transform.input_mode]:
        return image
    if not image.has_transparency_data:
        return transform.apply(image.convert(transform.input_mode))
    rgba = image.convert("RGBA")
    converted = transform.apply(rgba.convert(transform.input_mode))
    converted.putalpha(rgba.getchannel("A"))
    return converted


@lru_cache(maxsize=8)
def _create_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is equivalent to sRGB, so that such an image keeps its exact values."""
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if (mode := MODES_BY_COLOR_SPACE.get(source.profile.xcolor_space.strip())) is None:
        return None
    flags = ImageCms.Flags.BLACKPOINTCOMPENSATION
    if mode == "L":  # Little CMS would approximate the curve, with errors of several levels in the shadows.
        flags |= ImageCms.Flags.NOOPTIMIZE
    srgb = ImageCms.createProfile("sRGB")
    transform = ImageCms.buildTransform(source, srgb, mode, "RGB", ImageCms.Intent.RELATIVE_COLORIMETRIC, flags)
    if mode != "RGB":
        return transform
    probe = np.array([list(itertools.product(PROBE_LEVELS, repeat=3))], np.uint8)
    errors = np.asarray(transform.apply(PIL.Image.fromarray(probe))) - probe.astype(int)
    return transform if np.abs(errors).max() > MAX_ROUNDING_ERROR else None
