"""An object detector as a victim. The object under test is the central detection in the clean frame."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
lazy from torchvision.ops import box_iou

from labrig.runtime.backend import Backend
from labrig.runtime.validation import validate_tensor
from labrig.victims.base import Prediction, Verdict, Victim
from labrig.victims.boxes import Box
from labrig.victims.classifier import NetworkVictim, Precision
from labrig.victims.labels import get_class_name
from labrig.victims.names import VictimName

BACKGROUND_NAME = "no object"
CENTRAL_BOX = (0.2, 0.2, 0.8, 0.8)  # Where the bench's framing puts the object.
MIN_CENTRAL_IOU = 0.05
MIN_MATCH_IOU = 0.5
MIN_STORED_SCORE, MAX_STORED_BOX_COUNT = 0.05, 30
BOX_DECIMAL_PLACES = 4
# An attack's logits count each candidate above this IoU in full. It allows for the attack's own random shifts.
MIN_ATTACKED_IOU = 0.4
DISJOINT_PENALTY = 20.0  # In logits, for a candidate that does not overlap the object. It falls linearly with IoU.
MAX_SCORE = 1 - 1e-6


class Detections(NamedTuple):
    """One frame's final output. Boxes are left, top, right and bottom, as fractions of the frame."""

    boxes: Tensor
    labels: Tensor
    scores: Tensor


class Candidates(NamedTuple):
    """One frame's K boxes before any threshold or suppression, and K x classes differentiable log-odds."""

    boxes: Tensor
    log_odds: Tensor


