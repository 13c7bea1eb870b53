"""Opens image files with Pillow, and enumerates their pages."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import PIL.Image
from PIL.ImageFile import ImageFile
lazy import pillow_heif

from labrig.core.errors import InputError
from labrig.core.file_names import escape_undecodable

SUFFIXES_BY_FORMAT = {
    "PNG": (".png", ".apng"),
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".mpo"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".pbm", ".pgm", ".ppm", ".pnm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif", ".avifs"),
    "HEIF": (".heic", ".heif", ".hif"),
}
SUFFIXES = {*suffixes for suffixes in SUFFIXES_BY_FORMAT.values()}
BUILT_IN_FORMATS = tuple(name for name in SUFFIXES_BY_FORMAT if name != "HEIF")
FORMAT_NAMES = "PNG, JPEG, TIFF, BMP, WebP, GIF, AVIF, HEIC or PNM"
MAX_PIXEL_COUNT = 120_000_000
MAX_PAGE_COUNT = 2000
TIFF_SUBFILE_TYPE_TAG = 254
TIFF_THUMBNAIL_OR_MASK = 0b101
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, LookupError)


class PagePath(Path):
    """One page of `file_path`, under a unique and printable name that need not exist on disk."""

    file_path: Path
    page_index: int
    reader: PageReader

    def with_segments(self, *segments: Any) -> Any:
        return Path(*segments)  # A parent or a sibling is an ordinary path.


class PageReader:
    """Keeps its last file open, because Pillow reaches a page by parsing every page before it."""

    def __init__(self) -> None:
        self._open_files: dict[Path, ImageFile] = {}
        self._exit_stack = ExitStack()
        weakref.finalize(self, self._exit_stack.close)

    def list_pages(self, path: Path) -> list[Path]:
        """Return a path for each image in the file. That is `path` itself, if it is printable and has one frame."""
        page_indices, name = _find_page_indices(path), Path(escape_undecodable(path.name))
        if page_indices is None:
            return [path if name.name == path.name else self._create_page(path, name, 0)]
        if len(page_indices) == 1:
            return [self._create_page(path, name, page_indices[0])]
        return [
            self._create_page(path, name.with_stem(f"{name.stem} page {number}"), page_index)
            for number, page_index in enumerate(page_indices, 1)
        ]

    def seek_page(self, page: PagePath) -> ImageFile:
        if page.file_path not in self._open_files:
            self._exit_stack.close()
            self._open_files.clear()
            self._open_files[page.file_path] = self._exit_stack.enter_context(_open_file(page.file_path))
        self._open_files[page.file_path].seek(page.page_index)
        return self._open_files[page.file_path]

    def _create_page(self, file_path: Path, name: Path, page_index: int) -> PagePath:
        page = PagePath(file_path.parent, name)
        page.file_path, page.page_index, page.reader = file_path, page_index, self
        return page


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile]:
    """Yield the image with only its header parsed. A decoding error in the block becomes an InputError."""
    with _wrap_decoding_errors(path), ExitStack() as exit_stack:
        if isinstance(path, PagePath):
            file = path.reader.seek_page(path)
        else:
            file = exit_stack.enter_context(_open_file(path))
            if _has_several_frames(file):
                page_indices = _scan_pages(file, path)
                if len(page_indices) > 1:
                    raise InputError(
                        f"{path} has {len(page_indices)} pages or frames, and one image is expected. "
                        "Save the one to use as a file of its own."
                    )
                file.seek(page_indices[0])
        if file.width * file.height > MAX_PIXEL_COUNT:
            raise PIL.Image.DecompressionBombError
        yield file


def has_image_header(path: Path) -> bool:
    try:
        with _wrap_decoding_errors(path), _open_file(path):
            return True
    except InputError:
        return False


@contextmanager
def _wrap_decoding_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise InputError(f"{path} is over the limit of {MAX_PIXEL_COUNT // 10**6} megapixels. Scale it down.") from None
    except PIL.UnidentifiedImageError:
        raise InputError(
            f"{path} cannot be read as an image: it is damaged, or its encoding is unsupported. "
            f"Save it as {FORMAT_NAMES} with 8 or 16 bits a channel, or remove it."
        ) from None
    except DECODING_ERRORS as error:
        raise InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from None


def _open_file(path: Path) -> ImageFile:
    try:
        return PIL.Image.open(path, formats=BUILT_IN_FORMATS)
    except PIL.UnidentifiedImageError:
        with path.open("rb") as file:
            if file.read(8)[4:] != b"ftyp":  # The first box of every HEIF file.
                raise
    return pillow_heif.HeifImageFile(path)  # Registering the plug-in would be process-wide.


def _has_several_frames(file: ImageFile) -> bool:
    """A camera's JPEG may be an MPO file, whose later frames are previews, depth maps or gain maps."""
    return file.format != "MPO" and getattr(file, "is_animated", False)


def _find_page_indices(path: Path) -> list[int] | None:
    """Return None for a file with one frame."""
    with _wrap_decoding_errors(path), _open_file(path) as file:
        return _scan_pages(file, path) if _has_several_frames(file) else None


def _scan_pages(file: Any, path: Path) -> list[int]:
    page_indices = []
    if file.format == "TIFF":  # Its `n_frames` would parse every page before the limit applies.
        for page_index in range(MAX_PAGE_COUNT * 2 + 1):
            try:
                file.seek(page_index)
            except EOFError:
                break
            if not file.tag_v2.get(TIFF_SUBFILE_TYPE_TAG, 0) & TIFF_THUMBNAIL_OR_MASK:
                page_indices.append(page_index)
    else:
        page_indices = list(range(min(file.n_frames, MAX_PAGE_COUNT + 1)))
    if len(page_indices) > MAX_PAGE_COUNT:
        raise InputError(f"{path} has more than the limit of {MAX_PAGE_COUNT} pages or frames. Split it.")
    return page_indices or [0]
