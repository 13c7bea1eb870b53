"""The position of the camera."""

from collections.abc import Iterable
from dataclasses import dataclass

DECIMAL_PLACES = 6


@dataclass(frozen=True)
class Pose:
    """`zoom_mm` is added to the focal length, and `distance_mm` to the set-up distance from the object.

    The field names are stored in sessions and hashed into task keys.
    """

    angle_deg: float = 0.0
    zoom_mm: float = 0.0
    distance_mm: float = 0.0

    def __post_init__(self) -> None:
        # 15 and 15.0, or 0.0 and -0.0, must give the same file names and hashes.
        for field_name, value in vars(self).items():
            object.__setattr__(self, field_name, round(float(value), DECIMAL_PLACES) + 0.0)

    def __str__(self) -> str:
        zoom = f" zoom {self.zoom_mm:+g} mm" if self.zoom_mm else ""
        distance = f" distance {self.distance_mm:+g} mm" if self.distance_mm else ""
        return f"{self.angle_deg:g}°{zoom}{distance}"

    @property
    def slug(self) -> str:
        distance = f"_d{self.distance_mm:.9g}" if self.distance_mm else ""
        return f"a{self.angle_deg:.9g}_z{self.zoom_mm:.9g}{distance}"


PAPER_POSES = (Pose(0), Pose(-15), Pose(15), Pose(-30), Pose(30), Pose(0, -5), Pose(0, 5))


def sort_by_travel(poses: Iterable[Pose], start: Pose | None) -> list[Pose]:
    """Order `poses` to cross the range of angles once, from the end that is nearer to `start`."""
    ordered = sorted(poses, key=lambda pose: (pose.angle_deg, pose.distance_mm, pose.zoom_mm))
    if start and ordered and abs(ordered[-1].angle_deg - start.angle_deg) < abs(ordered[0].angle_deg - start.angle_deg):
        ordered.reverse()
    return ordered
