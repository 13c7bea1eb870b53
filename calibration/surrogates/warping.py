"""The base class of surrogates that know which projector position each camera pixel sees."""

import torch.nn.functional as F
from torch import Tensor, nn


class WarpingSurrogate(nn.Module):
    grid: Tensor  # 1 x H x W x 2: each camera pixel's position in the pattern, from -1 to 1.
    confidence: Tensor  # H x W: the reliability of that position, from 0 to 1.

    def warp_patterns(self, patterns: Tensor, grid: Tensor | None = None) -> Tensor:
        grid = self.grid if grid is None else grid
        return F.grid_sample(patterns, grid.expand(len(patterns), -1, -1, -1), align_corners=False)
