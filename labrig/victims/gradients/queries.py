"""Gradients from finite differences of the victim's scores, along directions that substitutes propose.

The victim's gradient is projected onto a few directions. Three kinds are far closer to it than white noise is: the
substitutes' gradients; their gradients of random classes (Tashiro et al. 2020); and both, times a smooth random mask.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from labrig.runtime.optimization import seed_global_generator
from labrig.runtime.tensors import normalize_l2
from labrig.victims.base import Victim
from labrig.victims.gradients.transfer import Substitute, combine_gradients
from labrig.victims.gradients.wrapper import EstimatedGradientVictim

QUERY_COUNT = 24  # Directions for each gradient of each frame.
RANDOM_CLASS_DIRECTION_COUNT = 8
MASK_SIZE = 12
NOISE_SIZE = 32  # The resolution of the directions, where there is no substitute.
PRIOR_WEIGHT = 0.5  # The substitutes' smooth gradient holds over longer steps than a local derivative does.
STEP_LEVELS = (0.1, 0.5, 2.0, 8.0)  # Root-mean-square lengths of a finite difference, in grey levels.
MAX_NONLINEARITY = 0.3


class QueryVictim(EstimatedGradientVictim):
    def __init__(self, victim: Victim, substitutes: Sequence[Substitute], step_levels: float) -> None:
        super().__init__(victim)
        self._substitutes, self._step_levels = substitutes, step_levels

    def estimate_gradient(self, frames: Tensor, logit_gradient: Tensor) -> Tensor:
        return torch.cat(
            list(map(self._estimate_frame_gradient, frames.split(1), logit_gradient.split(1), strict=True))
        )

    def _estimate_frame_gradient(self, frame: Tensor, logit_gradient: Tensor) -> Tensor:
        seed = hash(frame.sum().item()) % 2**63  # It depends only on the frame, so a checkpoint needs no generator.
        priors, directions = self._propose_directions(frame, logit_gradient, torch.Generator().manual_seed(seed))
        basis = torch.linalg.qr(directions.flatten(1).T.cpu()).Q.T.reshape(directions.shape).to(frame.device)
        step = self._step_levels / 255 * math.sqrt(frame.numel())
        logits = query_with_seed(self.victim, torch.cat([frame, frame + step * basis]), seed)
        slopes = (logits[1:] - logits[0]) @ logit_gradient[0] / step
        projection = torch.einsum("k,kchw->chw", slopes, basis)[None]
        if not priors:
            return projection * math.sqrt(3 * NOISE_SIZE**2 / QUERY_COUNT)
        prior = combine_gradients(priors)
        return prior.norm() * normalize_l2(normalize_l2(projection) + PRIOR_WEIGHT * normalize_l2(prior))

    def _propose_directions(
        self, frame: Tensor, logit_gradient: Tensor, generator: torch.Generator
    ) -> tuple[list[Tensor], Tensor]:
        """Return the substitutes' estimates of the gradient, and QUERY_COUNT directions that include them."""
        if not self._substitutes:
            return [], create_smooth_noise(frame, QUERY_COUNT, 3, NOISE_SIZE, generator)
        priors, others = [], []
        for substitute in self._substitutes:
            own_gradient = substitute.convert_logit_gradient(logit_gradient)
            known_gradients = [own_gradient] if own_gradient.any() else []
            # The first substitute is the fastest, so it makes the directions that need a backward pass each.
            random_count = RANDOM_CLASS_DIRECTION_COUNT if substitute is self._substitutes[0] else 0
            random_gradients = torch.randn(random_count, *own_gradient.shape, generator=generator).to(frame.device)
            if logit_gradients := [*known_gradients, *random_gradients]:
                gradients = substitute.compute_gradients(frame, logit_gradients)
                priors += gradients[: len(known_gradients)]
                others += gradients[len(known_gradients) :]
        carriers = torch.cat(priors or others)
        mask_count = max(0, QUERY_COUNT - len(priors) - len(others))
        masks = create_smooth_noise(frame, mask_count, 1, MASK_SIZE, generator)
        masked = masks * carriers[torch.arange(mask_count) % len(carriers)]
        return priors, normalize_l2(torch.cat([*priors, *others, masked]))


def create_smooth_noise(frame: Tensor, count: int, channel_count: int, size: int, generator: torch.Generator) -> Tensor:
    noise = torch.randn(count, channel_count, size, size, generator=generator)
    return F.interpolate(noise.to(frame.device), frame.shape[-2:], mode="bilinear")


@torch.no_grad()
def query_with_seed(victim: Victim, frames: Tensor, seed: int = 0) -> Tensor:
    """Return logits. A stochastic victim draws the same numbers for each frame, so its noise cancels in differences."""
    logits = []
    for frame in frames.clamp(0, 1).split(1):
        with seed_global_generator(seed, frame.device):
            logits.append(victim.query_logits(frame))
    return torch.cat(logits)


def select_query_step(victim: Victim, frame: Tensor) -> tuple[float, float]:
    """Return the shortest step over which the logits are nearly linear, or else the best, and its nonlinearity.

    The nonlinearity is the ratio of the second difference to the first. It is infinite if the logits never change.
    """
    direction = create_smooth_noise(frame, 1, 3, NOISE_SIZE, torch.Generator().manual_seed(0))
    direction /= 255 * direction.square().mean().sqrt()
    nonlinearities = {}
    for step_levels in STEP_LEVELS:
        frames = torch.cat([frame - step_levels * direction, frame, frame + step_levels * direction])
        before, centre, after = query_with_seed(victim, frames)
        change = float((after - before).norm())
        nonlinearities[step_levels] = float((after + before - 2 * centre).norm()) / change if change else math.inf
        if nonlinearities[step_levels] < MAX_NONLINEARITY:
            break
    return min(nonlinearities.items(), key=lambda item: item[1])
