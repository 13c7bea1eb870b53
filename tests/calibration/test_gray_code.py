import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.calibration.gray_code import decode_gray_codes, make_gray_codes


@given(st.integers(2, 70), st.integers(2, 70))
def test_gray_code_round_trips(width, height):
    indices, is_valid = decode_gray_codes(make_gray_codes(width, height), width, height)
    assert is_valid.all()
    assert np.array_equal(indices, np.dstack(np.meshgrid(range(width), range(height))))
