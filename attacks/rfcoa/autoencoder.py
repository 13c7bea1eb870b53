"""The pretrained autoencoder in whose latent space features are disentangled and fused."""

import warnings
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
lazy from diffusers import AutoencoderKL

from labrig.attacks.image.base import IMAGE_SIZE
from labrig.core.errors import InputError, summarize_error
from labrig.runtime.acceleration import accelerate_network
from labrig.runtime.backend import Backend
from labrig.runtime.pretrained import load_cache_first
from labrig.runtime.serialization import hash_weights
from labrig.runtime.tensors import resize_batch

PROBE_LATENT_SIZE = 4


def load_autoencoder_network(name: str, setting_key: str) -> AutoencoderKL:
    load = partial(AutoencoderKL.from_pretrained, name, use_safetensors=True, low_cpu_mem_usage=False)
    try:
        # diffusers passes deprecated arguments to huggingface_hub.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return load_cache_first(load)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{setting_key}: cannot load {name!r} ({summarize_error(error)}). Check the name; without a network, run "
            "`labrig fetch` on a connected machine."
        ) from error


class Autoencoder:
    def __init__(self, name: str, input_size: int, backend: Backend) -> None:
        self.input_size, self.backend = input_size, backend
        network = load_autoencoder_network(name, "rfcoa.autoencoder")
        self.weights_hash = hash_weights(network.decoder)
        self._latent_scale = network.config.scaling_factor  # Gives latents about unit variance.
        nn.Module.to(network.eval().requires_grad_(False), backend.device)
        decoder = nn.Sequential(network.post_quant_conv or nn.Identity(), network.decoder)
        probe_shape = 1, network.config.latent_channels, PROBE_LATENT_SIZE, PROBE_LATENT_SIZE
        probe = torch.randn(probe_shape, generator=torch.Generator().manual_seed(0)) / self._latent_scale
        # int8 would save a tenth of the time, and put errors of more than a grey level in the image.
        decoder_backend = replace(backend, allows_int8=False)
        self._decode = accelerate_network(
            decoder, probe.to(backend.device), decoder_backend, backend.dtype, approximate=True
        )
        encoder = nn.Sequential(network.encoder, network.quant_conv or nn.Identity())
        self._encoder = encoder.to(backend.dtype).to(memory_format=backend.memory_format)

    @torch.no_grad()
    def encode_images(self, images: Tensor) -> Tensor:
        inputs = (2 * resize_batch(images, self.input_size) - 1).to(self.backend.dtype)
        mean, _log_variance = self._encoder(inputs).chunk(2, dim=1)
        return mean.float().contiguous() * self._latent_scale

    def decode_latents(self, latents: Tensor) -> Tensor:
        decoded = self._decode(latents / self._latent_scale)
        return resize_batch(decoded / 2 + 0.5, IMAGE_SIZE).clamp(0, 1)
