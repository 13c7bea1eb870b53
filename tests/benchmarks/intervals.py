"""The coverage of the pooled report's 95% intervals in simulated studies, beside that of Student's t."""

from itertools import product

import numpy as np
from scipy.stats import t

from labrig.sessions.reporting.statistics import compute_interval
from tests.interval_simulation import POPULATIONS, compute_coverage, simulate_studies

STUDY_COUNT = 2000
DESIGNS = ((1, 3), (1, 10), (2, 1), (3, 1), (3, 3), (5, 2), (10, 1), (10, 3), (30, 1))  # Objects and repeats.
CELL_COUNTS = (1, 4, 21)


def measure_intervals(rates, true_rates):
    """Return the coverage and the mean width, first of labrig's interval and then of Student's t."""
    mean, low, high = compute_interval(rates)
    half_width = t.ppf(0.975, len(rates) - 1) * rates.std(axis=0, ddof=1) / len(rates) ** 0.5
    intervals = (low, high), ((mean - half_width).clip(0), (mean + half_width).clip(max=1))
    return [*(compute_coverage(*ends, true_rates), np.mean(ends[1] - ends[0])) for ends in intervals]


def main():
    print(f"Lowest coverage over {len(POPULATIONS) * len(CELL_COUNTS)} cases of {STUDY_COUNT} studies each")
    print("| Objects | Repeats | Coverage | Mean width | Student's t: coverage | Mean width | Paired: coverage |")
    for design in DESIGNS:
        values, paired_coverages = [], []
        for population, cell_count in product(POPULATIONS, CELL_COUNTS):
            rates, true_rates = simulate_studies(population, *design, cell_count, STUDY_COUNT)
            values.append(measure_intervals(rates, true_rates))
            others, other_true_rates = simulate_studies("nearly always", *design, cell_count, STUDY_COUNT, seed=1)
            paired_coverages.append(
                measure_intervals((rates - others + 1) / 2, (true_rates - other_true_rates + 1) / 2)[0]
            )
        (coverage, _, t_coverage, _), (_, width, _, t_width) = np.min(values, axis=0), np.mean(values, axis=0)
        shares = coverage, width, t_coverage, t_width, min(paired_coverages)
        print(f"| {design[0]} | {design[1]} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
