"""Writes the report and the CSV files."""

from labrig.core.progress import Step
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.pipeline.phases.base import BenchCosts, Phase
from labrig.sessions.pipeline.phases.capture import count_scoring_frames
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.reporting.exports import write_exports

FIXED_S, THUMBNAIL_S = 2, 0.005


class ReportPhase(Phase):
    name = "report"

    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        return [Step(self.name, "report", FIXED_S + count_scoring_frames(components) * THUMBNAIL_S)]

    def run(self, run: RunContext) -> None:
        write_exports(run.store)
