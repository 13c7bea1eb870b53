import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labrig.core.errors import DeviceError
from labrig.drivers.cameras.sensor import SensorConverter, SensorSettings
from tests.drivers.linear_light import linearize_image, make_mosaic

GREY_RAMP = np.arange(256, dtype=np.uint8)[None]


@given(st.sampled_from(["rggb", "grbg", "gbrg", "bggr"]), st.integers(12, 16), st.tuples(*[st.integers(0, 255)] * 3))
def test_bayer_frame_gives_its_srgb_colour(pattern, bit_depth, colour):
    image = np.full((6, 8, 3), colour, np.uint8)
    mosaic = make_mosaic(linearize_image(image, bit_depth), pattern)
    assert np.array_equal(SensorConverter(SensorSettings(), bit_depth, pattern).convert_frame(mosaic), image)


def test_black_level_is_subtracted_before_the_gains():
    converter = SensorConverter(SensorSettings(black_level=95, white_balance=(1, 0.5, 2)), 12)
    frame = np.array([[0, 95, 95 + 400, 4095]], np.uint16)  # 400 is 10% of the range.
    assert converter.convert_frame(frame)[0].tolist() == [[0, 0, 0], [0, 0, 0], [124, 89, 170], [255, 255, 255]]


def test_srgb_frame_is_not_encoded_twice():
    converter = SensorConverter(SensorSettings(), 8, encoding="srgb")
    assert np.array_equal(converter.convert_frame(GREY_RAMP)[..., 0], GREY_RAMP)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (np.full((4, 4), 4096, np.uint16), "exceeds its bit depth of 12"),
        (np.zeros((4, 4), np.float32), "float32"),
        (np.zeros((4, 4, 3), np.uint16), "already RGB"),
    ],
)
def test_frame_that_contradicts_the_format_is_refused(frame, message):
    with pytest.raises(DeviceError, match=message):
        SensorConverter(SensorSettings(), 12, "rggb").convert_frame(frame)
