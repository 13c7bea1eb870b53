"""A model is loaded as its author meant, or refused with the real cause."""

import argparse
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from huggingface_hub import close_session
from huggingface_hub import constants as hub_constants
from hypothesis import given
from hypothesis import strategies as st

import labrig
from labrig.runtime.backend import select_backend
from labrig.runtime.tensors import to_tensor
from labrig.sessions.plan.trust import TrustPolicy
from labrig.victims.label_files import read_labels
from labrig.victims.labels import find_class, get_imagenet_labels, get_wordnet_labels, standardize_labels
from labrig.victims.loading import load_victim
from labrig.victims.names import parse_victim_name
from tests.support import make_textures, open_small_rig
from tests.victims import models

MODELS = models.__name__
IMAGES = np.stack(make_textures(3, 32))
EXPECTED = models.Plain()((to_tensor(IMAGES) - models.MEAN) / models.STD).softmax(1).detach().numpy()
LABELS = list(models.Plain.labels)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(name):
    return load_victim(name, select_backend("cpu", "float32"))


def assert_equals_plain(victim):
    np.testing.assert_allclose(victim.predict_probabilities(IMAGES), EXPECTED, atol=1e-4)
    np.testing.assert_allclose(victim.predict_probabilities(IMAGES[:1]), EXPECTED[:1], atol=1e-4)


def add_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


@pytest.mark.parametrize(
    "class_name",
    [
        *("Plain", "View", "Tuple", "FeaturesFirst", "NamedTuple", "Dict", "Object", "Squeezed", "Unflattened"),
        *("Softmax", "LogSoftmax", "Sigmoid", "NormalizesWithBuffers", "NormalizesInline", "NormalizesBytes"),
        *("NormalizesWithAttributes", "Renormalizes", "DeclaresGreyLevels", "DeclaresShape"),
    ],
)
def test_equivalent_modules_give_equal_probabilities(class_name):
    victim = load(f"{MODELS}:{class_name}")
    assert_equals_plain(victim)
    assert list(victim.labels) == LABELS
    np.testing.assert_allclose(victim(to_tensor(IMAGES)).softmax(1), EXPECTED, atol=0.02)


def test_single_sigmoid_output_is_the_probability_of_the_second_class():
    expected = models.Binary()((to_tensor(IMAGES) - models.MEAN) / models.STD).detach()
    np.testing.assert_allclose(load(f"{MODELS}:Binary").predict_probabilities(IMAGES)[:, 1], expected, atol=1e-4)


def test_only_an_assumed_normalization_is_reported():
    assert "ImageNet's" in load(f"{MODELS}:Plain").assumptions[0]
    assert not load(f"{MODELS}:NormalizesInline").assumptions


def test_wrapped_timm_model_keeps_its_preprocessing():
    victim = load(f"{MODELS}:create_timm_model")
    assert victim.preprocess(torch.zeros(1, 3, 8, 8)).unique().tolist() == [-1] and victim.input_size == 160


class AttributeDict(dict):
    pass


class Trap:
    def __reduce__(self):
        return Path("trap ran").touch, ()


@pytest.mark.parametrize(
    "create_checkpoint",
    [
        lambda weights: {"model_state_dict": weights, "args": argparse.Namespace(a=Path()), "loss": np.float64(1)},
        lambda weights: {
            "net": add_prefix("module._orig_mod.", weights),
            "optimizer": {"state": {0: {"step": torch.ones(1)}}},
        },
        lambda weights: {
            "state_dict": add_prefix("model.", weights) | {"loss.weight": torch.ones(3)},
            "hyper_parameters": AttributeDict(a=1),
        },
        lambda weights: {"model": add_prefix("module.model.", weights) | add_prefix("module.attacker.model.", weights)},
        lambda weights: {"state_dict": {key: -value for key, value in weights.items()}, "state_dict_ema": weights},
        lambda weights: {key.replace("head.", "head.1."): value for key, value in weights.items()},
        lambda weights: {"teacher": weights, "head": {"weight": torch.ones(2, 2)}},
    ],
)
def test_checkpoint_layout_loads(create_checkpoint, monkeypatch):
    torch.save(create_checkpoint(models.Plain().state_dict()), "w.ckpt")
    monkeypatch.setattr(torch, "manual_seed", lambda _: None)  # The module now starts with other weights.
    assert_equals_plain(load(f"{MODELS}:Plain@w.ckpt"))


