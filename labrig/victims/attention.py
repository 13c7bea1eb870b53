"""Attention maps: Grad-CAM++ for convolutional networks, Grad-CAM for transformers, and saliency for the rest."""

import math
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from pytorch_grad_cam import GradCAM, GradCAMPlusPlus  # The import takes two seconds.

from labrig.core.errors import InputError
from labrig.core.images import Image
from labrig.runtime.folding import run_with_hook
from labrig.runtime.tensors import blur_batch, crop_center, resize_batch, to_tensor
from labrig.victims.base import DifferentiableVictim, Victim
from labrig.victims.classifier import Classifier
from labrig.victims.gradients.wrapper import VictimWrapper

# Only the class token leaves a transformer's last block, so patch tokens last matter at that block's first norm.
TOKEN_NORM_INDEX = -3
SALIENCY_SIGMA_PX = 8.0


@torch.enable_grad()
def compute_attention_map(victim: Victim, frame: Image) -> Tensor:
    """Return an H x W map from 0 to 1 for the top class. It is zero outside the central square."""
    frames, attention = crop_center(to_tensor(frame, victim.backend.device)), None
    model = victim.victim if isinstance(victim, VictimWrapper) else victim
    with suppress(InputError, RuntimeError):  # It has no spatial layer, or no gradient reaches that layer.
        attention = _compute_cam(model, frames) if isinstance(model, Classifier) else None
    if attention is None:
        attention = _compute_saliency(victim, frames)
    height, width = frame.shape[:2]
    size = min(height, width)
    left, top = (width - size) // 2, (height - size) // 2
    return F.pad(resize_batch(attention[None], size)[0, 0], (left, width - size - left, top, height - size - top))


def _compute_cam(classifier: Classifier, frames: Tensor) -> Tensor:
    inputs = classifier.preprocess(frames).requires_grad_()
    cam = _create_cam(classifier, inputs)  # Its context manager would suppress exceptions.
    try:
        return torch.from_numpy(np.nan_to_num(cam(inputs, targets=None))).to(inputs.device)
    finally:
        cam.activations_and_grads.release()


def _compute_saliency(victim: Victim, frames: Tensor) -> Tensor:
    """Return the blurred magnitude of the top class's gradient."""
    if not isinstance(victim, DifferentiableVictim):
        raise _create_unsupported_error(victim)
    logits = victim(frames.requires_grad_())
    try:
        (gradient,) = torch.autograd.grad(logits.max() - logits.mean(), frames)
    except RuntimeError as error:
        raise _create_unsupported_error(victim) from error
    saliency = blur_batch(gradient.nan_to_num().norm(dim=1, keepdim=True), SALIENCY_SIGMA_PX)[0]
    return saliency / saliency.max().clamp(min=1e-20)


def _create_cam(classifier: Classifier, inputs: Tensor) -> GradCAM | GradCAMPlusPlus:
    spatial_layers: list[nn.Module] = []
    token_norms: list[nn.Module] = []

    def record_layer(module: nn.Module, _: object, output: object) -> None:
        if not isinstance(output, Tensor) or output.ndim < 3 or output.shape[-2] == 1:
            return
        if isinstance(module, nn.LayerNorm) and output.shape[-1] == module.normalized_shape[0]:
            token_norms.append(module)
        elif output.ndim == 4 and output.shape[-1] == output.shape[-2]:
            spatial_layers.append(module)
            if type(module) is nn.Conv2d and module.kernel_size[0] > 1 and module.in_channels > 3:
                token_norms.clear()

    run_with_hook(classifier.logits_network, inputs, record_layer)
    if len(token_norms) >= -TOKEN_NORM_INDEX:
        # Grad-CAM++ assumes non-negative activations, and on a transformer it highlights the background.
        return GradCAM(classifier.logits_network, [token_norms[TOKEN_NORM_INDEX]], _reshape_tokens)
    if not spatial_layers:
        raise _create_unsupported_error(classifier)
    return GradCAMPlusPlus(classifier.logits_network, [spatial_layers[-1]])


def _reshape_tokens(tokens: Tensor) -> Tensor:
    tokens = tokens.flatten(1, -2)
    grid_size = math.isqrt(tokens.shape[1])
    return tokens[:, -(grid_size**2) :].mT.unflatten(2, (grid_size, grid_size))


def _create_unsupported_error(victim: Victim) -> InputError:
    return InputError(f"classifiers: {victim.name} has neither a spatial layer nor gradients for an attention map.")
