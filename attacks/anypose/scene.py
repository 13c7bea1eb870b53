"""The surrogates of all sampled poses, corrected by feedback captures."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from labrig.attacks.anypose.metric import Preconditioner, compute_camera_metric
from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.core.pose import Pose
from labrig.metrics.delta_e import compute_delta_e
from labrig.runtime.tensors import blur_batch, crop_center

RESIDUAL_SIGMA_PX = 3.0  # Keeps the surrogate's error, and removes most of the two frames' noise.


class SceneModel:
    """`poses` is parallel to `pose_models`. Only `pose_margin_deg` needs it."""

    def __init__(self, pose_models: Sequence[PoseModel], poses: Sequence[Pose] = ()) -> None:
        self.pose_models, self.poses = pose_models, poses
        self.device = pose_models[0].device
        self.noise_floor = fmean(pose_model.noise_floor for pose_model in pose_models)
        self.grey_frames = [(pose_model.grey_frame + pose_model.reference_frame) / 2 for pose_model in pose_models]
        # `apply_feedback` gives each of these a value for each goal.
        self.residuals: list[Tensor] = []  # For each pose, the captured change minus the predicted one.
        self.delta_e_offset = torch.zeros((), device=self.device)  # The captured ΔE minus the predicted one.
        self.captured_gain = torch.ones((), device=self.device)  # The captured change over the predicted one.

    @cached_property
    def camera_metrics(self) -> list[Tensor]:
        return [compute_camera_metric(grey_frame) for grey_frame in self.grey_frames]

    @cached_property
    def preconditioner(self) -> Preconditioner:
        return Preconditioner(self.pose_models, self.camera_metrics)

    def create_grey_patterns(self, count: int) -> Tensor:
        return self.pose_models[0].create_grey_patterns(count)

    @torch.no_grad()
    def apply_feedback(self, patterns: Tensor, frames: Sequence[Tensor], references: Sequence[Tensor]) -> None:
        """`frames` and `references` hold, for each pose, the captures of `patterns` and of grey."""
        self.residuals, offsets, gains = [], [], []
        for pose_model, frame, reference in zip(self.pose_models, frames, references, strict=True):
            predicted, captured = pose_model.predict_change(patterns), frame - reference
            self.residuals.append(blur_batch(captured - predicted, RESIDUAL_SIGMA_PX))
            predicted_delta_e = pose_model.compute_delta_e((pose_model.grey_frame + predicted).clamp(0, 1))
            offsets.append(compute_delta_e(crop_center(frame), crop_center(reference)) - predicted_delta_e)
            energy = predicted.square().sum(dim=(1, 2, 3)).clamp(min=1e-9)
            gains.append((captured * predicted).sum(dim=(1, 2, 3)) / energy)
        self.delta_e_offset = torch.stack(offsets).mean(dim=0)
        # The surrogate's own errors bias a regression towards zero, so a gain below 1 proves nothing.
        self.captured_gain = torch.stack(gains).mean(dim=0).clamp(min=1)
