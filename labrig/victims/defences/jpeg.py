"""JPEG compression. The strength is the quality."""

import io

import numpy as np
import PIL.Image
from torch import Tensor

from labrig.core.images import Image
from labrig.runtime.tensors import to_images, to_tensor
from labrig.victims.defences.base import Defence


class JpegCompression(Defence):
    default_strength = 75
    strength_range = (1, 100)

    def transform_frames(self, frames: Tensor) -> Tensor:
        return to_tensor(np.stack([self._compress_image(image) for image in to_images(frames)]), frames.device)

    def _compress_image(self, image: Image) -> Image:
        buffer = io.BytesIO()
        PIL.Image.fromarray(image).save(buffer, "JPEG", quality=round(self.strength))
        return np.array(PIL.Image.open(buffer))
