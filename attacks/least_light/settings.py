"""The `[least-light]` table."""

from typing import Annotated

from pydantic import Field

from labrig.core.settings import CommaSeparated, Settings, Unique

MIN_DELTA_E, MAX_DELTA_E = 0.005, 10.0  # The range of the search, in denoised ΔE.
LEVEL_RATIO = 1.1


class LeastLightSettings(Settings):
    steps: int = Field(default=210, ge=1, le=100_000)
    pose_fraction: float = Field(default=0.5, gt=0, le=1)
    margin: float = Field(default=0.0, ge=0, le=10)  # Past the decision boundary, as a fraction of the clean margin.
    jitter: float = Field(default=0.0, ge=0, le=0.5)
    # The pattern at level n is the optimised one, scaled by LEVEL_RATIO ** n.
    levels: Annotated[tuple[Annotated[int, Field(ge=-100, le=100)], ...], CommaSeparated, Unique] = Field(
        default=(-2, 0, 2), min_length=1
    )
    variant: str = Field(default="", max_length=40)
