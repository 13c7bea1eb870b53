"""TPA's search. For each patch in turn, a new policy learns by REINFORCE where to put which crop of which texture."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from labrig.attacks.baselines.queries import QueryObjective
from labrig.attacks.baselines.tpa import TpaSettings
from labrig.attacks.image.base import IMAGE_SIZE
from labrig.runtime.optimization import create_adam, create_step_generator, seed_global_generator

POLICY_WIDTH = 30
LEARNING_RATE = 0.03
CONVERGED_SCORE_SPREAD = 1e-4


class Policy(nn.Module):
    """An LSTM that samples one action from each of `choice_counts`, given the actions before it."""

    def __init__(self, choice_counts: Sequence[int], seed: int) -> None:
        super().__init__()
        with seed_global_generator(seed, torch.device("cpu")):
            self.cell = nn.LSTMCell(POLICY_WIDTH, POLICY_WIDTH)
            self.heads = nn.ModuleList(nn.Linear(POLICY_WIDTH, count) for count in choice_counts)
            self.embeddings = nn.ModuleList(nn.Embedding(count, POLICY_WIDTH) for count in choice_counts)

    def sample_actions(self, sample_count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return sample_count x len(choice_counts) actions, and the log-probability of each row."""
        inputs, memory = torch.zeros(sample_count, POLICY_WIDTH), None
        actions, log_probability = [], torch.zeros(sample_count)
        for head, embedding in zip(self.heads, self.embeddings, strict=True):
            memory = self.cell(inputs, memory)
            log_probabilities = head(memory[0]).log_softmax(dim=1)
            action = torch.multinomial(log_probabilities.exp(), 1, generator=generator)
            log_probability = log_probability + log_probabilities.gather(1, action)[:, 0]
            actions.append(action)
            inputs = embedding(action[:, 0])
        return torch.cat(actions, dim=1), log_probability


class PatchSearch:
    """Each patch is added to the best image so far, so one that raises no score is left out."""

    def __init__(self, objective: QueryObjective, textures: Tensor, settings: TpaSettings, seed: int) -> None:
        self._objective, self._textures, self._settings, self._seed = objective, textures, settings, seed
        self.step_count = settings.patch_count * settings.step_count
        self._side = math.floor(math.sqrt(settings.patch_area) * IMAGE_SIZE)
        position_count, crop_count = IMAGE_SIZE - self._side + 1, textures.shape[-1] - self._side + 1
        self._choice_counts = position_count, position_count, len(textures), crop_count, crop_count
        self._policy = Policy(self._choice_counts, seed)
        parameters = {"params": list(self._policy.parameters()), "lr": LEARNING_RATE}
        self._optimizer, self._adam_state = create_adam({"policy": parameters})
        self._base_image = objective.best_image.clone()
        self._has_converged = torch.tensor(False)
        self.state = objective.state | self._adam_state
        self.state |= {"base_image": self._base_image, "has_converged": self._has_converged}

    def run_step(self, step: int) -> None:
        if self._objective.is_solved:
            return
        generator = create_step_generator(self._seed, step)
        if step % self._settings.step_count == 0:
            self._start_patch(generator.initial_seed())
        if self._has_converged:
            return
        actions, log_probabilities = self._policy.sample_actions(self._settings.sample_count, generator)
        scores = self._objective.score_candidates(self._paste_patches(actions))
        if scores.std() < CONVERGED_SCORE_SPREAD:
            self._has_converged.fill_(True)
            return
        rewards = (scores - scores.mean()) / scores.std()
        self._optimizer.zero_grad()
        (-rewards * log_probabilities).mean().backward()
        self._optimizer.step()

    @torch.no_grad()
    def _start_patch(self, seed: int) -> None:
        for tensor in self._adam_state.values():
            tensor.zero_()
        self._policy.load_state_dict(Policy(self._choice_counts, seed).state_dict())
        self._base_image.copy_(self._objective.best_image)
        self._has_converged.fill_(False)

    def _paste_patches(self, actions: Tensor) -> Tensor:
        candidates, side = self._base_image.repeat(len(actions), 1, 1, 1), self._side
        for candidate, (top, left, index, crop_top, crop_left) in zip(candidates, actions.tolist(), strict=True):
            crop = self._textures[index, :, crop_top : crop_top + side, crop_left : crop_left + side]
            candidate[:, top : top + side, left : left + side] = crop
        return candidates
