"""The units of time estimates: seconds on a reference machine, which `speed_probe` compares with this one.

Imports no torch.
"""

CLASSIFIER_GRADIENT_S = 0.063  # One image, forward and backward, averaged over CAPAA's three classifiers.
CLASSIFIER_PREDICTION_S = 0.037  # One image, forward only, in float32, with its metrics.
