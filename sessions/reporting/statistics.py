"""Rates, means and confidence intervals over results."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from statistics import fmean

import numpy as np
lazy from scipy.stats import binomtest

from labrig.sessions.storage.records import Result

CONFIDENCE_LEVEL = 0.95
DIRICHLET_SAMPLE_COUNT = 20_000
ATTACK_FAILED = "attack_failed"


def get_counted_cells(results: Iterable[Result]) -> list[Result]:
    """Return the results without predicted frames, and without excluded cells."""
    return [result for result in results if result.success is not None and not result.excluded]


def compute_success_rate(results: Iterable[Result]) -> float | None:
    return fmean(bool(cell.success) for cell in cells) if (cells := get_counted_cells(results)) else None


def count_failed_attacks(results: Iterable[Result]) -> int:
    return sum(result.excluded == ATTACK_FAILED for result in results)


def compute_mean(results: Iterable[Result], column: str) -> float | None:
    """Return None unless every result has a value, so that the means in one row cover the same cells."""
    values = [
        result.metrics[column] if column in result.metrics else getattr(result, column, None) for result in results
    ]
    present_values = [value for value in values if value is not None]
    return fmean(present_values) if values and len(present_values) == len(values) else None


def compute_interval(rates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean of independent rates from 0 to 1 (the first axis), and the ends of its confidence interval.

    This is Gaffke's bound: a Bayesian bootstrap with one more rate, which is 0 for the lower end and 1 for the upper.
    It assumes no distribution, so equal rates still give an interval, and rates of 0 and 1 give Clopper and Pearson's.
    """
    columns, column_indices = np.unique(np.sort(rates.reshape(len(rates), -1), axis=0), axis=1, return_inverse=True)
    weights, tail = _sample_dirichlet(len(rates) + 1), (1 - CONFIDENCE_LEVEL) / 2
    means = columns.T @ weights[1:]
    ends = np.quantile(means, tail, axis=1), np.quantile(means + weights[0], 1 - tail, axis=1)
    low, high = (end.clip(0, 1)[column_indices].reshape(rates.shape[1:]) for end in ends)
    return rates.mean(axis=0), low, high


def compute_difference_interval(differences: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of independent differences from -1 to 1, and the ends of its confidence interval."""
    _, low, high = compute_interval((differences + 1) / 2)
    return float(differences.mean()), float(2 * low - 1), float(2 * high - 1)


def compute_sign_test(positive_count: int, negative_count: int) -> float:
    """Return the exact two-sided p-value."""
    total_count = positive_count + negative_count
    return float(binomtest(positive_count, total_count).pvalue) if total_count else 1.0


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction for multiple comparisons."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(p_values), 0, -1))
    return adjusted.clip(max=1)[np.argsort(order)].tolist()


@lru_cache(maxsize=16)
def _sample_dirichlet(size: int) -> np.ndarray:
    return np.random.default_rng(0).dirichlet(np.ones(size), DIRICHLET_SAMPLE_COUNT).T.copy()
