import numpy as np

import labrig

with labrig.mock_rig() as rig:
    session = labrig.sweep(rig, [np.full((256, 256, 3), 60, np.uint8)], poses=[0])
(result,) = labrig.evaluate(session.path, "my_net:Net")
assert result.predicted_name in ("ball", "cube")
