"""Estimates the noise-free difference between two scenes from independent captures of each.

The differences between captures of one scene are samples of the noise, with whatever spectrum and spatial variation it
has, so no model of the camera is needed. Arrays are K x 3 x H x W, in grey levels, unless a docstring says otherwise.
"""

from itertools import product

import cv2
import numpy as np

MIN_CAPTURE_COUNT = 2
BLOCK_SIZE = 8
BAND_EDGES = (0.5, 1.5, 2.5, 3.7, 5, 6.5)  # Radial frequencies, in DCT indices.
WINDOW_COEFFICIENT_COUNT = 40  # The effective number of coefficients in a local estimate of power.
DETECTION_SIGMAS = 3.5  # A band's mean power is signal if it exceeds the noise's by this many standard errors.
PEAK_POWER_RATIO = 2  # Local power is signal if it exceeds this multiple of the noise's maximum over the image.
CORRELATED_NOISE_SIGMAS = 3
GRAM_TOLERANCE = 1e-5
EPSILON = 1e-12


def _create_helmert_matrix(size: int) -> np.ndarray:
    """Return size - 1 orthonormal rows, each of which sums to zero."""
    rows = np.tri(size - 1, size) - np.eye(size - 1, size, 1) * np.arange(1, size)[:, None]
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


OPPONENT_MATRIX = np.vstack([np.full(3, 3**-0.5, np.float32), _create_helmert_matrix(3)[:, [0, 2, 1]]])
_DCT_MATRIX = cv2.dct(np.eye(BLOCK_SIZE, dtype=np.float32), flags=cv2.DCT_ROWS).T
BLOCK_DCT_MATRIX = np.kron(_DCT_MATRIX, _DCT_MATRIX)
_BAND_INDICES = np.digitize(np.hypot(*np.divmod(np.arange(BLOCK_SIZE**2), BLOCK_SIZE)), BAND_EDGES)
BANDS = [np.flatnonzero(index == _BAND_INDICES) for index in range(len(BAND_EDGES) + 1)]


