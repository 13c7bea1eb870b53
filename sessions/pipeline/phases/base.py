"""The interface of a phase."""

from abc import ABC, abstractmethod
from typing import ClassVar

from labrig.core.progress import Step
from labrig.sessions.acquisition.costs import MOCK_BENCH_COSTS, REAL_BENCH_COSTS, BenchCosts
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.plan.components import PlanComponents

GREY_FRAMES_PER_BATCH = 2

__all__ = ["GREY_FRAMES_PER_BATCH", "MOCK_BENCH_COSTS", "REAL_BENCH_COSTS", "BenchCosts", "Phase"]


class Phase(ABC):
    name: ClassVar[str]  # Stored in the log, and the value of `until`.

    @abstractmethod
    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]: ...

    @abstractmethod
    def run(self, run: RunContext) -> None: ...
