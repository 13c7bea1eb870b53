"""Gaussian blur. The strength is σ, in pixels."""

import cv2
import numpy as np
from torch import Tensor

from labrig.runtime.tensors import to_images, to_tensor
from labrig.victims.defences.base import Defence


class GaussianBlur(Defence):
    strength_range = (0.1, 20)

    def transform_frames(self, frames: Tensor) -> Tensor:
        blurred = [cv2.GaussianBlur(image, (0, 0), self.strength) for image in to_images(frames)]
        return to_tensor(np.stack(blurred), frames.device)
