"""What one pattern has to achieve."""

from dataclasses import dataclass

from labrig.core.components import Artifact


@dataclass(frozen=True)
class Goal:
    target: int | None = None  # A class index, or None if any wrong class is a success.
    d_thr: float | None = None  # The ΔE threshold or budget, if the method has one; the `d_thr` column.
    input_image: Artifact | None = None  # An image from which the pattern is derived.
    method: str = ""  # Replaces the attack's name in the `method` column.
    pattern_name: str = ""

    def get_identity(self) -> dict[str, float | None]:
        """Return the part of the task key that every method has. Sessions store its hash."""
        return {"target": self.target, "d_thr": self.d_thr}
