"""The `[pcnet]` table."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from labrig.core.settings import CaseInsensitive, InputPath, Settings

MIN_CROP_SIZE = 16


class PCNetSettings(Settings):
    train: int = Field(default=160, ge=4, le=2000)
    test: int = Field(default=16, ge=1, le=500)
    patterns: InputPath = ""  # A directory of training patterns. If empty, they are generated.
    steps: int = Field(default=200, ge=1, le=100_000)
    batch: int = Field(default=8, ge=1, le=256)
    crop: int = Field(default=64, ge=0, multiple_of=4)  # 0 trains on whole frames.
    width: int = Field(default=16, ge=4, le=64)
    warp_from: Annotated[Literal["fringes", "patterns", "mask"], CaseInsensitive] = "fringes"

    @field_validator("crop")
    @classmethod
    def _validate_crop(cls, crop: int) -> int:
        if 0 < crop < MIN_CROP_SIZE:
            raise ValueError(f"it must be 0 or at least {MIN_CROP_SIZE}")
        return crop
