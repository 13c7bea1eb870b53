from torch import nn


class Net(nn.Sequential):
    input_size = 64
    labels = ("ball", "cube")

    def __init__(self):
        super().__init__(nn.Conv2d(3, 2, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        # Load your trained weights here.
