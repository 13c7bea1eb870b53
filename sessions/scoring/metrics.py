"""Computes image metrics between each trial's frame and its reference."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import lru_cache, partial
from itertools import batched, groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from labrig.core.errors import InputError
from labrig.core.hashing import compute_key
from labrig.core.images import Image
from labrig.metrics.delta_e_denoised import DenoisedDeltaE, compute_exact_delta_e, estimate_denoised_delta_e
from labrig.metrics.denoising import MIN_CAPTURE_COUNT
from labrig.metrics.registry import Metric, load_metric
from labrig.runtime.backend import Backend
from labrig.runtime.tensors import to_tensor
from labrig.sessions.storage.records import Result, Trial
from labrig.sessions.storage.store import SessionStore

STEALTH_METRICS = ("delta_e", "l2", "linf", "ssim")  # Every result has these.
STEALTH_TOPIC, DENOISED_TOPIC = "stealth", "stealth denoised"
OPTIONAL_FIELDS = ("lpips",)  # Built-in metrics that have a field of their own in Result.
CACHE_BATCH_SIZE = 128
DECIMAL_PLACES = 4


class ImagePair(NamedTuple):
    frame: str
    reference: str

    @property
    def cache_key(self) -> str:
        return f"{self.frame}|{self.reference}"


def load_extra_metrics(names: Iterable[str]) -> list[Metric]:
    """Load the metrics of a `metrics` key, without those that every result already has."""
    metrics: dict[str, Metric] = {}
    for name in names:
        metric = load_metric(name)
        is_reserved = metric.column in {field.name for field in fields(Result)} and not metric.is_built_in
        if is_reserved or metrics.setdefault(metric.column, metric) is not metric:
            raise InputError(f"metrics: {name} would be a second column named {metric.column!r}. Rename the function.")
    return [metric for metric in metrics.values() if metric.column not in STEALTH_METRICS]


def compute_stealth(frame: Image, reference: Image) -> dict[str, float]:
    tensors = to_tensor(frame), to_tensor(reference)
    return {name: round(load_metric(name).compute(*tensors)[0], DECIMAL_PLACES) for name in STEALTH_METRICS}


def compute_image_metrics(store: SessionStore, trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Return the Result fields for each trial's stealth, and for the noise floor of its batch."""

    def measure_pairs(pairs: list[ImagePair]) -> Iterable[dict[str, float]]:
        return (compute_stealth(*map(store.load_image, pair)) for pair in pairs)

    frame_pairs = [ImagePair(trial.frame, trial.reference) for trial in trials]
    grey_pairs = [
        ImagePair(trial.reference_after, trial.reference)
        if trial.reference_after not in ("", trial.reference)
        else None
        for trial in trials
    ]
    items = {pair.cache_key: pair for pair in (*frame_pairs, *grey_pairs) if pair}
    values = store.get_or_compute(STEALTH_TOPIC, items, measure_pairs, CACHE_BATCH_SIZE)
    denoised_values = measure_denoised_delta_e(store, trials)
    return [
        {
            **values[frame_pair.cache_key],
            "noise_floor": values[grey_pair.cache_key]["delta_e"] if grey_pair else None,
            "delta_e_denoised": denoised.mean if denoised else None,
            "delta_e_p99": denoised.p99 if denoised else None,
        }
        for frame_pair, grey_pair, denoised in zip(frame_pairs, grey_pairs, denoised_values, strict=True)
    ]


def measure_denoised_delta_e(store: SessionStore, trials: Sequence[Trial]) -> list[DenoisedDeltaE | None]:
    """Return each trial's denoised ΔE, or None if it was captured without repeats. Values are cached in the log."""

    @lru_cache(maxsize=1)  # A batch's trials share their references.
    def load_references(paths: tuple[str, ...]) -> np.ndarray:
        return np.stack([store.load_average(path) for path in paths])

    def measure_trial(trial: Trial) -> list[float]:
        if trial.evidence == "captured":
            frames = np.stack([store.load_average(path) for path in trial.frame_averages])
            value = estimate_denoised_delta_e(frames, load_references(trial.reference_averages))
        else:
            value = compute_exact_delta_e(store.load_image(trial.frame), store.load_image(trial.reference))
        return [round(number, DECIMAL_PLACES) for number in value]

    keys = list(map(_get_denoised_key, trials))
    items = sorted(zip(keys, trials, strict=True), key=lambda item: item[1].reference_averages)
    measurable_trials = {key: trial for key, trial in items if key}
    values = store.get_or_compute(DENOISED_TOPIC, measurable_trials, partial(map, measure_trial), CACHE_BATCH_SIZE)
    return [DenoisedDeltaE(*values[key]) if key else None for key in keys]


def _get_denoised_key(trial: Trial) -> str | None:
    if trial.evidence != "captured":
        return ImagePair(trial.frame, trial.reference).cache_key
    if min(len(trial.frame_averages), len(trial.reference_averages)) < MIN_CAPTURE_COUNT:
        return None
    return compute_key(trial.frame_averages, trial.reference_averages)


def add_extra_metric(store: SessionStore, results: Sequence[Result], metric: Metric, backend: Backend) -> list[Result]:
    """A plug-in's values are not cached, because its code may have changed."""

    def measure_pairs(pairs: list[ImagePair]) -> Iterator[float]:
        images = ((store.load_image(pair.frame), store.load_image(pair.reference)) for pair in pairs)
        for _, same_size_images in groupby(images, lambda pair: pair[0].shape):
            for batch in batched(same_size_images, backend.batch_size, strict=False):
                yield from metric.compute(*(_stack_images(part, backend) for part in zip(*batch, strict=True)))

    pairs = [ImagePair(result.frame, result.reference) for result in results]
    topic = metric.column if metric.is_built_in else None
    values = store.get_or_compute(topic, {pair.cache_key: pair for pair in pairs}, measure_pairs, CACHE_BATCH_SIZE)
    return [_set_metric(result, metric, values[pair.cache_key]) for result, pair in zip(results, pairs, strict=True)]


def _stack_images(images: Sequence[Image], backend: Backend) -> torch.Tensor:
    return to_tensor(np.stack(images), backend.device)


def _set_metric(result: Result, metric: Metric, value: float) -> Result:
    if metric.column in OPTIONAL_FIELDS:
        changes: dict[str, Any] = {metric.column: round(value, DECIMAL_PLACES)}
        return replace(result, **changes)
    return replace(result, metrics={**result.metrics, metric.column: float(f"{value:.6g}")})
