"""LPIPS on AlexNet. Its published weights are not on the Hub, so both implementations get the same random ones."""

from functools import partial
from pathlib import Path

import lpips
import numpy as np
import pytest
import torch
from torchvision.models import AlexNet_Weights, alexnet

import labrig
from labrig import InputError
from labrig.metrics.lpips import load_trunk
from labrig.metrics.registry import load_metric
from labrig.runtime.tensors import to_tensor
from tests.support import TINY_CLASSIFIER, make_textures, write_images

FRAMES, REFERENCES = to_tensor(np.stack(make_textures(4, 224))).split(2)


@pytest.fixture
def weights_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (directory := tmp_path / "hub/checkpoints").mkdir(parents=True)
    load_trunk.cache_clear()
    yield directory / Path(AlexNet_Weights.IMAGENET1K_V1.url).name
    load_trunk.cache_clear()


@pytest.mark.filterwarnings("ignore::UserWarning:torchvision")
def test_alexnet_lpips_matches_the_lpips_package(weights_path, monkeypatch):
    with monkeypatch.context() as patch, torch.random.fork_rng():
        patch.setattr(torch, "load", partial(torch.load, weights_only=False))  # The package predates this option.
        torch.manual_seed(0)
        reference_model = lpips.LPIPS(net="alex", pnet_rand=True, verbose=False)
    state = reference_model.net.state_dict()
    torch.save({f"features.{key.partition('.')[2]}": value for key, value in state.items()}, weights_path)
    expected = reference_model(FRAMES, REFERENCES, normalize=True).flatten().tolist()
    assert load_metric("lpips_alex").compute(FRAMES, REFERENCES) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("content", [b"", b"<html>Sign in</html>", b"PK\x03\x04 truncated"])
def test_corrupt_alexnet_file_gives_an_error_that_names_it(weights_path, content):
    weights_path.write_bytes(content)
    with pytest.raises(InputError, match="lpips_alex: cannot load AlexNet") as error:
        load_metric("lpips_alex").compute(FRAMES, REFERENCES)
    assert str(weights_path) in str(error.value)


def test_rfcoa_holds_a_limit_on_alexnet_lpips(weights_path, tmp_path, autoencoder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        torch.save(alexnet().features.state_dict(prefix="features."), weights_path)
    photos = write_images(tmp_path / "photos", make_textures(1))

    def measure_craft(limit):
        settings = {"classifiers": [TINY_CLASSIFIER], "autoencoder": autoencoder, "lpips_alex": limit}
        plan = {"preset": "smoke", "metrics": ["lpips_alex"], "rfcoa": settings}
        session = labrig.craft(photos, 2, tmp_path / f"limit-{limit}", plan=plan, device="cpu")
        return session.results[0].metrics["lpips_alex"]

    limit = measure_craft(0) / 3
    assert measure_craft(limit) == pytest.approx(limit, rel=0.15)
