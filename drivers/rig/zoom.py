"""Applies a pose's zoom through the stage, the camera, a digital crop or the operator."""

from dataclasses import replace

import numpy as np

from labrig.core.errors import InputError
from labrig.core.pose import Pose
from labrig.drivers.base import Camera, Clock, ZoomControl, has_capability
from labrig.drivers.operator import confirm_action
from labrig.drivers.rig.config import RigConfig

ZOOM_MOTOR_SETTLE_S = 1.0  # A camera does not report when its zoom motor has arrived.


class ZoomController:
    """`mode` is `stage`, `camera`, `digital` or `manual`."""

    def __init__(self, config: RigConfig, stage_has_zoom_axis: bool, camera: Camera, clock: Clock) -> None:
        automatic_mode = "stage" if stage_has_zoom_axis else "digital"
        self.mode = automatic_mode if config.zoom == "auto" else config.zoom
        self._config, self._camera, self._clock = config, camera, clock
        self._zoom_mm = None if self.mode == "camera" else 0.0

    def check_pose(self, pose: Pose) -> None:
        config = self._config
        if self.mode == "digital" and pose.zoom_mm:
            if not config.focal_mm or config.focal_mm <= config.digital_margin_mm:
                raise InputError("focal_mm: a digital zoom needs the lens's focal length. Add it to the rig file.")
            if pose.zoom_mm < -config.digital_margin_mm:
                raise InputError(f"poses: {pose} is wider than the digital crop allows. Raise digital_margin_mm.")
        if self.mode == "camera":
            zooms_mm = [zoom_mm for zoom_mm, _ in config.zoom_controls]
            if not (zooms_mm and min(zooms_mm) <= pose.zoom_mm <= max(zooms_mm)):
                raise InputError(f"zoom_controls: no [zoom_mm, camera value] pairs cover {pose}. Add one to the rig.")
            if not has_capability(self._camera, ZoomControl):
                raise InputError('zoom: this camera driver has no set_zoom. Use "digital", "manual" or "stage".')

    def get_stage_pose(self, pose: Pose) -> Pose:
        return pose if self.mode == "stage" else replace(pose, zoom_mm=0)

    def set_zoom(self, zoom_mm: float) -> None:
        if zoom_mm == self._zoom_mm:
            return
        if self.mode == "manual":
            confirm_action(f"Set the lens to its focal length {zoom_mm:+g} mm.")
        elif self.mode == "camera" and has_capability(self._camera, ZoomControl):
            zooms_mm, control_values = np.array(sorted(self._config.zoom_controls)).T
            self._camera.set_zoom(float(np.interp(zoom_mm, zooms_mm, control_values)))
            self._clock.sleep(ZOOM_MOTOR_SETTLE_S)
        self._zoom_mm = zoom_mm

    def get_digital_magnification(self) -> float:
        focal_mm = self._config.focal_mm
        if self.mode != "digital" or not focal_mm:
            return 1.0
        return (focal_mm + (self._zoom_mm or 0)) / (focal_mm - self._config.digital_margin_mm)
