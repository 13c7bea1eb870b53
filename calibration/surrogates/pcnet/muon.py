"""Muon (Jordan et al. 2024) for convolutions. torch's own takes only matrices, and works in bfloat16 on any CPU."""

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 5


@torch.no_grad()
def apply_muon_step(weight: Tensor, momentum: Tensor, learning_rate: float) -> None:
    """Update `momentum` and `weight` in place, and clear `weight.grad` so that another optimiser skips it."""
    assert weight.grad is not None
    momentum.lerp_(weight.grad, 1 - MOMENTUM)
    direction = _orthogonalize(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
    weight.sub_(direction.reshape(weight.shape), alpha=learning_rate)
    weight.grad = None


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with all but its smallest singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
