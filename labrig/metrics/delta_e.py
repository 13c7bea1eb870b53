"""The CIEDE2000 colour difference between sRGB images, with finite gradients everywhere."""

import math
from functools import cache

import torch
from torch import Tensor

SRGB_TO_XYZ = ((0.412453, 0.357580, 0.180423), (0.212671, 0.715160, 0.072169), (0.019334, 0.119193, 0.950227))
D65_WHITE = (0.95047, 1.0, 1.08883)
SRGB_LINEAR_LIMIT = 0.04045
LAB_LINEAR_LIMIT = 0.008856
EPSILON = 1e-12

type Lab = tuple[Tensor, Tensor, Tensor]


def compute_delta_e(frames: Tensor, references: Tensor) -> Tensor:
    return compute_ciede2000(convert_to_lab(frames), convert_to_lab(references)).mean(dim=(1, 2))


def convert_to_lab(rgb: Tensor) -> Lab:
    curved = _compute_power((rgb.clamp(min=SRGB_LINEAR_LIMIT) + 0.055) / 1.055, 2.4)
    linear = torch.where(rgb > SRGB_LINEAR_LIMIT, curved, rgb / 12.92)
    xyz = torch.einsum("oc,nchw->nohw", _get_xyz_matrix(rgb.dtype, rgb.device), linear)
    cube_root = _compute_power(xyz.clamp(min=LAB_LINEAR_LIMIT), 1 / 3)
    x, y, z = torch.where(xyz > LAB_LINEAR_LIMIT, cube_root, 7.787 * xyz + 16 / 116).unbind(1)
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def compute_ciede2000(first: Lab, second: Lab) -> Tensor:
    """Return the per-pixel difference, as in Sharma, Wu and Dalal (2005), whose constants these are."""
    (l1, a1, b1), (l2, a2, b2) = first, second
    a_scale = 1.5 - 0.5 * _compute_chroma_weight((_compute_chroma(a1, b1) + _compute_chroma(a2, b2)) / 2)
    a1, a2 = a1 * a_scale, a2 * a_scale
    c1, c2 = _compute_chroma(a1, b1), _compute_chroma(a2, b2)
    h1, h2 = _compute_hue(a1, b1), _compute_hue(a2, b2)
    hue_angle = h2 - h1
    hue_angle = torch.where(hue_angle.abs() > math.pi, hue_angle - 2 * math.pi * torch.sign(hue_angle), hue_angle)
    mean_hue = (h1 + hue_angle / 2) % (2 * math.pi)
    mean_chroma = (c1 + c2) / 2
    squared_lightness_offset = ((l1 + l2) / 2 - 50) ** 2

    hue_weight = (
        1
        - 0.17 * torch.cos(mean_hue - math.radians(30))
        + 0.24 * torch.cos(2 * mean_hue)
        + 0.32 * torch.cos(3 * mean_hue + math.radians(6))
        - 0.20 * torch.cos(4 * mean_hue - math.radians(63))
    )
    lightness_term = (l2 - l1) / (1 + 0.015 * squared_lightness_offset / torch.sqrt(20 + squared_lightness_offset))
    chroma_term = (c2 - c1) / (1 + 0.045 * mean_chroma)
    hue_term = 2 * torch.sqrt(c1 * c2) * torch.sin(hue_angle / 2) / (1 + 0.015 * mean_chroma * hue_weight)
    blue_weight = torch.exp(-(((mean_hue - math.radians(275)) / math.radians(25)) ** 2))
    rotation = -2 * _compute_chroma_weight(mean_chroma) * torch.sin(math.radians(60) * blue_weight)
    return torch.sqrt(lightness_term**2 + chroma_term**2 + hue_term**2 + rotation * chroma_term * hue_term + EPSILON)


@cache
def _get_xyz_matrix(dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix, white = torch.tensor(SRGB_TO_XYZ, dtype=torch.float64), torch.tensor(D65_WHITE, dtype=torch.float64)
    return (matrix / white[:, None]).to(dtype).to(device)


def _compute_power(base: Tensor, exponent: float) -> Tensor:
    return torch.exp(exponent * torch.log(base))  # Several times faster than pow on a CPU.


def _compute_chroma(a: Tensor, b: Tensor) -> Tensor:
    return torch.sqrt(a * a + b * b + EPSILON)


def _compute_hue(a: Tensor, b: Tensor) -> Tensor:
    is_achromatic = a * a + b * b < EPSILON
    return torch.atan2(b, torch.where(is_achromatic, 1.0, a)) % (2 * math.pi)


def _compute_chroma_weight(chroma: Tensor) -> Tensor:
    ratio = chroma / 25
    seventh_power = (ratio**3) ** 2 * ratio
    return torch.sqrt(seventh_power / (seventh_power + 1) + EPSILON)
