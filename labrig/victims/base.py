"""The interface of a model under test."""

import hashlib
import inspect
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from labrig.core.errors import PluginError
from labrig.core.hashing import compute_key
from labrig.runtime.backend import Backend
from labrig.runtime.optimization import seed_global_generator
from labrig.runtime.tensors import crop_center, to_tensor
from labrig.runtime.validation import guard_plugin, validate_tensor
from labrig.victims.boxes import Box
from labrig.victims.labels import get_class_name
from labrig.victims.names import VictimName
from labrig.victims.probes import create_probe_frames

DESCRIBED_CLASS_COUNT = 3
MIN_REMAINING_PROBABILITY = 1e-6


class Prediction(NamedTuple):
    """A victim's output for one frame. Sessions store it as a list, so the order of the fields may not change."""

    label: int
    confidence: float
    details: Any = None  # Any JSON value that `score_prediction` needs.


class Verdict(NamedTuple):
    success: bool
    excluded: str = ""  # Why the cell does not count: `misread`, `already_target`, `unknown_target`, `attack_failed`.


class Victim:
    """A model that is scored. A subclass sets `labels` and defines `predict`."""

    labels: Sequence[str]  # For each class, its synonyms joined by commas.
    example_model: ClassVar[str] = ""  # For a registered source, a small model that `SOURCE:MODEL` can name.
    background_label: int | None = None  # For a detector, the label that means "no object".
    assumptions: Sequence[str] = ()  # What labrig had to assume to load the model. Sessions show each as a note.

    def __init__(self, name: VictimName, backend: Backend) -> None:
        self.name = name.text
        self.backend = backend

    @classmethod
    def select_class(cls, name: VictimName) -> type[Victim]:
        """Return the class that loads `name`, for a source that has several kinds of model."""
        return cls

    @property
    def description(self) -> str:
        return f"The victim {self.name!r}"

    @property
    def weights_hash(self) -> str | None:
        """Identifies the model's weights. Predictions are cached only if it is not None."""
        return None

    @cached_property
    def fingerprint(self) -> str | None:
        """The cache key of whatever the model computes. It covers weights, labels, code and preprocessing."""
        if self.weights_hash is None:
            return None
        source_hashes = _hash_source_files(self.get_code_objects())
        return compute_key(self.weights_hash, list(self.labels), source_hashes, self.probe_output)

    @cached_property
    def probe_output(self) -> list[float]:
        """The model's output on a fixed frame. Beyond rounding errors, it changes only if the model does."""
        with torch.no_grad(), seed_global_generator(0, self.backend.device), self.backend.disable_tf32():
            return self._compute_probe_output(create_probe_frames(1, self.backend.device))

    def get_code_objects(self) -> Iterable[Any]:
        """Return the classes and functions whose source files `fingerprint` covers."""
        return type(self).__mro__

    def _compute_probe_output(self, frames: Tensor) -> list[float]:
        (prediction,) = self.predict_frames(frames)
        return [prediction.label, prediction.confidence]

    def predict(self, frames: Tensor) -> Sequence[Prediction]:
        """Return one prediction a frame. `frames` is N x 3 x S x S, from 0 to 1, on `backend.device`."""
        raise NotImplementedError

    def focus_on_object(self, clean_frames: Sequence[Tensor]) -> Self:
        """Return the victim that attacks get. A detector's logits then describe the object in `clean_frames`."""
        return self

    def match_prediction(self, prediction: Prediction, clean_prediction: Prediction, target: int | None) -> Prediction:
        """Return what `prediction` says of the object in `clean_prediction`. A detector matches their boxes."""
        return prediction

    def get_boxes(self, prediction: Prediction) -> tuple[Box, ...]:
        return ()

    def score_prediction(
        self, prediction: Prediction, clean_prediction: Prediction, target: int | None, true_label: int | None
    ) -> Verdict:
        """Decide whether an attack succeeded. `target` is None if it is untargeted, and `true_label` if unknown."""
        if clean_prediction.label == target:
            return Verdict(False, "already_target")
        if true_label not in (None, clean_prediction.label):
            return Verdict(False, "misread")
        return Verdict(prediction.label != clean_prediction.label if target is None else prediction.label == target)

    @torch.no_grad()
    def predict_images(self, images: np.ndarray) -> list[Prediction]:
        """Predict in batches on the central squares of 8-bit images."""
        predictions = []
        for start in range(0, len(images), self.backend.batch_size):
            frames = crop_center(to_tensor(images[start : start + self.backend.batch_size], self.backend.device))
            predictions += self.predict_frames(frames)
        return predictions

    def predict_frames(self, frames: Tensor) -> list[Prediction]:
        """Call `predict`, and validate its output."""
        with guard_plugin(self.description):
            outputs = [Prediction(*output) for output in self.predict(frames)]
            predictions = [Prediction(int(label), float(confidence), details) for label, confidence, details in outputs]
        if len(predictions) != len(frames):
            raise PluginError(f"{self.description} returned {len(predictions)} predictions for {len(frames)} frames.")
        for label, confidence, _ in predictions:
            if not (0 <= label < len(self.labels) and 0 <= confidence <= 1):
                raise PluginError(
                    f"{self.description} returned label {label} with confidence {confidence}. "
                    f"Return a label from 0 to {len(self.labels) - 1} and a confidence from 0 to 1."
                )
        return predictions

    def query_logits(self, frames: Tensor) -> Tensor:
        """Return validated logits. Here they come from `predict`: the other classes share what its label leaves."""
        other_count = max(1, len(self.labels) - 1)
        logits = frames.new_zeros(len(frames), len(self.labels))
        for row, (label, confidence, _) in zip(logits, self.predict_frames(frames), strict=True):
            odds = other_count * confidence / max(1 - confidence, MIN_REMAINING_PROBABILITY)
            row[label] = math.log(max(odds, 1 + MIN_REMAINING_PROBABILITY))
        return logits

    def describe_image(self, image: np.ndarray) -> str:
        (prediction,) = self.predict_images(image[None])
        return f"{self.name}: {get_class_name(self.labels, prediction.label)} {prediction.confidence:.0%}"


