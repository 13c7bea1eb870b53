"""The `rfla` method (Wang et al. 2023): one translucent polygon, found by a particle swarm."""

from collections.abc import Iterator, Sequence

from pydantic import Field
lazy from torch import Tensor

from labrig.attacks.baselines.base import QueryAttack, QuerySettings
from labrig.core.components import InputImage
lazy from labrig.attacks.baselines.queries import QueryObjective
lazy from labrig.attacks.baselines.swarm import PolygonSwarm


class RflaSettings(QuerySettings):
    corner_count: int = Field(default=6, ge=3, le=6)
    circle_count: int = Field(default=6, ge=1, le=1000)
    shape_count: int = Field(default=4, ge=1, le=1000)  # Polygons in each circle.
    round_count: int = Field(default=8, ge=1, le=10_000)


class Rfla(QueryAttack):
    name = "rfla"
    Settings = RflaSettings
    settings: RflaSettings
    presets = {
        "smoke": {"circle_count": 2, "shape_count": 2, "round_count": 2, "solve_steps": 5},
        "paper": {"circle_count": 50, "shape_count": 30, "round_count": 200},
    }

    def read_inputs(self, labels: Sequence[str]) -> Iterator[InputImage]:
        """RFLA uses no exemplars, but `--exemplars` sets that key for every image method."""
        yield from ()

    def create_search(
        self, objective: QueryObjective, image: Tensor, features: dict[str, Tensor], seed: int
    ) -> PolygonSwarm:
        return PolygonSwarm(objective, image, self.settings, seed)

    def count_queries(self) -> int:
        return self.settings.circle_count * self.settings.shape_count * self.settings.round_count
