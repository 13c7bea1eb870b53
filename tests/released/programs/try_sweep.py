import numpy as np

import labrig

patterns = {f"level {level}": np.full((256, 256, 3), level, np.uint8) for level in (64, 192)}
with labrig.mock_rig(scene="soccer") as rig:  # or labrig.open_rig("rig.toml")
    labrig.sweep(
        rig,
        patterns,
        poses="-30:30:30",
        out="runs/levels",
        on_frame=lambda frame, image: print(frame.name, frame.angle_deg, image.mean()),
    )

session = labrig.open_session("runs/levels")
captured = [session.image(frame.path) for frame in session.frames if frame.name]
assert len(captured) == 6
