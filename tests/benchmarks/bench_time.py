"""The default session's time on the mock bench's virtual clock. It has the default captures, and token optimisation."""

from collections import Counter
from tempfile import TemporaryDirectory

import labrig
from tests.support import create_tiny_plan, save_tiny_autoencoder


def main():
    with TemporaryDirectory() as directory, labrig.mock_rig() as rig:
        plan = create_tiny_plan(save_tiny_autoencoder(f"{directory}/autoencoder"), poses="paper", pattern_size=256)
        plan["pcnet"] = {"steps": 2, "width": 4}
        durations_s, sleep = [], rig.clock.sleep
        rig.clock.sleep = lambda seconds: (durations_s.append(max(0.0, seconds)), sleep(seconds))
        session = labrig.run_session(rig, plan, f"{directory}/session", until="capture")
    roles = Counter(frame.role for frame in session.frames if frame.name)
    retake_count = sum(event["kind"] == "retake" for event in session.events)
    print(f"{sum(durations_s):.0f} s of bench time for {dict(roles)}, with {retake_count} retakes.")


if __name__ == "__main__":
    main()
