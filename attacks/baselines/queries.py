"""Scores candidate images on the victims, without gradients, and keeps the best."""

from collections.abc import Sequence

import torch
from torch import Tensor

from labrig.attacks.baselines.rendering import LightRange
from labrig.runtime.tensors import quantize_batch
from labrig.victims.base import DifferentiableVictim, Victim


@torch.no_grad()
def query_log_probabilities(victim: Victim, frames: Tensor) -> Tensor:
    """Return N x len(labels) values, from the victim's fast approximate forward pass if it has one."""
    query = victim if isinstance(victim, DifferentiableVictim) else victim.query_logits
    return torch.cat([query(batch) for batch in frames.split(victim.backend.batch_size)]).log_softmax(dim=1)


class QueryObjective:
    """The mean log-probability of `target` over the victims, for candidate versions of one 1 x 3 x H x W `image`."""

    def __init__(self, victims: Sequence[Victim], image: Tensor, target: int, light_range: LightRange) -> None:
        self._victims, self._target, self._light_range = victims, target, light_range
        self.best_image = image.clone()
        self._best_score = torch.tensor(-torch.inf)
        self.is_solved = torch.tensor(False)  # Whether every victim predicts the target for `best_image`.
        self.state = {"best_image": self.best_image, "best_score": self._best_score, "is_solved": self.is_solved}

    @torch.no_grad()
    def score_candidates(self, candidates: Tensor) -> Tensor:
        """Return a score for each candidate, on the CPU. One that fools every victim wins over any higher score."""
        candidates = quantize_batch(self._light_range.clamp_images(candidates))
        log_probabilities = torch.stack([query_log_probabilities(victim, candidates) for victim in self._victims]).cpu()
        scores = log_probabilities[..., self._target].mean(dim=0)
        fools_all = (log_probabilities.argmax(dim=2) == self._target).all(dim=0)
        ranking = scores.argsort(descending=True, stable=True).tolist()
        solution = next((i for i in ranking if fools_all[i] and self._confirm_success(candidates[i])), None)
        best_index = ranking[0] if solution is None else solution
        if solution is not None or scores[best_index] > self._best_score:
            self.best_image.copy_(candidates[best_index])
            self._best_score.copy_(scores[best_index])
            self.is_solved.fill_(solution is not None)
        return scores

    def _confirm_success(self, candidate: Tensor) -> bool:
        """A search stops just past the decision boundary, where the approximate forward pass can be wrong."""
        return all(victim.predict_frames(candidate[None])[0].label == self._target for victim in self._victims)
