"""LPIPS (Zhang et al. 2018) at 224 px, on VGG-16 or on AlexNet. The two have different scales."""

import copy
import pickle
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
lazy from torchvision.models import AlexNet_Weights, alexnet

from labrig.core.errors import InputError, summarize_error
from labrig.runtime.pretrained import create_timm_model
from labrig.runtime.tensors import crop_center, resize_batch

type TrunkName = Literal["vgg", "alex"]

INPUT_SIZE = 224
FEATURE_LAYERS = {"vgg": (3, 8, 15, 22, 29), "alex": (1, 4, 7, 9, 11)}  # The last ReLU of each block.
INPUT_MEAN, INPUT_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WEIGHTS_DIRECTORY = "lpips/weights/v0.1"


def compute_lpips(frames: Tensor, references: Tensor) -> Tensor:
    return LpipsDistance(load_trunk("vgg", frames.device), references)(frames)


def compute_alexnet_lpips(frames: Tensor, references: Tensor) -> Tensor:
    return LpipsDistance(load_trunk("alex", frames.device), references, trunk_name="alex")(frames)


class LpipsDistance:
    """Differentiable distances from fixed reference images, whose features are computed once.

    `trunk` is the `features` module of the network that `trunk_name` names.
    """

    def __init__(
        self, trunk: nn.Module, references: Tensor, dtype: torch.dtype = torch.float32, trunk_name: TrunkName = "vgg"
    ) -> None:
        self._trunk = trunk if dtype == torch.float32 else copy.deepcopy(trunk).to(dtype)
        self._dtype, self._feature_layers = dtype, FEATURE_LAYERS[trunk_name]
        self._channel_weights = _load_channel_weights(trunk_name, references.device)
        self._mean, self._std = torch.tensor([INPUT_MEAN, INPUT_STD], device=references.device)[..., None, None]
        with torch.no_grad():
            self._reference_features = self._extract_features(references)

    def __call__(self, images: Tensor) -> Tensor:
        layers = zip(self._extract_features(images), self._reference_features, self._channel_weights, strict=True)
        distances = [
            (features - reference).square().mean(dim=(2, 3), dtype=torch.float32) @ weights.flatten()
            for features, reference, weights in layers
        ]
        return torch.stack(distances).sum(0)

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        normalized = (resize_batch(crop_center(images), INPUT_SIZE) - self._mean) / self._std
        activations, features = normalized.contiguous(memory_format=torch.channels_last).to(self._dtype), []
        for index, layer in zip(range(self._feature_layers[-1] + 1), self._trunk.children(), strict=False):
            activations = layer(activations)
            if index in self._feature_layers:
                features.append(activations * (activations.square().sum(dim=1, keepdim=True) + 1e-12).rsqrt())
        return features


@cache
def load_trunk(name: TrunkName, device: torch.device) -> nn.Module:
    trunk = create_timm_model("vgg16", pretrained=True).features if name == "vgg" else _load_alexnet_features()
    return trunk.eval().requires_grad_(False).to(device).to(memory_format=torch.channels_last)


def _load_alexnet_features() -> nn.Module:
    """timm has no AlexNet. torchvision downloads its weights only if its cache lacks the file."""
    weights = AlexNet_Weights.IMAGENET1K_V1
    with torch.device("meta"):
        network = nn.ModuleDict({"features": alexnet().features})
    try:
        state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        network.load_state_dict({key: state[key] for key in network.state_dict()}, assign=True)
    except (OSError, EOFError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
        path = Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
        raise InputError(
            f"lpips_alex: cannot load AlexNet ({summarize_error(error)}). Save {weights.url} as {path}."
        ) from error
    return network["features"]


@cache
def _load_channel_weights(trunk_name: TrunkName, device: torch.device) -> list[Tensor]:
    """The lpips package would download a trunk of its own, so only its learned channel weights are used."""
    path = distribution("lpips").locate_file(f"{WEIGHTS_DIRECTORY}/{trunk_name}.pth")
    # The file predates torch's restricted loader, and is as trusted as the package that installed it.
    return list(torch.load(str(path), map_location=device, weights_only=False).values())
