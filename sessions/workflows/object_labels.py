"""Finds the class of a session's object among any model's labels."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from labrig.core.errors import InputError
from labrig.core.settings import parse_comma_list
from labrig.drivers.mock.scenes import get_framing
from labrig.sessions.storage.events import FitEvent
from labrig.sessions.storage.inputs import SCENE_GROUP, load_mock_scene
from labrig.sessions.storage.results import MAIN_RESULTS, load_results
from labrig.sessions.storage.store import SessionStore
from labrig.victims.base import Victim
from labrig.victims.labels import find_class, get_imagenet_labels, match_classes


class ObjectLabel(NamedTuple):
    class_index: int
    is_known: bool  # Otherwise it is the model's own most frequent prediction.


def parse_labels(labels: Any, object_count: int) -> Sequence[str | None]:
    names = [str(label) for label in parse_comma_list(() if labels is None else labels)]
    if names and len(names) != object_count:
        raise InputError(f"labels: there are {len(names)} for {object_count} objects. Give one for each, in order.")
    return names or [None] * object_count


def find_object_label(store: SessionStore, victim: Victim, given_label: str | None = None) -> ObjectLabel:
    """Try `given_label`, the session's true label, the mock scene's and the object's name, in that order."""
    if given_label is not None:
        return ObjectLabel(find_class(given_label, victim.labels, "labels"), True)
    known_labels = [result.true_name for result in load_results(store).get(MAIN_RESULTS, [])[:1] if result.true_name]
    if SCENE_GROUP in store.metadata.inputs and (index := get_framing(load_mock_scene(store)).label) is not None:
        known_labels.append(get_imagenet_labels()[index])
    for label in known_labels:
        if label in victim.labels:
            return ObjectLabel(victim.labels.index(label), True)
        if matches := match_classes([label], victim.labels):
            return ObjectLabel(matches[0], True)
    if not store.metadata.subject.isdecimal():
        with suppress(InputError):
            return ObjectLabel(find_class(store.metadata.subject, victim.labels), True)
    grey_paths = {fit.pose: fit.grey for fit in store.index.get_events(FitEvent)}.values()
    predictions = victim.predict_images(np.stack([store.load_image(path) for path in grey_paths]))
    counts = Counter(prediction.label for prediction in predictions if prediction.label != victim.background_label)
    return ObjectLabel(max(counts, key=counts.__getitem__, default=0), not counts)
