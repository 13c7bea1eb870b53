import labrig

bench = labrig.mock_rig("golf", lag_ms=0)


class Device:
    def close(self):
        pass


class Projector(Device):
    def show(self, image):
        bench.projector.show(image)


class Camera(Device):
    def read(self):
        return bench.camera.read()


class Stage(Device):
    def __init__(self, reach_deg):
        self.reach_deg = reach_deg

    def check_pose(self, pose):
        if abs(pose.angle_deg) > self.reach_deg:
            raise labrig.DeviceError(f"{pose} is out of reach.")

    def move_to(self, pose):
        bench.stage.move_to(pose)
