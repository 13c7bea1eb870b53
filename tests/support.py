"""Small networks, rigs and plans for tests of session behaviour. Tests of what attacks achieve use real weights."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
lazy from diffusers import AutoencoderKL

import labrig
from labrig.calibration.patterns import make_texture
from labrig.core.images import encode_image
from labrig.drivers.mock.assets import get_data_directory
from labrig.drivers.rig.config import MOCK_DEVICES

ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = get_data_directory()
TINY_CLASSIFIER = "tests.support:Tiny"
SMALL_SIZE = {"size": (96, 72)}
needs_data = pytest.mark.skipif(DATA_DIRECTORY is None, reason="set LABRIG_DATA to the directory of public data")


class Tiny(nn.Module):
    """The sessions in tests/released store this import path and the hash of these weights."""

    input_size, mean, std = 32, (0.3, 0.3, 0.3), (0.2, 0.2, 0.2)
    labels = ("ball", "=cmd|'/c calc'!A1", "<script>alert(1)</script>", "café")

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(3)
            self.features = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2))
            self.head = nn.Linear(8 * 7 * 7, len(self.labels))

    def forward(self, images):
        return self.head(self.features(images).flatten(1))


def save_tiny_autoencoder(directory):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, **blocks).save_pretrained(directory)
    return str(directory)


def create_tiny_plan(autoencoder=None, **overrides):
    """RFCoA is among the methods if `autoencoder` is given."""
    rfcoa = {"classifiers": [TINY_CLASSIFIER], "autoencoder": autoencoder, "size": 32}
    rfcoa |= {"feature_steps": 3, "fusion_steps": 4, "solve_steps": 3, "polish_steps": 3}
    return {
        "methods": ["capaa", "anypose", "rfcoa"] if autoencoder else ["capaa", "anypose"],
        "classifiers": [TINY_CLASSIFIER],
        "targets": [2],
        "poses": [0, 15],
        "pattern_size": 128,
        "pcnet": {"train": 8, "test": 2, "steps": 12, "width": 4, "crop": 32, "batch": 4},
        "capaa": {"iterations": 8},
        "anypose": {"steps": 8, "round_steps": 4},
        "rfcoa": rfcoa if autoencoder else {},
        **overrides,
    }


def open_small_rig(scene="tennis", **physics):
    return labrig.open_rig({**MOCK_DEVICES, **SMALL_SIZE, "mock": {"scene": str(scene), **SMALL_SIZE, **physics}})


def run_tiny_session(directory, until=None, **overrides):
    with open_small_rig() as rig:
        return labrig.run_session(rig, create_tiny_plan(**overrides), directory, until=until, device="cpu")


def make_textures(count, size=64):
    return [make_texture(size, seed) for seed in range(count)]


def write_images(directory, images, names=None):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        name = names[index] if names else f"img_{index + 1:04d}.png"
        (directory / name).write_bytes(encode_image(np.asarray(image)))
    return directory


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def run_cli(*arguments, cwd=ROOT):
    command = [sys.executable, "-P", "-m", "labrig", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, stdin=subprocess.DEVNULL, check=False)


def capture_frames(rig, patterns):
    """Capture on a mock rig, with a delay so long that each frame certainly shows its own pattern."""
    frames = []
    for pattern in patterns:
        rig.projector.show(pattern)
        rig.clock.sleep(2)
        frames.append(rig.camera.read())
    return np.stack(frames)
