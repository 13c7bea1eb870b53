"""Scores trials on a victim."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby

import numpy as np
import torch.nn.functional as F

from labrig.core.errors import InputError
from labrig.core.grouping import group_by
from labrig.runtime.tensors import crop_center, to_images, to_tensor
from labrig.runtime.validation import guard_plugin
from labrig.sessions.scoring.metrics import DECIMAL_PLACES, compute_image_metrics
from labrig.sessions.storage.records import Result, Trial
from labrig.sessions.storage.store import SessionStore
from labrig.victims.base import Prediction, Verdict, Victim
from labrig.victims.defences.registry import LoadedDefence
from labrig.victims.labels import find_class, get_class_name

CACHE_BATCH_SIZE = 32
TOPIC_HASH_LENGTH = 12


def score_trials(
    store: SessionStore, trials: Sequence[Trial], victim: Victim, defence: LoadedDefence | None = None
) -> list[Result]:
    predictions = {
        resize: _get_predictions(store, [*(trial.reference, trial.frame) for trial in group], victim, defence, resize)
        for resize, group in group_by(trials, lambda trial: trial.resize).items()
    }

    @cache
    def map_class(index: int | None, name: str) -> int | None:
        """Return the same class among this victim's labels, which may be a different set."""
        if index is None or (index < len(victim.labels) and name in ("", get_class_name(victim.labels, index))):
            return index
        with suppress(InputError):
            return find_class(name, victim.labels)
        return None

    results = []
    for trial, metrics in zip(trials, compute_image_metrics(store, trials), strict=True):
        clean_prediction, prediction = (predictions[trial.resize][path] for path in (trial.reference, trial.frame))
        target, true_label = map_class(trial.target, trial.target_name), map_class(trial.true_label, trial.true_name)
        with guard_plugin(victim.description):
            prediction = victim.match_prediction(prediction, clean_prediction, target)
            boxes, clean_boxes = victim.get_boxes(prediction), victim.get_boxes(clean_prediction)
            if trial.target is not None and target is None:
                verdict = Verdict(False, "unknown_target")
            elif trial.has_attack_failed(victim.name):
                verdict = Verdict(False, "attack_failed")
            else:
                verdict = Verdict(*victim.score_prediction(prediction, clean_prediction, target, true_label))
        results.append(
            Result(
                **vars(trial),
                **metrics,
                classifier=victim.name,
                defence=defence.name if defence else "",
                clean_label=clean_prediction.label,
                clean_name=get_class_name(victim.labels, clean_prediction.label),
                predicted=prediction.label,
                predicted_name=get_class_name(victim.labels, prediction.label),
                confidence=prediction.confidence,
                success=None if trial.evidence == "predicted" else bool(verdict.success) and not verdict.excluded,
                excluded=verdict.excluded,
                boxes=boxes,
                clean_boxes=clean_boxes,
            )
        )
    return results


def _get_predictions(
    store: SessionStore, paths: Sequence[str], victim: Victim, defence: LoadedDefence | None, resize: str
) -> dict[str, Prediction]:
    area_size = getattr(victim, "input_size", None) if resize == "area" else None

    def predict_paths(batch: list[str]) -> Iterator[Prediction]:
        for _, same_size_images in groupby(map(store.load_image, batch), np.shape):
            images = np.stack(list(same_size_images))
            images = defence.apply(images) if defence else images
            if area_size:
                images = _resize_by_area(images, area_size)
            for prediction in victim.predict_images(images):
                yield prediction._replace(confidence=round(prediction.confidence, DECIMAL_PLACES))

    topic = _get_cache_topic(victim, defence, area_size)
    values = store.get_or_compute(topic, {path: path for path in paths}, predict_paths, CACHE_BATCH_SIZE)
    return {path: Prediction(*values[path]) for path in paths}


def _get_cache_topic(victim: Victim, defence: LoadedDefence | None, area_size: int | None) -> str | None:
    """Return None, which disables the cache, if a change to the victim or the defence could not be detected."""
    if victim.fingerprint is None or (defence and not defence.is_built_in):
        return None
    topic = f"verdicts {victim.name} {victim.fingerprint[:TOPIC_HASH_LENGTH]}"
    if area_size:
        topic += " area"
    return f"{topic} {defence.name}" if defence else topic


def _resize_by_area(images: np.ndarray, size: int) -> np.ndarray:
    """Resize the central squares as SPAA's and CAPAA's code does, which differs from OpenCV's INTER_AREA."""
    return to_images(F.interpolate(crop_center(to_tensor(images)), (size, size), mode="area"))
