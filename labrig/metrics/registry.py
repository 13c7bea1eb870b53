"""Every metric, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from labrig.core.registry import Registry, is_import_path, normalize_name
from labrig.runtime.tensors import crop_center
from labrig.runtime.validation import guard_plugin, validate_tensor

type MetricFunction = Callable[[Tensor, Tensor], Any]


def _validate_metric(candidate: Any) -> None:
    if not callable(candidate) or isinstance(candidate, type):
        raise TypeError("it must be a function of (frames, references)")


METRICS: Registry[MetricFunction] = Registry(
    "metric",
    "labrig.metrics",
    {
        "delta_e": "labrig.metrics.delta_e:compute_delta_e",
        "l2": "labrig.metrics.l2:compute_l2",
        "linf": "labrig.metrics.linf:compute_linf",
        "ssim": "labrig.metrics.ssim:compute_ssim",
        "psnr": "labrig.metrics.psnr:compute_psnr",
        "lpips": "labrig.metrics.lpips:compute_lpips",
        "lpips_alex": "labrig.metrics.lpips:compute_alexnet_lpips",
    },
    _validate_metric,
)


@dataclass(frozen=True)
class Metric:
    column: str
    function: MetricFunction
    is_built_in: bool

    @torch.no_grad()
    def compute(self, frames: Tensor, references: Tensor) -> list[float]:
        """Apply the metric to the central squares, and validate its output."""
        description = f"The metric {self.column!r}"
        with guard_plugin(description):
            # The arguments are copies, so that an in-place operation cannot change another metric's input.
            values = torch.as_tensor(self.function(crop_center(frames.clone()), crop_center(references.clone())))
        return validate_tensor(values, [len(frames)], description).double().tolist()


def load_metric(name: str) -> Metric:
    name = normalize_name(name)
    column = name.rpartition(":")[2] if is_import_path(name) else name
    return Metric(column, METRICS.resolve(name, "metrics"), name in METRICS.built_ins)
