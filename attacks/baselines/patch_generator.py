"""Copy/Paste's generator: the last block of an autoencoder's decoder, in place of the last blocks of BigGAN."""

import torch
from torch import Tensor, nn

from labrig.attacks.rfcoa.autoencoder import load_autoencoder_network
from labrig.runtime.backend import Backend
from labrig.runtime.serialization import hash_weights
from labrig.runtime.tensors import resize_batch

GENERATED_SIZE = 64


class PatchGenerator:
    def __init__(self, name: str, backend: Backend) -> None:
        network = load_autoencoder_network(name, "copy-paste.autoencoder")
        self.weights_hash = hash_weights(network)
        nn.Module.to(network.eval().requires_grad_(False), backend.device)
        self._network, decoder = network, network.decoder
        self._last_layers = nn.Sequential(
            decoder.up_blocks[-1], decoder.conv_norm_out, decoder.conv_act, decoder.conv_out
        )

    @torch.no_grad()
    def compute_activations(self, image: Tensor) -> Tensor:
        """Return the input of the decoder's last block, when the autoencoder reconstructs `image`."""
        activations: list[Tensor] = []
        with self._last_layers[0].register_forward_pre_hook(lambda _, inputs: activations.append(inputs[0])):
            self._network(2 * resize_batch(image, GENERATED_SIZE) - 1)
        return activations[0].contiguous()

    def generate_patch(self, activations: Tensor) -> Tensor:
        """The result is not clamped, so that a pixel outside the range 0 to 1 keeps its gradient."""
        return self._last_layers(activations) / 2 + 0.5
