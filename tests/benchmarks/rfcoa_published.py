"""The figures in Tables 2 to 4 of RFCoA's paper (Wang et al. 2025). Rates are percentages."""

from labrig import Pose

# Table 2: digital and printed, for each of these networks.
NETWORKS = (
    *("resnet50", "resnet101", "wide_resnet50_2", "wide_resnet101_2", "vgg16", "vgg19"),
    *("densenet121", "densenet169", "densenet201"),
    *("torchvision:shufflenet_v2_x1_0", "torchvision:vit_b_32", "torchvision:googlenet"),
)
CLEAN_ACCURACY = "clean accuracy"
DIGITAL_RATES = {
    CLEAN_ACCURACY: (76, 77, 79, 79, 72, 72, 74, 76, 77, 76, 76, 70),
    "copy-paste": (88, 12, 27, 14, 78, 62, 69, 17, 20, 17, 4, 16),
    "tpa": (88, 10, 12, 7, 95, 65, 93, 15, 6, 7, 8, 3),
    "rfla": (87, 25, 29, 26, 90, 43, 83, 39, 23, 14, 6, 17),
    "cleansheet": (84, 51, 33, 18, 99, 89, 98, 71, 68, 17, 4, 11),
    "rfcoa": (100, 59, 65, 43, 99, 96, 99, 74, 79, 40, 18, 30),
}
PRINTED_RATES = {
    CLEAN_ACCURACY: (60, 62, 64, 68, 56, 61, 58, 63, 65, 66, 63, 59),
    "copy-paste": (37, 7, 20, 8, 49, 37, 32, 13, 14, 12, 2, 10),
    "tpa": (41, 5, 11, 5, 55, 39, 40, 10, 4, 6, 5, 3),
    "rfla": (44, 15, 21, 18, 48, 27, 43, 27, 16, 7, 3, 12),
    "cleansheet": (46, 22, 19, 11, 51, 35, 42, 36, 31, 11, 2, 8),
    "rfcoa": (87, 38, 60, 39, 92, 67, 71, 69, 59, 28, 14, 23),
}

# Table 3: the paper's 10, 15 and 20 cm are ratios here, because the mock camera is 326 mm from a print.
PRINT_POSES = {
    "10 cm": Pose(),
    "15 cm": Pose(distance_mm=163),
    "20 cm": Pose(distance_mm=326),
    "15°": Pose(15),
    "30°": Pose(30),
    "45°": Pose(45),
}
# A large photograph, cropped to the print, is a view through a lens whose 35 mm grow with the distance.
CROPPED_POSES = {"15 cm, cropped": Pose(0, 17.5, 163), "20 cm, cropped": Pose(0, 35, 326)}
WHITE_BOX_POSE_RATES = {
    "copy-paste": (41, 36, 30, 41, 35, 30),
    "tpa": (45, 41, 36, 41, 35, 32),
    "rfla": (45, 38, 34, 41, 27, 19),
    "cleansheet": (46, 43, 37, 42, 36, 31),
    "rfcoa": (83, 78, 74, 79, 73, 56),
}
BLACK_BOX_POSE_RATES = {
    "copy-paste": (14, 13, 9, 13, 11, 8),
    "tpa": (10, 9, 7, 8, 6, 5),
    "rfla": (16, 12, 10, 13, 6, 3),
    "cleansheet": (19, 16, 12, 18, 13, 9),
    "rfcoa": (44, 41, 38, 39, 35, 22),
}

# Table 4.
STEALTH = {
    "ssim": {"copy-paste": 0.56, "tpa": 0.68, "rfla": 0.84, "cleansheet": 0.77, "rfcoa": 0.89},
    "lpips": {"copy-paste": 0.59, "tpa": 0.36, "rfla": 0.20, "cleansheet": 0.25, "rfcoa": 0.14},
}