def test_checkpoint_runs_no_code():
    torch.save({"model": models.Plain().state_dict(), "trap": Trap()}, "w.pth")
    try:
        load(f"{MODELS}:Plain@w.pth")
    except labrig.InputError as error:
        assert "w.pth" in str(error)
    assert not Path("trap ran").exists()


def test_checkpoint_gives_its_normalization_and_labels():
    statistics = {"0.mean": torch.full((3,), 0.5), "0.std": torch.full((3,), 0.25)}
    weights = add_prefix("1.", models.Plain().state_dict()) | statistics
    torch.save({"model": weights, "class_to_idx": {"b": 1, "a": 0, "c": 2}}, "w.pth")
    victim = load(f"{MODELS}:Unlabelled@w.pth")
    assert victim.labels == ("a", "b", "c") and victim.preprocess(torch.zeros(1, 3, 8, 8)).unique().tolist() == [-2]


@pytest.mark.parametrize(
    ("name", "create_network"),
    [
        ("test_resnet", lambda: timm.create_model("test_resnet", num_classes=3)),
        ("torchvision:squeezenet1_1", lambda: torchvision.models.squeezenet1_1(num_classes=3)),
    ],
)
def test_fine_tuned_head_takes_its_size_from_the_weights(name, create_network):
    network = create_network().eval()
    safetensors.torch.save_file(network.state_dict(), "w@1.safetensors")
    Path("labels.txt").write_text("\n".join(LABELS))
    victim = load(f"{name}@w@1.safetensors@labels.txt")
    expected = network(victim.preprocess(to_tensor(IMAGES))).softmax(1).detach()
    np.testing.assert_allclose(victim.predict_probabilities(IMAGES), expected, atol=1e-4)
    assert (list(victim.labels), load(f"{name}@w@1.safetensors").labels[2]) == (LABELS, "class 2")


@pytest.mark.parametrize(
    ("create_checkpoint", "message"),
    [
        (lambda weights: models.Plain(), "whole pickled model"),
        (lambda weights: weights | {"extra.weight": torch.ones(2)}, "another architecture: it also has extra.weight"),
        (lambda weights: {"conv.weight": weights["conv.weight"]}, "another architecture: it lacks conv.bias"),
        (lambda weights: weights | {"conv.bias": torch.ones(9)}, r"conv.bias has the shape \(9,\)"),
        (lambda weights: add_prefix("body.", weights) | {"top.weight": torch.ones(2, 3)}, "outside 'body.': top"),
        (lambda weights: {"a": weights, "b": {key: -value for key, value in weights.items()}}, "one of: 'a', 'b'"),
    ],
)
def test_unusable_checkpoint_is_refused_with_its_cause(create_checkpoint, message):
    torch.save(create_checkpoint(models.Plain().state_dict()), "w.pth")
    with pytest.raises(labrig.InputError, match=message) as error:
        load(f"{MODELS}:Plain@w.pth")
    assert "fetch" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet19", "Did you mean resnet1"),
        ("w.pth", "needs its architecture"),
        ("resnet18@w.pth", "cut off or corrupt"),
        ("missing.onnx", "does not exist"),
        ("torchvision:resnet18.V9", "Use one of: IMAGENET1K_V1"),
        (f"{MODELS}:Plain@two.txt", "3 outputs but 2 class names"),
        (f"{MODELS}:Plain@typo.toml", "typo.toml: lables: .*Did you mean labels"),
        (f"{MODELS}:Ambiguous", r"several outputs .*0: shape \(2, 12\)"),
        (f"{MODELS}:Segmenting", r"returns shape \(2, 3, 4, 4\)"),
    ],
)
def test_unusable_model_is_refused_with_its_cause(name, message):
    for file_name, text in {"w.pth": "PK", "two.txt": "a\nb", "typo.toml": "lables = []"}.items():
        Path(file_name).write_text(text)
    with pytest.raises(labrig.InputError, match=message):
        load(name)


