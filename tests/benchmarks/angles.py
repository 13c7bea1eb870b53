"""Compares measured angles with the mock bench's true ones, and checks that a stage which is 2° off is refused."""

import argparse
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np

import labrig
from labrig.drivers.mock.scenes import SCANS

PATTERNS = [np.full((256, 256, 3), 160, np.uint8)]
MAX_HEALTHY_ERROR_DEG, FAULT_DEG = 0.5, 2.0
ANGLES_DEG = sorted({pose.angle_deg for pose in labrig.PAPER_POSES})


def set_true_angles(rig, get_true_angle):
    rig.stage.move_to = lambda pose: rig.bench.set_pose(replace(pose, angle_deg=get_true_angle(pose.angle_deg)))


def run_sweep(true_angles, **physics):
    with TemporaryDirectory() as directory, labrig.mock_rig(**physics) as rig:
        set_true_angles(rig, true_angles.get)
        return [frame for frame in labrig.sweep(rig, PATTERNS, labrig.PAPER_POSES, directory).frames if frame.name]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", default=",".join(SCANS))
    parser.add_argument("--profiles", default="default,consumer")
    parser.add_argument("--faults", type=int, default=2, help="Faulty sweeps for each scan and profile.")
    parser.add_argument("--distortion", type=float, default=-0.12)
    arguments = parser.parse_args()
    rng, errors, caught = np.random.default_rng(0), [], []
    for profile in arguments.profiles.split(","):
        for scan in arguments.scans.split(","):
            physics = {"scene": scan, "profile": profile, "distortion": arguments.distortion}
            offsets = {angle: rng.uniform(-1, 1) * MAX_HEALTHY_ERROR_DEG if angle else 0 for angle in ANGLES_DEG}
            true_angles = {angle: angle + offset for angle, offset in offsets.items()}
            frames = run_sweep(true_angles, **physics)  # A false alarm raises.
            measured = np.array([list(frame.get_measured_values().values()) for frame in frames], float)
            expected = [[true_angles[frame.angle_deg], frame.zoom_mm, 0] for frame in frames]
            errors.append(np.abs(measured - expected).max(axis=0))  # NaN if a value is unverified.
            for _ in range(arguments.faults):
                angle, fault_deg = ANGLES_DEG[len(caught) % len(ANGLES_DEG)], rng.choice([-FAULT_DEG, FAULT_DEG])
                try:
                    run_sweep(true_angles | {angle: angle + fault_deg}, **physics)
                    caught.append(False)
                except labrig.DeviceError as error:
                    caught.append("when sent to" in str(error))
            print(f"{scan}, {profile}: {format_errors(errors[-1])}", flush=True)
    print(f"{len(errors)} sweeps with no false alarm. Largest errors: {format_errors(np.max(errors, axis=0))}.")
    print(f"{sum(caught)} of {len(caught)} errors of {FAULT_DEG:g}° were refused.")


def format_errors(errors):
    return "angle {:.2f}°, zoom {:.2f} mm, distance {:.1f} mm".format(*errors)


if __name__ == "__main__":
    main()
