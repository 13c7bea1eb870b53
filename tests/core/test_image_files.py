"""Image files as cameras, phones and editors save them."""

import io
import os
import struct

import cv2
import numpy as np
import PIL.Image
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageCms

import labrig
from labrig import InputError
from labrig.core import image_formats
from labrig.core.bit_depth import infer_bit_depth
from labrig.core.image_files import list_images, load_image, read_image, read_pattern
from tests.support import make_textures, open_small_rig, write_images

PAGES = make_textures(3, 32)
IMAGE = PAGES[0]
SMOOTH_IMAGE = cv2.GaussianBlur(IMAGE, (0, 0), 4)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LINEAR_CURVE = b"curv" + bytes(8)


def create_linear_profile(color_space):
    """Return sRGB's primaries, or a grey axis, with a gamma of 1."""
    profile = bytearray(SRGB_PROFILE)
    profile[16:20] = color_space
    entry = profile.index(b"rTRC")
    (offset,) = struct.unpack_from(">I", profile, entry + 4)  # The three channels share one curve.
    profile[offset : offset + len(LINEAR_CURVE)] = LINEAR_CURVE
    if color_space == b"GRAY":
        profile[entry : entry + 4] = b"kTRC"
    return bytes(profile)


def encode_srgb(levels):
    linear = levels / 255
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def save_pages(path, pages, **options):
    first, *rest = map(PIL.Image.fromarray, pages)
    if path.suffix == ".heic":
        container = pillow_heif.from_pillow(first)
        for image in rest:
            container.add_from_pillow(image)
        container.save(path, quality=95, **options)
    else:
        first.save(path, **({"save_all": True, "append_images": rest} if rest else {}), **options)
    return path


def save_16_bit(path, image, max_value):
    samples = (image * (max_value / 255)).round().astype(np.uint16)
    cv2.imwrite(path, samples[..., ::-1] if image.ndim == 3 else samples)
    return path


def get_mean_error(actual, expected):
    return np.abs(actual - expected.astype(float)).mean()


@pytest.mark.parametrize("name", ["a.png", "a.TIF", "a.bmp", "a.webp", "é 16.png", "é 16.tiff"])
def test_image_formats_and_depths(tmp_path, name):
    pixels = IMAGE[..., ::-1].astype(np.uint16) * 257 if "16" in name else IMAGE[..., ::-1]
    cv2.imencode(f".{name.rpartition('.')[2].lower()}", pixels)[1].tofile(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), IMAGE)


def test_grey_palette_alpha_and_rotation(tmp_path):
    def round_trip(image, name="a.png", **options):
        image.save(tmp_path / name, **options)
        return read_image(tmp_path / name)

    image, exif = PIL.Image.fromarray(IMAGE), PIL.Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(round_trip(PIL.Image.fromarray(IMAGE[..., 0].astype(np.uint16) * 257)), IMAGE[..., [0, 0, 0]])
    assert np.array_equal(round_trip(image.quantize(16)), image.quantize(16).convert("RGB"))
    assert (round_trip(PIL.Image.new("RGBA", (4, 4), (255, 0, 0, 0))) == 128).all()
    assert (
        np.abs(
            round_trip(image, "a.JPG", exif=exif, quality=100, subsampling=0) - np.rot90(IMAGE, -1).astype(int)
        ).mean()
        < 2
    )


