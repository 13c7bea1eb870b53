import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from labrig.sessions.reporting.statistics import (
    adjust_p_values,
    compute_difference_interval,
    compute_interval,
    compute_sign_test,
)
from tests.interval_simulation import POPULATIONS, compute_coverage, simulate_studies


@pytest.mark.parametrize(("object_count", "repeat_count", "cell_count"), [(1, 3, 4), (2, 1, 1), (3, 2, 4), (10, 1, 7)])
@pytest.mark.parametrize("population", POPULATIONS)
def test_interval_covers_the_true_rate(population, object_count, repeat_count, cell_count):
    rates, true_rates = simulate_studies(population, object_count, repeat_count, cell_count, study_count=250)
    assert compute_coverage(*compute_interval(rates)[1:], true_rates) >= 0.95


@pytest.mark.parametrize(("success_count", "count"), [(0, 1), (0, 4), (3, 10), (10, 10), (40, 50)])
def test_binary_rates_give_the_clopper_pearson_interval(success_count, count):
    rates = (np.arange(count) < success_count).astype(float)
    assert compute_interval(rates)[1:] == pytest.approx(
        tuple(binomtest(success_count, count).proportion_ci()), abs=0.01
    )


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_interval_contains_the_mean_and_has_a_width(rates):
    mean, low, high = compute_interval(np.array(rates))
    assert 0 <= low <= mean <= high <= 1 and high - low > 0.2
    assert compute_interval(np.array(rates[::-1]))[1:] == (low, high)


def test_difference_interval_excludes_zero_only_with_enough_objects():
    assert compute_difference_interval(np.full(3, 0.6))[1] < 0 < compute_difference_interval(np.full(12, 0.6))[1]
    assert compute_difference_interval(np.zeros(10)) == pytest.approx((0, -0.31, 0.31), abs=0.01)


def test_sign_test_and_holm_correction():
    assert [compute_sign_test(*counts) for counts in ((0, 0), (3, 0), (1, 9))] == pytest.approx([1, 1 / 4, 22 / 1024])
    assert adjust_p_values([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
    assert adjust_p_values([]) == []
