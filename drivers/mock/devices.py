"""The three device protocols, on one shared MockBench."""

from labrig.core.errors import DeviceError
from labrig.core.images import Image
from labrig.core.pose import Pose
from labrig.drivers.mock.bench import MockBench

MAX_ANGLE_DEG = 75
MIN_ZOOM_MM, MAX_ZOOM_MM = -25, 100
MIN_DISTANCE_MM, MAX_DISTANCE_MM = -150, 2000


class MockDevice:
    def __init__(self, bench: MockBench) -> None:
        self.bench = bench

    def close(self) -> None:
        """There is no resource to release."""


class MockProjector(MockDevice):
    def show(self, image: Image) -> None:
        self.bench.show(image)


class MockCamera(MockDevice):
    has_deadline = True

    def read(self) -> Image:
        return self.bench.read()

    def get_exposure(self) -> float:
        return self.bench.exposure

    def set_exposure(self, value: float) -> None:
        self.bench.exposure = value


class MockStage(MockDevice):
    def check_pose(self, pose: Pose) -> None:
        if not (
            abs(pose.angle_deg) <= MAX_ANGLE_DEG
            and MIN_ZOOM_MM <= pose.zoom_mm <= MAX_ZOOM_MM
            and MIN_DISTANCE_MM <= pose.distance_mm <= MAX_DISTANCE_MM
        ):
            raise DeviceError(
                f"poses: {pose} is outside the mock stage's range: ±{MAX_ANGLE_DEG}°, zoom {MIN_ZOOM_MM} to "
                f"{MAX_ZOOM_MM} mm, and distance {MIN_DISTANCE_MM} to {MAX_DISTANCE_MM} mm. Change the pose."
            )

    def move_to(self, pose: Pose) -> None:
        self.check_pose(pose)
        self.bench.move_to(pose)
