"""Captures the finished patterns for scoring. No optimisation sees these frames."""

from labrig.core.progress import Step
from labrig.sessions.pipeline.context import CaptureRequest, RunContext
from labrig.sessions.pipeline.phases.base import GREY_FRAMES_PER_BATCH, BenchCosts, Phase
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.scoring.trials import SCORE_PURPOSE


def count_scoring_frames(components: PlanComponents) -> int:
    pattern_count = sum(attack.count_patterns() for attack in components.attacks)
    return len(components.plan.all_poses) * (pattern_count + GREY_FRAMES_PER_BATCH)


class CapturePhase(Phase):
    name = "capture"

    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        frame_count, move_count = count_scoring_frames(components), len(components.plan.all_poses)
        return [
            costs.estimate_capture(self.name, "project and capture", frame_count, costs.settled_frame_s, move_count)
        ]

    def run(self, run: RunContext) -> None:
        patterns = {pattern.record.pattern: pattern.record.pattern for pattern in run.patterns}
        requests = [CaptureRequest(pose, SCORE_PURPOSE, patterns) for pose in run.plan.all_poses]
        run.capture_missing(requests, "score", self.name)
