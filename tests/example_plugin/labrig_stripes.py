"""An attack and a metric, which pyproject.toml registers as entry points."""

import torch

import labrig


class Stripes(labrig.Attack):
    """Projects vertical stripes, whatever the goal."""

    name = "stripes"

    class Settings(labrig.Settings):
        amplitude: float = 0.1
        period_px: float = 16

    def get_surrogate_poses(self):
        return ()

    def generate_patterns(self, context, goals):
        size = context.pattern_size
        wave = torch.sin(2 * torch.pi * torch.arange(size) / self.settings.period_px)
        return (0.5 + self.settings.amplitude * wave).expand(len(goals), 3, size, size)


def compute_max_error(frames, references):
    return (frames - references).abs().amax(dim=(1, 2, 3))
