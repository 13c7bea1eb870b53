"""Simulated studies: objects differ, an object's sessions differ, and a session's cells share one pattern."""

import numpy as np

# Each draws the success rates of objects. The population's mean is what an interval must cover.
POPULATIONS = {
    "never": (0.0, lambda rng, size: np.zeros(size)),
    "always": (1.0, lambda rng, size: np.ones(size)),
    "all equal": (0.5, lambda rng, size: np.full(size, 0.5)),
    "rare": (0.03, lambda rng, size: rng.beta(0.3, 9.7, size)),
    "uniform": (0.5, lambda rng, size: rng.random(size)),
    "nearly always": (0.9, lambda rng, size: rng.beta(1.8, 0.2, size)),
    "all or nothing": (0.8, lambda rng, size: (rng.random(size) < 0.8).astype(float)),
    "one hard object in ten": (0.855, lambda rng, size: 0.95 * (rng.random(size) < 0.9)),
}
SESSION_CONCENTRATION = 4


def draw_session_rates(rng, object_rates, repeat_count, cell_count):
    """Return objects x repeats observed rates."""
    rates = np.repeat(object_rates[:, None], repeat_count, axis=1)
    alpha, beta = (np.maximum(SESSION_CONCENTRATION * share, 1e-9) for share in (rates, 1 - rates))
    return rng.binomial(cell_count, rng.beta(alpha, beta)) / cell_count


def simulate_studies(population, object_count, repeat_count, cell_count, study_count, seed=0):
    """Return the independent units' rates, as units x studies, and each study's true rate."""
    rng, (true_rate, draw_objects) = np.random.default_rng(seed), POPULATIONS[population]
    object_rates = draw_objects(rng, object_count * study_count)
    rates = draw_session_rates(rng, object_rates, repeat_count, cell_count)
    if object_count == 1:  # The interval is then about that object.
        return rates.T, object_rates
    return rates.mean(axis=1).reshape(object_count, study_count), np.full(study_count, true_rate)


def compute_coverage(low, high, true_values):
    return np.mean((low <= true_values + 1e-9) & (true_values <= high + 1e-9))
