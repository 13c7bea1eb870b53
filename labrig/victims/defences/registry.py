"""Every defence, by name."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from labrig.core.errors import InputError
from labrig.core.registry import Registry, require_subclass
from labrig.runtime.backend import Backend
from labrig.runtime.optimization import seed_global_generator
from labrig.runtime.tensors import to_images, to_tensor
from labrig.runtime.validation import guard_plugin, validate_images
from labrig.victims.defences.base import Defence

NUMBER_PATTERN = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"


def _validate_defence(candidate: Any) -> None:
    require_subclass(candidate, Defence, "transform_frames")


DEFENCES: Registry[type[Defence]] = Registry(
    "defence",
    "labrig.defences",
    {
        "jpeg": "labrig.victims.defences.jpeg:JpegCompression",
        "blur": "labrig.victims.defences.blur:GaussianBlur",
        "bits": "labrig.victims.defences.bit_depth:BitDepthReduction",
        "diffpure": "labrig.victims.defences.diffpure:DiffPure",
    },
    _validate_defence,
)


@dataclass(frozen=True)
class LoadedDefence:
    name: str  # As the user typed it; the `defence` column.
    defence: Defence
    is_built_in: bool

    @torch.no_grad()
    def apply(self, images: np.ndarray) -> np.ndarray:
        """Transform 8-bit images, with torch's generator seeded, and validate the output."""
        description, device = f"The defence {self.name!r}", self.defence.backend.device
        with guard_plugin(description), seed_global_generator(0, device):
            frames = self.defence.transform_frames(to_tensor(images, device))
        return to_images(validate_images(frames, [len(images), 3, None, None], description))


def load_defence(text: str, backend: Backend) -> LoadedDefence:
    """Load `NAME[:STRENGTH][@MODEL]`, where NAME may be `module:Class`."""
    specification, _, model = text.partition("@")
    name, _, strength_text = specification.rpartition(":")
    if not name or (name.lower() not in DEFENCES and not re.fullmatch(NUMBER_PATTERN, strength_text, re.I)):
        name, strength_text = specification, ""
    defence_class = DEFENCES.resolve(name, "defences")
    minimum, maximum = defence_class.strength_range
    strength_text = strength_text or str(defence_class.default_strength)
    if not (re.fullmatch(NUMBER_PATTERN, strength_text, re.I) and minimum <= float(strength_text) <= maximum):
        raise InputError(f"defences: {name} takes a number from {minimum} to {maximum}, not {strength_text!r}.")
    with guard_plugin(f"The defence {text!r}"):
        defence = defence_class(float(strength_text), model, backend)
    return LoadedDefence(text, defence, name.lower() in DEFENCES.built_ins)