def denoise_difference(frames: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return mean(frames) - mean(references), 3 x H x W, scaled to the local power of its noise-free part.

    The filter preserves power, where a Wiener filter would minimise the error and so understate a faint difference.
    """
    if min(len(frames), len(references)) < MIN_CAPTURE_COUNT:
        raise ValueError(
            f"frames has {len(frames)} captures and references has {len(references)}. "
            f"Each needs at least {MIN_CAPTURE_COUNT}."
        )
    height, width = frames.shape[2:]
    frames, references = _pad_to_blocks(frames), _pad_to_blocks(references)
    reference = references.mean(axis=0)
    noise = [np.tensordot(_create_helmert_matrix(len(captures)), captures, 1) for captures in (frames, references)]
    samples = np.concatenate([[frames.mean(axis=0) - reference], *noise])
    # The difference's noise power is the sum of the noise samples' powers with these weights.
    weights = np.array([*[1 / (n * (n - 1))] * (n - 1) for n in (len(frames), len(references))], np.float32)

    # Flicker scales the frame, a rolling shutter's bands scale each strip of rows, and vibration shifts the frame.
    level = reference / 255
    gain_basis, shift_basis = np.stack([level, level**2]), np.stack(np.gradient(level, axis=(1, 2)))
    strip_count = 3 * reference.shape[1] // BLOCK_SIZE
    for basis, group_count in ((gain_basis, 1), (gain_basis, strip_count), (shift_basis, 1)):
        samples = _remove_correlated_noise(samples, weights, basis, group_count)

    spectra = _transform_blocks(samples)
    for channel, band in product(range(3), BANDS):
        powers = np.square(spectra[:, channel, band]).mean(axis=1)
        spectra[0, channel, band] *= _compute_band_gain(powers, weights, len(band))
    return _invert_blocks(spectra[0])[:, :height, :width]


def _remove_correlated_noise(
    samples: np.ndarray, weights: np.ndarray, basis: np.ndarray, group_count: int
) -> np.ndarray:
    """Subtract the least-squares fit of `basis` to each of `group_count` contiguous parts of each sample.

    `samples[0]` is the difference. Its fit is removed only up to a multiple of the noise samples' fits, which have too
    few degrees of freedom for their power to be subtracted.
    """
    grouped_samples, grouped_basis = (x.reshape(len(x), group_count, -1).swapaxes(0, 1) for x in (samples, basis))
    gram = (grouped_basis @ grouped_basis.mT).astype(np.float64)
    coefficients = grouped_samples @ grouped_basis.mT @ np.linalg.pinv(gram, GRAM_TOLERANCE, hermitian=True)
    powers = (coefficients @ gram * coefficients).sum(axis=(0, 2))
    coefficients[:, 0] *= min(1, CORRELATED_NOISE_SIGMAS**2 * (weights @ powers[1:]) / (powers[0] + EPSILON))
    return (grouped_samples - coefficients.astype(np.float32) @ grouped_basis).swapaxes(0, 1).reshape(samples.shape)


def _compute_band_gain(powers: np.ndarray, weights: np.ndarray, coefficient_count: int) -> np.ndarray:
    """Return each block's gain. `powers` is K x rows x columns: the difference's power, then each noise sample's."""
    sigma = np.sqrt(WINDOW_COEFFICIENT_COUNT / coefficient_count / (4 * np.pi))
    local_powers = np.stack([cv2.GaussianBlur(power, (0, 0), sigma, borderType=cv2.BORDER_REFLECT) for power in powers])
    noise_power = np.tensordot(weights, local_powers[1:], 1)
    excess_power = local_powers[0] - noise_power

    # A signal is detected by its peak or by its mean. Both thresholds come from the noise samples, so they allow for
    # heavy tails, such as those of JPEG's quantisation.
    peak_threshold = PEAK_POWER_RATIO * weights.sum() * local_powers[1:].max()
    signal_power = np.where(local_powers[0] > peak_threshold, excess_power, 0)
    block_variance = (weights.sum() ** 2 + np.square(weights).sum()) * powers[1:].var(axis=0, ddof=1).mean()
    mean_threshold = DETECTION_SIGMAS * np.sqrt(block_variance / excess_power.size)
    if (mean_excess := excess_power.mean()) > mean_threshold:
        shrinkage = 1 - (mean_threshold / mean_excess) ** 4  # Makes the estimate continuous at the threshold.
        signal_power = np.maximum(signal_power, _project_to_simplex(excess_power, shrinkage * mean_excess))
    return np.sqrt(signal_power / (np.maximum(excess_power, signal_power) + noise_power + EPSILON))


def _project_to_simplex(values: np.ndarray, mean: float) -> np.ndarray:
    """Return the nearest non-negative array with this mean. Clipping alone would turn noise into signal."""
    cumulative_sums = np.sort(values, axis=None)[::-1].cumsum(dtype=np.float64)
    offset = ((cumulative_sums - mean * values.size) / np.arange(1, values.size + 1)).max()
    return np.maximum(values - float(offset), 0)


def _pad_to_blocks(images: np.ndarray) -> np.ndarray:
    padding = [(0, -length % BLOCK_SIZE) for length in images.shape[2:]]
    return np.pad(images.astype(np.float32, copy=False), [(0, 0), (0, 0), *padding], mode="symmetric")


def _transform_blocks(images: np.ndarray) -> np.ndarray:
    """Return the block DCT in opponent colours, as K x 3 x BLOCK_SIZE² x rows x columns."""
    count, _, height, width = images.shape
    rows, columns = height // BLOCK_SIZE, width // BLOCK_SIZE
    blocks = (OPPONENT_MATRIX @ images.reshape(count, 3, -1)).reshape(count, 3, rows, BLOCK_SIZE, columns, BLOCK_SIZE)
    pixels = blocks.transpose(0, 1, 3, 5, 2, 4).reshape(count, 3, BLOCK_SIZE**2, -1)
    return (BLOCK_DCT_MATRIX @ pixels).reshape(count, 3, -1, rows, columns)


def _invert_blocks(coefficients: np.ndarray) -> np.ndarray:
    rows, columns = coefficients.shape[2:]
    pixels = BLOCK_DCT_MATRIX.T @ coefficients.reshape(3, BLOCK_SIZE**2, -1)
    blocks = pixels.reshape(3, BLOCK_SIZE, BLOCK_SIZE, rows, columns).transpose(0, 3, 1, 4, 2)
    return (OPPONENT_MATRIX.T @ blocks.reshape(3, -1)).reshape(3, rows * BLOCK_SIZE, columns * BLOCK_SIZE)