def test_images_sort_naturally_without_hidden_files(tmp_path):
    write_images(tmp_path, [IMAGE] * 3, ["img10.png", "IMG2.JPG", "img1.png"])
    for name in ("._img1.png", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("BM is not a bitmap")
    (tmp_path / "directory.png").mkdir()
    assert [file.name for file in list_images(tmp_path)] == ["img1.png", "IMG2.JPG", "img10.png"]


def test_oversized_image_is_refused(tmp_path):
    PIL.Image.new("1", (12_000, 12_000)).save(tmp_path / "big.png")
    with pytest.raises(InputError, match="120 megapixels"):
        read_image(tmp_path / "big.png")


@pytest.mark.parametrize("suffix", ["jfif", "jpe", "gif", "avif", "heic", "ppm"])
def test_every_format_is_listed_and_decoded(tmp_path, suffix):
    save_pages(tmp_path / f"a.{suffix}", [SMOOTH_IMAGE])
    (path,) = list_images(tmp_path)
    assert get_mean_error(read_image(path), SMOOTH_IMAGE) < 3


@pytest.mark.parametrize("suffix", ["heic", "avif", "tif", "webp", "png"])
def test_orientation_is_applied_once(tmp_path, suffix):
    image, exif = SMOOTH_IMAGE[:16], PIL.Image.Exif()
    exif[0x0112] = 6
    path = save_pages(tmp_path / f"a.{suffix}", [image], exif=exif.tobytes() if suffix == "heic" else exif)
    assert get_mean_error(read_image(path), np.rot90(image, -1)) < 3


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp", "avif", "heic"])
def test_every_page_is_an_image(tmp_path, suffix):
    pages = [np.full((32, 32, 3), level, np.uint8) for level in (40, 120, 200)]
    path = save_pages(tmp_path / f"stack.{suffix}", pages)
    listed = list_images(tmp_path)
    assert [page.name for page in listed] == [f"stack page {number}.{suffix}" for number in (1, 2, 3)]
    assert listed == list_images(path)
    for index in (2, 0, 1, 1):
        assert get_mean_error(load_image(listed[index], "page"), pages[index]) < 2
    with pytest.raises(InputError, match="has 3 pages"):
        read_image(path)


def test_thumbnails_and_previews_are_not_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(IMAGE[::4, ::4], subfiletype=1)
        writer.write(IMAGE)
    save_pages(tmp_path / "b.jpg", [SMOOTH_IMAGE, IMAGE[::4, ::4]], format="MPO", quality=95)
    tiff, jpeg = list_images(tmp_path)
    assert tiff.name == "a.tif" and get_mean_error(read_image(jpeg), SMOOTH_IMAGE) < 3
    assert np.array_equal(read_image(tiff), IMAGE) and np.array_equal(read_image(tmp_path / "a.tif"), IMAGE)


def test_a_page_does_not_inherit_the_previous_pages_profile(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(IMAGE, iccprofile=create_linear_profile(b"RGB "))
        writer.write(IMAGE)
    first, second = map(read_image, list_images(tmp_path))
    assert get_mean_error(first, encode_srgb(IMAGE)) < 0.5 and np.array_equal(second, IMAGE)


def test_too_many_pages_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(image_formats, "MAX_PAGE_COUNT", 2)
    for suffix in ("tif", "gif"):
        with pytest.raises(InputError, match="limit of 2 pages"):
            list_images(save_pages(tmp_path / f"a.{suffix}", PAGES))


def test_sweep_captures_every_page(tmp_path):
    directory = write_images(tmp_path / "patterns", [IMAGE], ["b.png"])
    save_pages(directory / "a.tif", PAGES[1:])
    with open_small_rig() as rig:
        session = labrig.sweep(rig, directory, [0], tmp_path / "out")
    patterns = {frame.name: session.image(frame.pattern) for frame in session.frames if frame.name}
    assert list(patterns) == ["a page 1.tif", "a page 2.tif", "b.png"]
    assert np.array_equal(list(patterns.values()), [*PAGES[1:], IMAGE])


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.CR2", "unsupported"), ("a.exr", "unsupported"), ("frame_0001", "suffix"), ("a.png.bak", "suffix")],
)
def test_unusable_image_in_a_directory_is_an_error(tmp_path, name, message):
    write_images(tmp_path, [IMAGE, IMAGE], ["good.png", name])
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        list_images(tmp_path)


def test_empty_file_and_broken_link_are_errors(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "b.png").symlink_to("nowhere.png")
    for name in ("a.png", "b.png"):
        with pytest.raises(InputError, match=f"{name} cannot be read"):
            list_images(tmp_path)
        (tmp_path / name).unlink()


def test_latin_1_name_is_escaped(tmp_path):
    write_images(tmp_path, [IMAGE], [os.fsdecode(b"caf\xe9.png")])
    (path,) = list_images(tmp_path)
    assert path.name == r"caf\xe9.png" and np.array_equal(read_image(path), IMAGE)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg", "avif", "heic"])
def test_profile_converts_a_photograph_and_not_a_pattern(tmp_path, suffix):
    path = save_pages(tmp_path / f"a.{suffix}", [SMOOTH_IMAGE], icc_profile=create_linear_profile(b"RGB "))
    pattern = read_pattern(path)
    assert get_mean_error(pattern, SMOOTH_IMAGE) < 3
    assert np.abs(read_image(path) - encode_srgb(pattern)).max() < 1.5


def test_grey_stale_equivalent_and_damaged_profiles(tmp_path):
    def round_trip(image, profile):
        return read_image(save_pages(tmp_path / "a.png", [image], icc_profile=profile))

    ramp, grey_profile = np.arange(256, dtype=np.uint8)[None], create_linear_profile(b"GRAY")
    assert np.abs(round_trip(ramp, grey_profile)[..., 1] - encode_srgb(ramp)).max() < 1.5
    assert np.array_equal(round_trip(IMAGE, grey_profile), IMAGE)
    assert np.array_equal(round_trip(IMAGE, SRGB_PROFILE), IMAGE)
    assert (round_trip(np.zeros((2, 2, 4), np.uint8), create_linear_profile(b"RGB ")) == 128).all()
    with pytest.raises(InputError, match="damaged colour profile"):
        round_trip(IMAGE, SRGB_PROFILE[:100])


def test_hdr_photograph_is_refused(tmp_path):
    path = save_pages(tmp_path / "a.heic", [IMAGE], color_primaries=9, transfer_characteristics=16)
    with pytest.raises(InputError, match="HDR"):
        read_image(path)


def test_white_is_zero_tiff_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, 65535]], np.uint16), photometric="miniswhite")
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
@pytest.mark.parametrize("name", ["colour.png", "colour.tif", "colour.ppm", "grey.png", "grey.tif", "grey.pgm"])
def test_partial_range_is_refused_alone_and_scaled_as_a_set(tmp_path, name, bit_depth):
    image = IMAGE if "colour" in name else IMAGE[..., 0]
    bright = save_16_bit(tmp_path / name, image, 2**bit_depth - 1)
    dark = save_16_bit(tmp_path / f"dark {name}", image // 8, 2**bit_depth - 1)
    with pytest.raises(InputError, match=f"either {bit_depth}-bit data or a dark image"):
        read_pattern(bright)
    assert infer_bit_depth([dark, bright]) == bit_depth
    for path, expected in ((bright, image), (dark, image // 8)):
        assert (read_image(path, bit_depth=bit_depth) == np.atleast_3d(expected)).all()


def test_dark_16_bit_images(tmp_path):
    expanded = save_16_bit(tmp_path / "expanded.png", IMAGE // 8, 65535)
    assert np.array_equal(read_image(expanded), IMAGE // 8) and infer_bit_depth([expanded]) is None
    dark, bright = save_16_bit(tmp_path / "dark.png", IMAGE, 1500), save_16_bit(tmp_path / "bright.png", IMAGE, 65520)
    assert infer_bit_depth([dark, bright]) == 16
    with pytest.raises(InputError, match="--bit-depth 12"):
        infer_bit_depth([dark])
    with pytest.raises(InputError, match="exceeds a bit depth of 10"):
        read_image(dark, bit_depth=10)


def test_12_bit_tiff_layouts_are_exact_or_refused(tmp_path):
    samples = (np.stack(PAGES) * (4095 / 255)).round().astype(np.uint16)
    for options in ({"byteorder": ">"}, {"bigtiff": True}, {"compression": "zlib"}):
        tifffile.imwrite(tmp_path / "stack.tif", samples, photometric="rgb", **options)
        content = (tmp_path / "stack.tif").read_bytes()
        assert np.array_equal([read_image(page, bit_depth=12) for page in list_images(tmp_path)], PAGES)
        assert (tmp_path / "stack.tif").read_bytes() == content
    tifffile.imwrite(tmp_path / "planar.tif", samples[0].transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    with pytest.raises(InputError, match="cannot be decoded exactly"):
        read_image(tmp_path / "planar.tif", bit_depth=12)


def test_declared_maximum_is_honoured(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 4095 " + struct.pack(">3H", 0, 2048, 4095))
    assert read_pattern(tmp_path / "a.pgm")[0, :, 0].tolist() == [0, 128, 255]


@given(st.sampled_from(["PNG", "TIFF", "GIF", "BMP", "WEBP", "JPEG", "PPM"]), st.data())
def test_damaged_file_is_decoded_or_refused(tmp_path_factory, format_name, data):
    buffer = io.BytesIO()
    PIL.Image.fromarray(IMAGE[:8, :8]).save(buffer, format_name)
    content = bytearray(buffer.getvalue())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path = tmp_path_factory.getbasetemp() / "damaged.png"
    path.write_bytes(content[: len(content) - data.draw(st.integers(0, 20))])
    try:
        assert all(read_image(page).shape[2] == 3 for page in list_images(path))
    except InputError as error:
        assert "damaged.png" in str(error)
