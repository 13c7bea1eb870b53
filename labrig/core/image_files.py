"""Finds and decodes the user's image files."""

from pathlib import Path

import numpy as np
import PIL.Image
from natsort import natsorted, ns
from PIL import ExifTags, ImageOps

from labrig.core.bit_depth import is_high_bit_depth, reduce_to_8_bits
from labrig.core.color_profiles import convert_to_srgb
from labrig.core.errors import InputError
from labrig.core.image_formats import FORMAT_NAMES, SUFFIXES, PagePath, PageReader, has_image_header, open_image
from labrig.core.images import GREY_LEVEL, Image

RAW_SUFFIXES = {".3fr", ".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
UNSUPPORTED_SUFFIXES = RAW_SUFFIXES | {
    *(".dcm", ".dds", ".eps", ".exr", ".fits", ".hdr", ".ico", ".j2k", ".jp2", ".jpx", ".jxl", ".jxr", ".pam"),
    *(".pcx", ".pfm", ".psd", ".qoi", ".svg", ".tga", ".xcf"),
}


def find_images(directory: Path) -> list[Path]:
    """Return the images directly in `directory`, in natural order, without hidden files. Each page is an image.

    Pass each path unchanged to `read_image`, `read_pattern` or `load_image`: that of a page is not a file on disk.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Check the path.")
    paths = natsorted(sorted(directory.iterdir()), key=lambda path: path.stem, alg=ns.IGNORECASE)
    reader = PageReader()
    return [*reader.list_pages(path) for path in paths if _is_image_file(path)]


def list_images(source: Path) -> list[Path]:
    """Like `find_images`, but `source` may also be one file, and an empty result is an error."""
    if isinstance(source, PagePath):
        return [source]
    if source.is_file():
        return PageReader().list_pages(source)
    if not source.exists():
        raise InputError(f"{source} is not a directory or a file. Check the path.")
    if not (paths := find_images(source)):
        raise InputError(f"{source} holds no images. Put {FORMAT_NAMES} files directly in it.")
    return paths


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories, without hidden ones and those that archivers add, such as __MACOSX."""
    return sorted(path for path in directory.iterdir() if path.is_dir() and not path.name.startswith((".", "_")))


def read_image(path: Path, background_level: int = GREY_LEVEL, bit_depth: int | None = None) -> Image:
    """Decode a photograph to 8-bit sRGB, with its EXIF rotation applied and transparency on `background_level`.

    `bit_depth` is the number of bits that the values in a 16-bit file use, if that is known.
    """
    return _decode_image(path, background_level, bit_depth, keeps_values=False)


def read_pattern(path: Path) -> Image:
    """Like `read_image`, but RGB and grey values are the projector's input, so no colour profile changes them."""
    return _decode_image(path, GREY_LEVEL, None, keeps_values=True)


def load_image(source: Image | Path | str, description: str) -> Image:
    """Read a pattern from a path, or validate an array. `description` names the image in an error."""
    if isinstance(source, str | Path):
        return read_pattern(Path(source) if isinstance(source, str) else source)
    image = np.asarray(source)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(f"{description} is {image.dtype} of shape {image.shape}. Give uint8 RGB, height x width x 3.")
    return image


def _is_image_file(path: Path) -> bool:
    """A file that is an image, but cannot be used as one, is an error."""
    if path.name.startswith(".") or path.is_dir():
        return False
    if path.suffix.lower() in SUFFIXES:
        return True
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path} has an unsupported image format. Convert it to {FORMAT_NAMES}, or move it elsewhere.")
    if path.is_file() and has_image_header(path):
        raise InputError(f"{path} holds an image, but lacks an image's suffix. Rename it, or move it elsewhere.")
    return False


def _decode_image(path: Path, background_level: int, bit_depth: int | None, keeps_values: bool) -> Image:
    if path.suffix.lower() in RAW_SUFFIXES:  # Most are TIFF files, of which Pillow would decode the thumbnail.
        raise InputError(f"{path} is a camera's raw file. Convert it to {FORMAT_NAMES}.")
    with open_image(path) as file:
        if file.mode == "F":
            raise InputError(f"{path} holds floating-point values, whose range is unknown. Save it with 8 or 16 bits.")
        image = reduce_to_8_bits(file, path, bit_depth) if is_high_bit_depth(file) else _apply_orientation(file)
        if not keeps_values or image.mode == "CMYK":
            image = convert_to_srgb(image, file.info, path)
        if image.has_transparency_data:
            background = PIL.Image.new("RGBA", image.size, (background_level,) * 3)
            image = PIL.Image.alpha_composite(background, image.convert("RGBA"))
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _apply_orientation(file: PIL.Image.Image) -> PIL.Image.Image:
    file.load()
    has_orientation = file.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return ImageOps.exif_transpose(file) if has_orientation else file