class Detector(NetworkVictim):
    """A subclass defines `load_network`, `detect_objects` and `compute_candidates`.

    Attacks see it as a classifier of the object, with one more class, `no object`, whose logit is the threshold's.
    """

    background_label: int

    def __init__(self, name: VictimName, backend: Backend) -> None:
        super().__init__(name, backend)
        self.labels = (*self.get_class_names(), BACKGROUND_NAME)
        self.background_label = len(self.labels) - 1
        self._object_boxes = torch.tensor([CENTRAL_BOX], device=backend.device)

    def get_class_names(self) -> Sequence[str]:
        raise NotImplementedError

    def detect_objects(self, frames: Tensor, min_score: float) -> Sequence[Detections]:
        """Return the detections as the model's own post-processing gives them."""
        raise NotImplementedError

    def compute_candidates(self, frames: Tensor, precision: Precision) -> Sequence[Candidates]:
        raise NotImplementedError

    def compute_logits(self, frames: Tensor) -> Tensor:
        """Attacks get full precision too: in int8, DETR's gradient does not predict the change in its scores."""
        return self._pool_candidates(self.compute_candidates(frames, "exact"))

    def compute_plain_logits(self, frames: Tensor) -> Tensor:
        return self._pool_candidates(self.compute_candidates(frames, "plain"))

    def focus_on_object(self, clean_frames: Sequence[Tensor]) -> Self:
        with torch.no_grad():
            predictions = [*self.predict_frames(frame) for frame in clean_frames]
        boxes = [box[:4] for prediction in predictions for box in self.get_boxes(prediction) if box.is_object]
        focused = copy.copy(self)
        focused._object_boxes = torch.tensor(boxes or [CENTRAL_BOX], device=self.backend.device)
        return focused

    def predict(self, frames: Tensor) -> Sequence[Prediction]:
        predictions = []
        for detections in self.detect_objects(frames, min(MIN_STORED_SCORE, self.options.score_threshold)):
            boxes = self._create_boxes(detections)
            centralities = {
                box: box.score * iou
                for box, iou in zip(boxes, _compute_ious(boxes, CENTRAL_BOX), strict=True)
                if self._is_detected(box) and iou >= MIN_CENTRAL_IOU
            }
            central_box = max(centralities, key=centralities.__getitem__, default=None)
            predictions.append(self._create_prediction(boxes, central_box, boxes))
        return predictions

    def match_prediction(self, prediction: Prediction, clean_prediction: Prediction, target: int | None) -> Prediction:
        clean_box = next((box for box in self.get_boxes(clean_prediction) if box.is_object), None)
        if clean_box is None:
            return prediction
        boxes = [Box(*values) for values in prediction.details]
        ious = _compute_ious(boxes, clean_box[:4])
        matches = [box for box, iou in zip(boxes, ious, strict=True) if iou >= MIN_MATCH_IOU]
        # The object takes the target's class only if no other class has a higher score on it.
        return self._create_prediction(boxes, next(filter(self._is_detected, matches), None), matches)

    def score_prediction(
        self, prediction: Prediction, clean_prediction: Prediction, target: int | None, true_label: int | None
    ) -> Verdict:
        if clean_prediction.label == self.background_label:
            return Verdict(False, "misread")
        goal_label = self.background_label if target is None else target
        matched_prediction = self.match_prediction(prediction, clean_prediction, target)
        return super().score_prediction(matched_prediction, clean_prediction, goal_label, true_label)

    def get_boxes(self, prediction: Prediction) -> tuple[Box, ...]:
        return tuple(filter(self._is_detected, (Box(*values) for values in prediction.details)))

    def describe_image(self, image: np.ndarray) -> str:
        return Victim.describe_image(self, image)

    def _is_detected(self, box: Box) -> bool:
        return box.score >= self.options.score_threshold

    def _create_boxes(self, detections: Detections) -> list[Box]:
        """Return the boxes by falling score."""
        validate_tensor(detections.boxes, [len(detections.scores), 4], self.description)
        order = detections.scores.argsort(descending=True)[:MAX_STORED_BOX_COUNT]
        values = torch.cat([detections.boxes.clamp(0, 1), detections.scores[:, None]], dim=1)[order].cpu().double()
        rows = zip(values.round(decimals=BOX_DECIMAL_PLACES).tolist(), detections.labels[order].tolist(), strict=True)
        return [
            Box(left, top, right, bottom, label, get_class_name(self.labels, label), score)
            for (left, top, right, bottom, score), label in rows
        ]

    def _create_prediction(self, boxes: list[Box], object_box: Box | None, nearby_boxes: list[Box]) -> Prediction:
        """Without an `object_box`, the confidence is one minus the best score among `nearby_boxes`."""
        details = [box._replace(is_object=box is object_box) for box in boxes]
        if object_box:
            return Prediction(object_box.label, object_box.score, details)
        best_score = max((box.score for box in nearby_boxes if not self._is_detected(box)), default=0.0)
        return Prediction(self.background_label, round(1 - best_score, BOX_DECIMAL_PLACES), details)

    def _pool_candidates(self, candidates: Sequence[Candidates]) -> Tensor:
        threshold_log_odds = math.log(self.options.score_threshold / (1 - self.options.score_threshold))
        rows = []
        for boxes, log_odds in candidates:
            ious = box_iou(boxes.detach().clamp(0, 1), self._object_boxes).nan_to_num().amax(dim=1, keepdim=True)
            penalized = log_odds - DISJOINT_PENALTY * (1 - ious / MIN_ATTACKED_IOU).clamp(min=0)
            # The value is the best candidate's. The gradient also reaches those that would take its place.
            smooth_maximum = penalized.logsumexp(dim=0)
            rows.append(smooth_maximum + (penalized.amax(dim=0) - smooth_maximum).detach())
        return F.pad(torch.stack(rows), (0, 1), value=threshold_log_odds).log_softmax(dim=1)


def convert_softmax_logits(logits: Tensor) -> Tensor:
    """Return each class's log-odds against all the others."""
    log_probabilities = logits.log_softmax(dim=-1)
    top_class = F.one_hot(logits.argmax(dim=-1), logits.shape[-1]).bool()
    # 1 - p loses its precision, and its gradient, only for the top class. There it is the sum of the others.
    top_complement = log_probabilities.masked_fill(top_class, -torch.inf).logsumexp(dim=-1, keepdim=True)
    complements = torch.log1p(-log_probabilities.exp().masked_fill(top_class, 0))
    return log_probabilities - torch.where(top_class, top_complement, complements)


def _compute_ious(boxes: Sequence[Box], other: Sequence[float]) -> list[float]:
    corners = torch.tensor([box[:4] for box in boxes]).reshape(-1, 4)
    return box_iou(corners, torch.tensor([other])).nan_to_num()[:, 0].tolist()
