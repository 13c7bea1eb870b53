"""The object vanishes, or takes the target's class, matched by IoU."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image

import labrig
from labrig.core.images import make_flat_image
from labrig.runtime.backend import select_backend
from labrig.runtime.tensors import crop_center, to_images, to_tensor
from labrig.victims.boxes import Box
from labrig.victims.detector import convert_softmax_logits
from labrig.victims.loading import load_victim
from tests.support import capture_frames, run_tiny_session

DETR = "facebook/detr-resnet-50"
INPUT_SIZE = 192  # A seventeenth of the pixels of DETR's own 800.
BALL, ORANGE, TABLE = 37, 55, 67
OBJECT_BOX, SHIFTED_BOX, CORNER_BOX = (0.3, 0.3, 0.7, 0.7), (0.35, 0.3, 0.75, 0.7), (0.0, 0.0, 0.4, 0.4)


@pytest.fixture(scope="module")
def detr_name(tmp_path_factory):
    (path := tmp_path_factory.mktemp("detr") / "small.toml").write_text(f"input_size = {INPUT_SIZE}")
    return f"hf:{DETR}@{path}"


@pytest.fixture(scope="module")
def detr(detr_name):
    return load_victim(detr_name, select_backend("cpu", "float32"))


@pytest.fixture(scope="module")
def ball_image():
    with labrig.mock_rig("tennis") as rig:
        return to_images(crop_center(to_tensor(capture_frames(rig, [make_flat_image(128, 64)]))))[0]


def create_prediction(*detections):
    boxes = [Box(*corners, label, "", score, index == 0) for index, (corners, label, score) in enumerate(detections)]
    return labrig.Prediction(boxes[0].label, boxes[0].score, [list(box) for box in boxes])


def test_detections_equal_those_of_the_models_own_pipeline(detr, ball_image):
    processor = transformers.AutoImageProcessor.from_pretrained(DETR, local_files_only=True)
    image = Image.fromarray(
        to_images(torch.nn.functional.interpolate(to_tensor(ball_image), INPUT_SIZE, mode="bilinear"))[0]
    )
    (expected,) = processor.post_process_object_detection(
        detr.network(**processor(image, do_resize=False, return_tensors="pt"))
    )
    (prediction,) = detr.predict_images(ball_image[None])
    box, best = detr.get_boxes(prediction)[0], expected["scores"].argmax()
    assert (box.name, box.is_object, prediction.label) == ("sports ball", True, expected["labels"][best])
    assert [*box[:4], box.score] == pytest.approx(
        [*expected["boxes"][best].tolist(), expected["scores"].max().item()], abs=0.01
    )
    assert detr(to_tensor(ball_image)).argmax() == BALL


@pytest.mark.parametrize(
    ("detections", "has_vanished", "is_orange"),
    [
        ([(SHIFTED_BOX, BALL, 0.9)], False, False),
        ([(SHIFTED_BOX, ORANGE, 0.9)], False, True),
        ([(SHIFTED_BOX, BALL, 0.9), (OBJECT_BOX, ORANGE, 0.6)], False, False),
        ([(CORNER_BOX, ORANGE, 0.9), (OBJECT_BOX, BALL, 0.6)], False, False),
        ([(CORNER_BOX, ORANGE, 0.9), (OBJECT_BOX, BALL, 0.4)], True, False),
        ([((0, 0.2, 1, 1), TABLE, 0.9)], True, False),
    ],
)
def test_success_is_matched_by_iou(detr, detections, has_vanished, is_orange):
    clean, prediction = create_prediction((OBJECT_BOX, BALL, 0.99)), create_prediction(*detections)
    assert detr.score_prediction(prediction, clean, None, None) == (has_vanished, "")
    assert detr.score_prediction(prediction, clean, ORANGE, BALL) == (is_orange, "")


def test_object_that_was_never_detected_does_not_count_as_vanished(detr):
    (prediction,) = detr.predict_images(make_flat_image(128, 64)[None])
    assert detr.labels[prediction.label] == "no object"
    assert detr.score_prediction(prediction, prediction, None, None) == (False, "misread")


def test_log_odds_stay_exact_for_a_confident_class():
    logits = torch.tensor([[40.0, 0.0, 0.0], [0.0, 1.0, 2.0]])
    torch.testing.assert_close(convert_softmax_logits(logits)[1], logits[1].softmax(0).logit())
    assert convert_softmax_logits(logits)[0, 0] == pytest.approx(40 - np.log(2))


def test_anypose_makes_the_object_vanish(detr_name, tmp_path):
    anypose = {"steps": 12, "rounds": 0, "above_floor": 6, "rate": 0.1}
    session = run_tiny_session(
        tmp_path, classifiers=detr_name, methods="anypose", targets=[], poses=[0], anypose=anypose
    )
    attacked, control = (next(row for row in session.results if row.method == name) for name in ("anypose", "grey"))
    assert (attacked.success, attacked.predicted_name, attacked.gradients) == (True, "no object", "")
    assert not control.success and control.boxes[0].is_object and attacked.clean_boxes[0].is_object


@pytest.mark.parametrize(
    "architecture",
    ["fasterrcnn_mobilenet_v3_large_320_fpn", "ssdlite320_mobilenet_v3_large", "fcos_resnet50_fpn"],
)
def test_torchvision_logits_agree_with_its_detections(architecture, ball_image, tmp_path, monkeypatch):
    """The weights are random, so that the test needs no download."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.save(torchvision.models.get_model(architecture, weights_backbone=None, num_classes=3).state_dict(), "w.pth")
    Path("options.toml").write_text('labels = ["background", "ball", "cube"]\nscore_threshold = 0.01')
    detector = load_victim(f"torchvision:{architecture}@w.pth@options.toml", select_backend("cpu"))
    detector.network.transform.min_size = (128,)
    frames = to_tensor(ball_image).requires_grad_()
    (detections,), (candidates,) = detector.detect_objects(frames, 0.01), detector.compute_candidates(frames, "exact")
    best = detections.scores.argmax()
    scores = candidates.log_odds[:, detections.labels[best]].sigmoid()
    distances = (candidates.boxes.clamp(0, 1) - detections.boxes[best]).abs().amax(dim=1)
    assert ((scores - detections.scores[best]).abs() + distances / 100).min() < 1e-3
    assert detector.predict_images(ball_image[None])[0].details
    assert torch.autograd.grad(detector(frames)[0, -1], frames)[0].isfinite().all()
