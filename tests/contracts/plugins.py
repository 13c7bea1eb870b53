"""Components as a user writes them, through the public API only."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import labrig
from tests.support import Tiny

# Tests replace an entry to make that component's output faulty.
output_filters = {}


def filter_output(kind, value):
    return output_filters.get(kind, lambda output: output)(value)


class Noise(labrig.Attack):
    name = "noise"

    class Settings(labrig.Settings):
        amplitude: float = 0.1

    def generate_patterns(self, context, goals):
        noise = torch.rand(len(goals), 3, context.pattern_size, context.pattern_size)
        return filter_output("attack", 0.5 + self.settings.amplitude * (2 * noise - 1))


class Halving(labrig.Attack):
    """Closed-loop: halves each perturbation whose captured ΔE is over 3."""

    name = "halving"
    feedback_round_count = 2

    def generate_patterns(self, context, goals):
        return torch.ones(len(goals), 3, context.pattern_size, context.pattern_size)

    def refine_patterns(self, context, goals, feedback):
        assert all(item.frames.keys() == context.surrogates.keys() for item in feedback)
        return torch.stack(
            [(item.pattern + 0.5) / 2 if item.scores[0].delta_e > 3 else item.pattern for item in feedback]
        )


class Darkening(labrig.ImageAttack):
    name = "darkening"

    def craft_images(self, context, images, targets, features):
        return 0.8 * images


class BuiltInName(Noise):
    name = "capaa"


class PlanKeyName(Noise):
    name = "seed"


class MeanColourModel(nn.Module):
    def __init__(self, black_frame, white_frame):
        super().__init__()
        self.register_buffer("black_frame", black_frame)
        self.register_buffer("white_frame", white_frame)

    def forward(self, patterns):
        return filter_output("surrogate", self.black_frame.lerp(self.white_frame, patterns.mean((2, 3), keepdim=True)))


class MeanColour(labrig.SurrogateFactory):
    name = "mean-colour"

    def make_patterns(self):
        size = self.scope.pattern_size
        groups = {"fit": (0, 255), "test": (100,)}
        return {
            name: [np.full((size, size, 3), level, np.uint8) for level in levels] for name, levels in groups.items()
        }

    def fit_model(self, samples, context):
        return MeanColourModel(*torch.tensor(samples.load_frames("fit")).permute(0, 3, 1, 2) / 255)

    def load_model(self, state, backend):
        return MeanColourModel(**state)


class OtherTiny(Tiny):
    def __init__(self):
        super().__init__()
        self.head.weight.data = self.head.weight.data.flip(1)


class LinearVictim(labrig.DifferentiableVictim):
    labels = Tiny.labels

    def compute_logits(self, frames):
        weights = torch.randn(3 * 16 * 16, len(self.labels), generator=torch.Generator().manual_seed(0))
        return F.adaptive_avg_pool2d(frames, 16).flatten(1) @ weights.to(frames.device)


class BrightnessVictim(labrig.Victim):
    labels = Tiny.labels

    def predict(self, frames):
        return filter_output("victim", [labrig.Prediction(int(frame.mean() * 4), 1.0) for frame in frames])


class Dimming(labrig.Defence):
    def transform_frames(self, frames):
        return filter_output("defence", frames * self.strength)


def max_error(frames, references):
    return filter_output("metric", (frames - references).abs().amax(dim=(1, 2, 3)))


def ssim(frames, references):
    return torch.zeros(len(frames))
