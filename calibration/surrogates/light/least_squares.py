"""Batches of small weighted ridge regressions."""

import torch
from torch import Tensor

RELATIVE_RIDGE = 1e-5  # Keeps collinear terms solvable in float32.
BLOCK_RIDGE_FRACTION = 0.01


def solve_ridge(terms: Tensor, observations: Tensor, ridge: Tensor | float) -> Tensor:
    """`terms` is ... x K x samples, and `observations` is ... x samples."""
    return _solve_normal_equations(terms @ terms.mT, (terms * observations[..., None, :]).sum(dim=-1), ridge)


def solve_products(products: Tensor, ridge: Tensor | float, prior: Tensor | float = 0.0) -> Tensor:
    """`products` is ... x (K + 1) x (K + 1): the inner products of K terms and then the observations."""
    return _solve_normal_equations(products[..., :-1, :-1], products[..., :-1, -1] + ridge * prior, ridge)


def solve_with_block_prior(products: Tensor, ridge: Tensor, block_width: int) -> Tensor:
    """Solve rows x columns regressions, each shrunk toward the solution that its block of pixels shares.

    A block spans all rows, and `block_width` columns.
    """
    block_products = torch.stack([block.mean(dim=0) for block in products.mean(dim=0).split(block_width)])
    block_solutions = solve_products(block_products, BLOCK_RIDGE_FRACTION * ridge)
    return solve_products(products, ridge, block_solutions.repeat_interleave(block_width, dim=0)[: products.shape[1]])


def center_and_weight(columns: Tensor, weight: Tensor) -> Tensor:
    """Eliminate a regression's constant term in place, and return the weighted means that were subtracted.

    `columns` is ... x K x samples, and `weight` is ... x samples.
    """
    squared_weight = weight.square()
    means = (columns * (squared_weight / squared_weight.sum(dim=-1, keepdim=True))[..., None, :]).sum(dim=-1)
    columns.sub_(means[..., None]).mul_(weight[..., None, :])
    return means


def _solve_normal_equations(gram: Tensor, moments: Tensor, ridge: Tensor | float) -> Tensor:
    diagonal = ridge + RELATIVE_RIDGE * gram.diagonal(dim1=-2, dim2=-1)
    return torch.linalg.solve_ex(gram + torch.diag_embed(diagonal), moments[..., None]).result[..., 0]
