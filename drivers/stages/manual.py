"""A stage that the operator moves, such as a tripod."""

from labrig.core.pose import Pose
from labrig.core.settings import Settings as BaseSettings
from labrig.drivers.operator import confirm_action


class ManualStage:
    Settings = BaseSettings
    manual = True

    def __init__(self, settings: BaseSettings) -> None:
        self._pose: Pose | None = None

    def move_to(self, pose: Pose) -> None:
        if pose != self._pose:
            self._pose = None
            zoom_instruction = "" if pose.zoom_mm else ", with no zoom"
            confirm_action(f"Set the bench to {pose}{zoom_instruction}, and step out of the light.")
            self._pose = pose

    def close(self) -> None:
        """There is no resource to release."""
