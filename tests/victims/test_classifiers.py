import csv
from functools import partial

import lpips
import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision

from labrig import mock_rig
from labrig.core.errors import InputError
from labrig.core.image_files import read_image
from labrig.core.images import make_flat_image
from labrig.metrics.lpips import LpipsDistance
from labrig.runtime.backend import select_backend
from labrig.runtime.tensors import to_tensor
from labrig.victims.attention import compute_attention_map
from labrig.victims.labels import find_class, get_imagenet_labels
from labrig.victims.loading import load_victim
from tests.support import DATA_DIRECTORY, TINY_CLASSIFIER, Tiny, capture_frames, make_textures, needs_data


@pytest.fixture(scope="module")
def ball_frame():
    with mock_rig("soccer") as rig:
        return capture_frames(rig, [make_flat_image(128, 64)])[0]


@pytest.mark.parametrize("name", ["resnet18", "vgg16", "inception_v3", "hf:google/vit-base-patch16-224"])
def test_pretrained_classifier_predicts_attends_and_matches_its_optimized_copy(name, ball_frame, backend):
    classifier = load_victim(name, backend)
    exact = classifier.predict_probabilities(ball_frame[None])[0]
    assert exact.argmax() == 805
    assert np.abs(classifier(to_tensor(ball_frame, backend.device)).softmax(1)[0].cpu().numpy() - exact).max() < 0.05
    attention = compute_attention_map(classifier, ball_frame)
    assert attention.shape == (240, 320) and attention[70:170, 110:210].mean() > attention[:, 40:280].mean()


@needs_data
def test_photographs_get_their_published_labels(backend):
    with (DATA_DIRECTORY / "photos/photos.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:12]
    images = np.stack([read_image(DATA_DIRECTORY / "photos" / row["file"]) for row in rows])
    actual = load_victim("inception_v3", backend).predict_probabilities(images).argmax(axis=1)
    assert (actual == [int(row["label"]) for row in rows]).sum() >= 11


def test_torchvision_model_loads_a_local_weights_file(tmp_path, backend, ball_frame):
    original = load_victim("resnet18", backend)
    safetensors.torch.save_file(
        {k: v.contiguous() for k, v in original.network.state_dict().items()}, tmp_path / "w.safetensors"
    )
    local = load_victim(f"torchvision:resnet18@{tmp_path / 'w.safetensors'}", backend)
    assert isinstance(local.network, torchvision.models.ResNet)
    assert np.allclose(
        local.predict_probabilities(ball_frame[None]), original.predict_probabilities(ball_frame[None]), atol=1e-5
    )


def test_legacy_checkpoint_is_refused_until_it_is_saved_again(tmp_path, backend):
    file, weights = tmp_path / "w.pth", Tiny().state_dict()
    torch.save(weights, file, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"before PyTorch 1\.6"):
        load_victim(f"{TINY_CLASSIFIER}@{file}", backend)
    torch.save(weights, file)
    assert load_victim(f"{TINY_CLASSIFIER}@{file}", backend).labels[0] == "ball"


@pytest.mark.parametrize("name", ["resnet19", "resnet18@missing.pth", "no.such.module:Net", "torchvision:nothing"])
def test_unavailable_weights_are_an_input_error(name, backend):
    with pytest.raises(InputError, match="classifiers: "):
        load_victim(name, backend)


@pytest.mark.parametrize(
    ("query", "index"), [("zebra", 340), (" Tennis_Ball ", 852), ("7", 7), (999, 999), ("goldfish", 1)]
)
def test_class_is_found_by_name_or_index(query, index):
    assert find_class(query, get_imagenet_labels()) == index


@pytest.mark.parametrize(
    ("query", "hint"), [("zebar", "zebra"), (1000, "0 to 999"), ("-1", "0 to 999"), ("maillot", "638")]
)
def test_unknown_class_error_has_a_suggestion(query, hint):
    with pytest.raises(InputError, match=hint):
        find_class(query, get_imagenet_labels())


@pytest.mark.filterwarnings("ignore::UserWarning:torchvision")
def test_lpips_matches_the_lpips_package(monkeypatch):
    vgg16, (a, b) = load_victim("vgg16", select_backend("cpu")), map(to_tensor, make_textures(2, 224))
    actual_distance = float(LpipsDistance(vgg16.network.features, a)(b))
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))  # the package predates this option
    reference_model, weights = (
        lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False),
        vgg16.network.features.state_dict(),
    )
    reference_model.net.load_state_dict(
        {key: weights[key.partition(".")[2]] for key in reference_model.net.state_dict()}
    )
    assert actual_distance == pytest.approx(reference_model(a, b, normalize=True).item(), abs=1e-3)
