"""DiffPure (Nie et al. 2022). The strength is the fraction of the noise schedule that is applied and then reversed."""

from functools import partial

import torch
from torch import Tensor
lazy from diffusers import DDPMPipeline, DDPMScheduler

from labrig.core.errors import InputError, summarize_error
from labrig.runtime.backend import Backend
from labrig.runtime.pretrained import load_cache_first
from labrig.runtime.tensors import crop_center, resize_batch
from labrig.victims.defences.base import Defence

MAX_TIMESTEP_COUNT = 100


class DiffPure(Defence):
    default_strength = 0.15
    strength_range = (0.01, 1)

    def __init__(self, strength: float, model: str, backend: Backend) -> None:
        super().__init__(strength, model, backend)
        if not model:
            raise InputError("defences: diffpure needs an unconditional diffusion model. Write diffpure@MODEL.")
        try:
            pipeline = load_cache_first(
                partial(DDPMPipeline.from_pretrained, model, use_safetensors=True, low_cpu_mem_usage=False)
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"defences: cannot load {model!r} ({summarize_error(error)}). Name a diffusers DDPM model."
            ) from error
        self._unet = pipeline.unet.to(backend.device)
        self._scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
        self._scheduler.set_timesteps(min(MAX_TIMESTEP_COUNT, len(self._scheduler)))
        self._timesteps = self._scheduler.timesteps[-max(1, round(strength * len(self._scheduler.timesteps))) :]

    def transform_frames(self, frames: Tensor) -> Tensor:
        # Each frame gets the same noise, so that its output does not depend on the rest of the batch.
        return torch.cat([self._purify_frame(frame) for frame in frames.split(1)])

    def _purify_frame(self, frame: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        sample = 2 * resize_batch(crop_center(frame), self._unet.config.sample_size) - 1
        noise = torch.randn(sample.shape, generator=generator).to(sample.device)
        sample = self._scheduler.add_noise(sample, noise, self._timesteps[:1])
        for timestep in self._timesteps:
            predicted_noise = self._unet(sample, timestep).sample
            sample = self._scheduler.step(predicted_noise, timestep, sample, generator=generator).prev_sample
        return (sample / 2 + 0.5).clamp(0, 1)