def test_options_file_overrides_the_model():
    weights = models.Plain().state_dict()
    torch.save({"a": {key: -value for key, value in weights.items()}, "b": weights}, "w.pth")
    Path("options").mkdir()
    Path("options/labels.txt").write_text("x\ny\nz")
    Path("options/net.toml").write_text('labels = "labels.txt"\nOutput_Key = 1\nweights_key = "b"')
    victim = load(f"{MODELS}:Ambiguous@w.pth@options/net.toml")
    assert_equals_plain(victim)
    assert victim.labels == ("x", "y", "z")
    Path("caffe.toml").write_text('channels = "BGR"\nmean = [104, 117, 123]\nstd = 1')
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 32, 32)
    assert load(f"{MODELS}:Plain@caffe.toml").preprocess(red)[0, :, 0, 0].tolist() == pytest.approx([-104, -117, 132])


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".txt", "\ufeffball\r\n\r\n cube \r\ncone\r\n"),
        (".txt", "# My classes\n2 cone\n0 ball\n1 cube"),
        (".txt", "1. ball\n2. cube\n3. cone"),
        (".txt", "ball, cube, cone"),
        (".txt", "n01440764 ball\nn01443537 cube\nn01484850 cone"),
        (".csv", 'Label\n"ball"\n"cube"\n"cone"\n,,'),
        (".csv", "My classes;;\nID;Name;Count\n1;cube;7\n0;ball;9\n2;cone;4"),
        (".csv", ",name\n0,ball\n1,cube\n2,cone"),
        (".tsv", "cone\t2\nball\t0\ncube\t1"),
        (".json", '{"id2label": {"2": "cone", "0": "ball", "1": "cube"}}'),
        (".json", '{"cube": 1, "ball": 0, "cone": 2}'),
        (".json", '{"0": ["n0", "ball"], "1": ["n1", "cube"], "2": ["n2", "cone"]}'),
    ],
)
def test_label_file_format_is_read(suffix, text):
    (path := Path(f"labels{suffix}")).write_text(text, newline="")
    assert read_labels(path) == LABELS


@pytest.mark.parametrize("labels", [["20 km/h", "30 km/h"], ["0", "1"], ["type 1", "type 2"], ["tench, Tinca", "b"]])
def test_numbers_and_commas_in_names_are_kept(labels):
    (path := Path("labels.txt")).write_text("\n".join(labels))
    assert read_labels(path) == labels


@given(st.text(alphabet='01a ,;:\t\n"#{}[]', max_size=30), st.sampled_from([".txt", ".json"]))
def test_any_label_file_gives_names_or_an_input_error(tmp_path_factory, text, suffix):
    (path := tmp_path_factory.getbasetemp() / f"any{suffix}").write_text(text)
    try:
        assert all(label.strip() for label in read_labels(path))
    except labrig.InputError as error:
        assert str(path) in str(error)


def test_wordnet_ids_name_classes():
    assert find_class("N02391049", get_imagenet_labels()) == 340
    assert find_class("n02391049", ["horse", "Zebra"]) == 1
    assert standardize_labels(list(get_wordnet_labels())) == get_imagenet_labels()


def test_reordered_imagenet_labels_keep_their_order():
    names = [label.split(",")[0].replace(" ", "_") for label in get_imagenet_labels()]
    assert standardize_labels(names) == get_imagenet_labels()
    names[340], names[852] = names[852], names[340]
    assert find_class("zebra", standardize_labels(names)) == 852


