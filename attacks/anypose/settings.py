"""The `[anypose]` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from labrig.core.settings import CaseInsensitive, ComponentName, Settings
from labrig.victims.names import VictimNames

GREY_START = "grey"
DEFAULT_DELTA_E_P99 = (1.3, 2.6)  # For an untargeted goal, and for a targeted one.
DEFAULT_ABOVE_FLOOR = 0.55  # Where `budget = "least"` starts, if no other key says.

type DeltaE = Annotated[float, Field(gt=0, le=50)]
type Measure = Literal["delta_e", "delta_e_denoised", "delta_e_p99"]


class AnyposeSettings(Settings):
    surrogate: ComponentName = "light"
    delta_e_p99: DeltaE | tuple[DeltaE, DeltaE] | None = None
    delta_e_denoised: DeltaE | tuple[DeltaE, DeltaE] | None = None
    budget: Annotated[DeltaE | Literal["least"] | None, CaseInsensitive] = None  # The mean captured ΔE.
    above_floor: DeltaE | None = None  # The same, minus the noise floor. A numeric `budget` overrides it.
    steps: int = Field(default=210, ge=1, le=100_000)
    rate: float = Field(default=0.04, gt=0, le=1)
    jitter: float = Field(default=0.04, ge=0, le=0.5)
    ambient: float = Field(default=4.0, ge=1, le=100)
    shift_px: int = Field(default=1, ge=0, le=32)
    pose_margin_deg: float = Field(default=0.0, ge=0, le=20)
    rounds: int = Field(default=1, ge=0, le=20)
    round_steps: int = Field(default=56, ge=1, le=100_000)
    transfer: bool = False
    helpers: VictimNames = ()
    start: Annotated[str, CaseInsensitive] = GREY_START  # Or the name of another method in the plan.

    @model_validator(mode="after")
    def _require_one_measure(self) -> Self:
        budgets = {"delta_e_p99": self.delta_e_p99, "delta_e_denoised": self.delta_e_denoised}
        budgets |= {"budget": self.fixed_budget} if self.fixed_budget else {"above_floor": self.above_floor}
        if len(given_keys := [key for key, value in budgets.items() if value]) > 1:
            raise ValueError(f"{' and '.join(given_keys)} are budgets on different measures. Keep one.")
        return self

    @property
    def fixed_budget(self) -> float | None:
        return self.budget if isinstance(self.budget, float) else None

    @property
    def measure(self) -> Measure:
        """The column that the budget limits."""
        if self.delta_e_denoised:
            return "delta_e_denoised"
        return "delta_e" if (self.budget or self.above_floor) and not self.delta_e_p99 else "delta_e_p99"

    def get_limit(self, is_targeted: bool, noise_floor: float) -> float:
        """Return a goal's largest allowed value of `measure`, as a mean over the sampled poses."""
        if self.measure == "delta_e":
            above_floor = self.above_floor or DEFAULT_ABOVE_FLOOR
            return max(self.fixed_budget, noise_floor) if self.fixed_budget else noise_floor + above_floor
        limit = self.delta_e_denoised or self.delta_e_p99 or DEFAULT_DELTA_E_P99
        if not isinstance(limit, tuple):
            return limit
        untargeted_limit, targeted_limit = limit
        return targeted_limit if is_targeted else untargeted_limit
