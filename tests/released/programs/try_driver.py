import numpy as np

import labrig

with labrig.open_rig("my_rig.toml") as rig:
    session = labrig.sweep(rig, [np.full((256, 256, 3), 200, np.uint8)], poses=[0, 20])
assert session.status == "complete"