class DifferentiableVictim(Victim):
    """A model that gradient attacks can use. A subclass sets `labels` and defines `compute_logits`."""

    input_size: int = 224  # Augmentations resample frames to this size, so that the victim need not resize again.
    _has_invalid_logits: Tensor | bool = False

    def __call__(self, frames: Tensor) -> Tensor:
        """Return differentiable logits for the central squares of `frames`. Invalid ones raise a PluginError."""
        if frames.ndim != 4 or frames.shape[1] != 3:  # This is the caller's fault, so it is not a PluginError.
            raise ValueError(f"a victim takes frames of shape N x 3 x H x W, not {tuple(frames.shape)}")
        with guard_plugin(self.description):
            logits = self.compute_logits(crop_center(frames))
        expected_shape = (len(frames), len(self.labels))
        if not isinstance(logits, Tensor) or logits.shape != expected_shape:
            validate_tensor(logits, expected_shape, self.description)
        is_invalid = frames.isfinite().all() & ~logits.isfinite().all()
        self._has_invalid_logits = is_invalid | self._has_invalid_logits
        if logits.device.type == "cpu":  # On a GPU the test would synchronise, so it runs once the attack has ended.
            self.require_valid_logits()
        return logits

    def require_valid_logits(self) -> None:
        """Raise a PluginError if any call since the last test gave non-finite logits for finite frames."""
        has_invalid_logits, self._has_invalid_logits = bool(self._has_invalid_logits), False
        if has_invalid_logits:
            raise PluginError(f"{self.description} returned NaN or infinity during an attack. Return finite logits.")

    def compute_logits(self, frames: Tensor) -> Tensor:
        """Return N x len(labels) logits. `frames` is N x 3 x S x S, from 0 to 1."""
        raise NotImplementedError

    def compute_exact_logits(self, frames: Tensor) -> Tensor:
        """Return the logits that are scored. Override this if `compute_logits` trades precision for speed."""
        return self.compute_logits(frames)

    def compute_plain_logits(self, frames: Tensor) -> Tensor:
        """Return the logits of the model as it was loaded, without speed-ups."""
        return self.compute_exact_logits(frames)

    def compute_traceable_logits(self, frames: Tensor) -> Tensor:
        """Return the same logits from torch operations alone, which a straight-through estimate intercepts."""
        return self.compute_plain_logits(frames)

    def compute_margin(self, logits: Tensor, classes: Tensor, signs: Tensor) -> Tensor:
        """Return how far each row is past the decision boundary. A sign of 1 raises its class, and -1 lowers it."""
        other_logits = logits.scatter(1, classes[:, None], -torch.inf)
        return signs * (logits.gather(1, classes[:, None])[:, 0] - other_logits.amax(dim=1))

    def predict(self, frames: Tensor) -> Sequence[Prediction]:
        confidences, labels = self._compute_probabilities(frames).max(dim=1)
        return list(map(Prediction, labels.tolist(), confidences.tolist(), strict=True))

    @torch.no_grad()
    def predict_probabilities(self, images: np.ndarray) -> np.ndarray:
        """Return N x len(labels) probabilities for 8-bit images."""
        batches = np.split(images, range(self.backend.batch_size, len(images), self.backend.batch_size))
        frames = (crop_center(to_tensor(batch, self.backend.device)) for batch in batches)
        return torch.cat([self._compute_probabilities(batch) for batch in frames]).cpu().numpy()

    def describe_image(self, image: np.ndarray) -> str:
        (probabilities,) = self.predict_probabilities(image[None])
        top_classes = np.argsort(-probabilities)[:DESCRIBED_CLASS_COUNT]
        return f"{self.name}: " + ", ".join(
            f"{get_class_name(self.labels, i)} {probabilities[i]:.0%}" for i in top_classes
        )

    def query_logits(self, frames: Tensor) -> Tensor:
        with guard_plugin(self.description):
            logits = self.compute_exact_logits(frames)
        return validate_tensor(logits, [len(frames), len(self.labels)], self.description)

    def _compute_probabilities(self, frames: Tensor) -> Tensor:
        return self.query_logits(frames).softmax(dim=1)

    def _compute_probe_output(self, frames: Tensor) -> list[float]:
        return self.query_logits(frames)[0].tolist()


def _hash_source_files(code_objects: Iterable[Any]) -> list[str]:
    hashes = set()
    for code_object in set(code_objects):
        with suppress(TypeError, OSError):  # Built-in classes and those of an interactive session have no file.
            hashes.add(hashlib.sha256(Path(inspect.getfile(code_object)).read_bytes()).hexdigest())
    return sorted(hashes)
