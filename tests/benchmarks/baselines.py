"""The authors' way of running two of the loops. With `precision = "baseline"`, these are the benchmarks' baseline."""

import torch

from labrig.attacks.capaa.optimizer import CapaaOptimizer
from labrig.calibration.surrogates.pcnet.training import PCNetTrainer
from labrig.runtime.tensors import broadcast_per_image


class BaselinePCNetTrainer(PCNetTrainer):
    """Runs the whole batch at once, and refines one copy of the grid for each image."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.micro_batch_size = self.settings.batch

    def compute_grid(self):
        return torch.stack([self.model.warping() for _ in range(self.settings.batch)]).mean(dim=0)


class BaselineCapaaOptimizer(CapaaOptimizer):
    """Runs one backward pass for each loss."""

    def group_goals(self, meets_threshold):
        return [torch.arange(len(meets_threshold), device=meets_threshold.device)]

    def compute_gradient(self, patterns, objectives):
        ((*losses, is_stealth_step),) = objectives
        gradients = [torch.autograd.grad(loss.sum(), patterns, retain_graph=True)[0] for loss in losses]
        return torch.where(broadcast_per_image(is_stealth_step), *gradients)
