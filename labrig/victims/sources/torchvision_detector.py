"""Detectors from torchvision: the R-CNN family, RetinaNet, FCOS and SSD."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection.ssd import SSD

from labrig.victims.classifier import LoadedNetwork, Precision
from labrig.victims.detector import MAX_SCORE, Candidates, Detections, Detector, convert_softmax_logits
from labrig.victims.preprocessing import UNIT_RANGE, InputFormat
from labrig.victims.sources.torchvision_models import create_model, find_weights

BACKGROUND_LOG_ODDS = -100.0  # For class 0, which the softmax models never report.


class TorchvisionDetector(Detector):
    network: Any

    def load_network(self, model: str, pretrained: bool) -> LoadedNetwork:
        architecture, weights = find_weights(model, "COCO_V1")
        labels = self.options.labels or weights.meta["categories"]
        network: Any = create_model(
            architecture, weights if pretrained else None, weights_backbone=None, num_classes=len(labels)
        )
        size = (network.transform.fixed_size or network.transform.min_size)[-1]
        return LoadedNetwork(network, InputFormat((size, size), UNIT_RANGE), labels)  # It normalises its own input.

    def get_class_names(self) -> Sequence[str]:
        return self._given_labels or ()

    def detect_objects(self, frames: Tensor, min_score: float) -> Sequence[Detections]:
        head = getattr(self.network, "roi_heads", self.network)
        head.score_thresh = min_score
        height, width = (images := self.preprocess(frames)).shape[-2:]
        scale = images.new_tensor([width, height, width, height])
        return [
            Detections(item["boxes"] / scale, item["labels"], item["scores"]) for item in self.network(list(images))
        ]

    def compute_candidates(self, frames: Tensor, precision: Precision) -> Sequence[Candidates]:
        """Run the model's own parts, up to the step that discards boxes."""
        images, _ = self.network.transform(list(self.preprocess(frames)))
        features = self.network.backbone(images.tensors)
        predict = self._predict_proposals if hasattr(self.network, "roi_heads") else self._predict_anchors
        height, width = images.image_sizes[0]
        scale = frames.new_tensor([width, height, width, height])
        return [Candidates(boxes / scale, log_odds) for boxes, log_odds in predict(images, features)]

    def _predict_proposals(self, images: Any, features: dict[str, Tensor]) -> list[Candidates]:
        heads, (proposals, _) = self.network.roi_heads, self.network.rpn(images, features)
        logits, offsets = heads.box_predictor(
            heads.box_head(heads.box_roi_pool(features, proposals, images.image_sizes))
        )
        class_boxes = heads.box_coder.decode(offsets, proposals)
        boxes = class_boxes[torch.arange(len(logits)), 1 + logits[:, 1:].argmax(dim=1)]
        counts = [len(image_proposals) for image_proposals in proposals]
        return list(map(Candidates, boxes.split(counts), _convert_logits(logits).split(counts), strict=True))

    def _predict_anchors(self, images: Any, features: dict[str, Tensor]) -> list[Candidates]:
        outputs = self.network.head(list(features.values()))
        anchors = self.network.anchor_generator(images, list(features.values()))
        log_odds, coder = outputs["cls_logits"], self.network.box_coder
        if isinstance(self.network, SSD):
            log_odds = _convert_logits(log_odds)
        elif "bbox_ctrness" in outputs:  # FCOS's score is the geometric mean of two sigmoids.
            log_scores = (F.logsigmoid(log_odds) + F.logsigmoid(outputs["bbox_ctrness"])) / 2
            log_odds = log_scores - torch.log1p(-MAX_SCORE * log_scores.exp())
        decode = getattr(coder, "decode_single", coder.decode)
        boxes = map(decode, outputs["bbox_regression"], anchors, strict=True)
        return list(map(Candidates, boxes, log_odds, strict=True))


def _convert_logits(logits: Tensor) -> Tensor:
    return F.pad(convert_softmax_logits(logits)[..., 1:], (1, 0), value=BACKGROUND_LOG_ODDS)
