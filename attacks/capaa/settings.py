"""The `[capaa]` table, which all four methods read."""

from typing import Annotated, Literal

from pydantic import Field

from labrig.core.settings import CaseInsensitive, ComponentName, Settings


class CapaaSettings(Settings):
    surrogate: ComponentName = "pcnet"
    variant: Annotated[Literal["paper", "authors"], CaseInsensitive] = "paper"
    d_thr: tuple[Annotated[float, Field(gt=0, le=50)], ...] = Field(default=(2.0,), min_length=1)
    iterations: int = Field(default=70, ge=1, le=100_000)
    p_thr: float = Field(default=0.9, gt=0, lt=1)
    adversarial_step: float = Field(default=2.0, gt=0)
    stealth_step: float = Field(default=1.0, gt=0)
