"""Tiny models with known robustness."""

import torch

from tests.support import Tiny


class Fragile(Tiny):
    """Reads every mock scene as its first class, by a small margin."""

    bias = 13.0

    def forward(self, images):
        scores = 100 * super().forward(images - images.mean(dim=(2, 3), keepdim=True))
        return torch.stack([torch.full_like(scores[:, 0], self.bias), *scores.unbind(1)[1:]], dim=1)


class Rounding(Fragile):
    def forward(self, images):
        return super().forward(torch.round(images * 64) / 64)


class Unbreakable(Fragile):
    bias = 10_000.0


class Constant(Tiny):
    def forward(self, images):
        return torch.tensor([1.0, 0, 0, 0]).expand(len(images), -1)
