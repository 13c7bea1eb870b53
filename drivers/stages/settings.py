"""The `[stage]` table of a motorised stage."""

from typing import Self

from pydantic import Field, model_validator

from labrig.core.settings import Settings

POSE_FIELDS = {"angle": "angle_deg", "zoom": "zoom_mm", "distance": "distance_mm"}


class AxisSettings(Settings):
    """Every value but `scale` and `zero` is in pose units: degrees or millimetres."""

    axis: str | int
    limits: tuple[float, float]
    scale: float = 1.0  # Controller units for each pose unit. A negative value reverses the axis.
    zero: float = 0.0  # The controller's position at pose 0.
    speed: float = Field(default=10.0, gt=0)
    backlash: float = Field(default=0.0, ge=0)

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if not self.limits[0] + self.backlash <= 0 <= self.limits[1]:
            raise ValueError("limits must be [lowest, highest], with lowest + backlash <= 0 <= highest")
        if self.scale == 0:
            raise ValueError("scale cannot be 0")
        return self


class StageSettings(Settings):
    home: bool = True  # If false, the operator confirms that the stage is at pose 0.
    home_timeout_s: float = Field(default=120.0, gt=0)
    settle_s: float = Field(default=0.5, ge=0, le=600)
    angle: AxisSettings
    zoom: AxisSettings | None = None
    distance: AxisSettings | None = None

    @property
    def axes(self) -> dict[str, AxisSettings]:
        return {name: axis for name in POSE_FIELDS if (axis := getattr(self, name))}

    @property
    def has_zoom_axis(self) -> bool:
        return self.zoom is not None

    @model_validator(mode="after")
    def _validate_distinct_axes(self) -> Self:
        if len({str(axis.axis).upper() for axis in self.axes.values()}) < len(self.axes):
            raise ValueError("angle, zoom and distance must each have a different axis")
        return self


class SerialStageSettings(StageSettings):
    port: str
    baud: int = Field(default=115200, gt=0)
