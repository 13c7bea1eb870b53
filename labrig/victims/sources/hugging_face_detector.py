"""Detectors from Hugging Face transformers that predict a fixed set of boxes, as DETR does."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
lazy from torchvision.ops import box_convert

from labrig.core.errors import InputError
from labrig.runtime.backend import Backend
from labrig.victims.classifier import LoadedNetwork, Precision
from labrig.victims.detector import Candidates, Detections, Detector, convert_softmax_logits
from labrig.victims.names import VictimName
from labrig.victims.sources.hugging_face import get_labels, load_model_and_processor, measure_input_format

BOX_VALUE_COUNT = 4
BOX_SCALE = 10.0  # Brings the boxes to the logits' range, so that the check of each speed-up covers them too.


class HuggingFaceDetector(Detector):
    network: Any

    def __init__(self, name: VictimName, backend: Backend) -> None:
        super().__init__(name, backend)
        self._tensor_network = _CandidateAdapter(self.network).eval()

    def load_network(self, model: str, pretrained: bool) -> LoadedNetwork:
        network, self._processor = load_model_and_processor("AutoModelForObjectDetection", model, pretrained)
        return LoadedNetwork(network, measure_input_format(self._processor), get_labels(network))

    def get_class_names(self) -> Sequence[str]:
        class_count = self.network.config.num_labels
        if not self._given_labels or len(self._given_labels) != class_count:
            raise InputError(
                f"its configuration has {class_count} classes, and its weights or label file have another count. Save "
                "the fine-tuned model with save_pretrained, and name its directory."
            )
        return self._given_labels

    def detect_objects(self, frames: Tensor, min_score: float) -> Sequence[Detections]:
        logits, boxes = self._predict_queries(frames, "exact")
        outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
        results = self._processor.post_process_object_detection(outputs, threshold=min_score)
        return [Detections(result["boxes"], result["labels"], result["scores"]) for result in results]

    def compute_candidates(self, frames: Tensor, precision: Precision) -> Sequence[Candidates]:
        logits, boxes = self._predict_queries(frames, precision)
        # DETR and YOLOS have a softmax with a last class for no object. Their successors have a sigmoid a class.
        has_softmax = logits.shape[-1] > self.background_label
        log_odds = convert_softmax_logits(logits)[..., :-1] if has_softmax else logits
        return list(map(Candidates, box_convert(boxes, "cxcywh", "xyxy"), log_odds, strict=True))

    def _predict_queries(self, frames: Tensor, precision: Precision) -> tuple[Tensor, Tensor]:
        output = self._run_network(frames, precision)
        return output[..., :-BOX_VALUE_COUNT], output[..., -BOX_VALUE_COUNT:] / BOX_SCALE


class _CandidateAdapter(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images)
        return torch.cat([output.logits.float(), BOX_SCALE * output.pred_boxes.float()], dim=-1)