@pytest.mark.parametrize(
    ("processor_class", "options"),
    [
        ("ViTImageProcessor", {"do_normalize": False, "size": {"height": 32, "width": 48}}),
        ("ViTImageProcessor", {"do_rescale": False, "size": {"height": 24, "width": 24}, "resample": 3}),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("EfficientNetImageProcessor", {"size": {"height": 32, "width": 32}, "include_top": True}),
    ],
)
def test_hugging_face_processor_options_apply(processor_class, options):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], id2label=dict(enumerate(LABELS)))
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    (processor := getattr(transformers, processor_class)(**options)).save_pretrained("model")
    expected = processor(PIL.Image.fromarray(IMAGES[0]), return_tensors="pt")["pixel_values"]
    actual = load("hf:model").preprocess(to_tensor(IMAGES[0]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=float(expected.max() - expected.min()) / 100)


@pytest.mark.parametrize(
    ("class_name", "batch_size", "dynamic_shapes"),
    [("Dict", 2, [{0: torch.export.Dim.DYNAMIC}]), ("NormalizesWithBuffers", 1, None), ("Softmax", 2, None)],
)
def test_exported_program_is_scored_and_differentiable(class_name, batch_size, dynamic_shapes):
    inputs = (torch.zeros(batch_size, 3, 32, 32),)
    torch.export.save(
        torch.export.export(getattr(models, class_name)(), inputs, dynamic_shapes=dynamic_shapes), "m.pt2"
    )
    assert_equals_plain(victim := load("m.pt2"))
    frames = to_tensor(IMAGES).requires_grad_()
    assert torch.autograd.grad(victim(frames)[:, 0].sum(), frames)[0].flatten(1).any(dim=1).all()


def test_program_in_training_mode_is_refused():
    network = torch.nn.Sequential(torch.nn.BatchNorm2d(3), models.Plain())
    torch.export.save(torch.export.export(network, (torch.zeros(2, 3, 32, 32),)), "m.pt2")
    with pytest.raises(labrig.InputError, match="exported in training mode"):
        load("m.pt2")


@pytest.mark.parametrize("options", [{}, {"activation": "Softmax"}, {"activation": "Sigmoid"}, {"takes_bytes": True}])
def test_onnx_model_is_scored(options):
    victim = load(models.save_onnx_model("m.ONNX", **options))
    assert_equals_plain(victim)
    assert list(victim.labels) == LABELS and not any("OpenCV" in text for text in victim.assumptions)


def test_onnx_model_that_opencv_gets_wrong_runs_on_the_reference(monkeypatch):
    monkeypatch.setattr("labrig.victims.sources.onnx_model.OnnxNetwork._run_opencv", lambda *_: [np.ones((1, 3))])
    assert_equals_plain(victim := load(models.save_onnx_model("m.onnx")))
    assert "OpenCV cannot run" in victim.assumptions[-1]


def test_missing_onnx_extra_names_itself(monkeypatch):
    path = models.save_onnx_model("m.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(labrig.InputError, match=r'pip install "\.\[onnx\]"'):
        load(path)


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2", "resnet18@labels.txt", "hf:a/b@options.toml", r"C:\m.onnx"])
def test_local_file_needs_trust(name):
    with pytest.raises(labrig.InputError, match="--trust"):
        TrustPolicy([]).check_models([name], [])
    TrustPolicy([name]).check_models([name], [])
    assert parse_victim_name(name).source != "module"


@pytest.mark.parametrize("name", ["resnet18", "hf:google/vit-base-patch16-224"])
def test_cached_model_opens_no_connection(name, monkeypatch):
    load(name)
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: attempts.append(arguments))
    close_session()  # An open connection would need no lookup.
    load(name)
    assert not attempts


def test_cut_off_download_is_repaired(tmp_path, monkeypatch):
    expected_hash, repository = load("resnet18").weights_hash, "models--timm--resnet18.tv_in1k"
    shutil.copytree(Path(hub_constants.HF_HUB_CACHE, repository), tmp_path / repository, symlinks=True)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    (path,) = tmp_path.glob("*/snapshots/*/model.safetensors")
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data[:1_000_000])
    assert load("resnet18").weights_hash == expected_hash


@pytest.fixture(scope="module")
def checked_session(tmp_path_factory):
    with open_small_rig() as rig:
        plan = {"classifiers": f"{MODELS}:Plain", "poses": [0]}
        return labrig.run_session(rig, plan, tmp_path_factory.mktemp("checked"), until="check")


def test_model_with_other_labels_inherits_no_imagenet_default(checked_session):
    stored_plan = checked_session.metadata.plan
    assert (stored_plan["targets"], stored_plan["rfcoa"]["classifiers"]) == ([], [f"{MODELS}:Plain"])
    with open_small_rig() as rig, pytest.raises(labrig.InputError, match=r"targets: .* no default"):
        labrig.run_session(rig, {"classifiers": f"{MODELS}:Plain", "untargeted": False}, "session")


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("finish", lambda self, logits: -logits, "computes other outputs"),
        ("mean", 0.1, "computes other outputs"),
        ("labels", ("cube", "ball", "cone"), "has other labels"),
    ],
)
def test_no_verdict_outlives_a_change_of_the_model(checked_session, attribute, value, message, monkeypatch):
    name, directory = f"{MODELS}:Plain", shutil.copytree(checked_session.path, "session")
    old_fingerprint = load(name).fingerprint
    labrig.resume(directory, until="check", trust=[name])
    monkeypatch.setattr(models.Plain, attribute, value, raising=False)
    with pytest.raises(labrig.InputError, match=message):
        labrig.resume(directory, trust=[name])
    assert load(name).fingerprint != old_fingerprint


def test_edited_source_changes_the_fingerprint_even_if_the_probe_does_not(monkeypatch):
    source, fingerprints = f"from {MODELS} import Plain\nclass Net(Plain):\n    threshold = ", set()
    for threshold in (1, 1, 22):
        Path("edited_net.py").write_text(f"{source}{threshold}")
        monkeypatch.delitem(sys.modules, "edited_net", raising=False)
        fingerprints.add(load("edited_net:Net").fingerprint)
    assert len(fingerprints) == 2
