"""The top-level keys of each preset. Methods and surrogates declare their own values for it."""

from typing import Any

from labrig.core.pose import PAPER_POSES

DEFAULT_PRESET = "quick"
PAPER_TARGETS = (1, 7, 21, 207, 340, 745, 779, 846, 947, 950)
PRESETS: dict[str, dict[str, Any]] = {
    DEFAULT_PRESET: {},
    "smoke": {"poses": PAPER_POSES[:2], "scoring_poses": PAPER_POSES},
    "paper": {"methods": ("spaa", "capaa-no-attention", "capaa-single", "capaa", "rfcoa"), "targets": PAPER_TARGETS},
}
