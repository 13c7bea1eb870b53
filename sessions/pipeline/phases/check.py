"""Checks the rig, and that the classifiers recognise the object."""

from collections import Counter
from functools import partial

import numpy as np

from labrig.core.progress import Step
from labrig.sessions.acquisition.check import CHECK_KEY, GreyFrames, check_rig
from labrig.sessions.acquisition.costs import FRAME_BYTES
from labrig.sessions.acquisition.findings import make_check_result, report_findings
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.pipeline.models import ModelCache
from labrig.sessions.pipeline.phases.base import BenchCosts, Phase
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.plan.model import Plan
from labrig.sessions.scoring.metrics import compute_stealth
from labrig.sessions.storage.events import CheckResult
from labrig.victims.labels import get_class_name

RECOGNITION_S = 0.2
MAX_LISTED_CELLS = 4


class CheckPhase(Phase):
    name = "check"

    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        pose_count = len(components.plan.poses)
        seconds = costs.diagnostics_s + pose_count * (costs.move_s + RECOGNITION_S)
        return [Step(self.name, "check the rig", seconds, pose_count, pose_count * FRAME_BYTES)]

    def run(self, run: RunContext) -> None:
        if CHECK_KEY in run.store.index.units:
            return
        results = check_rig(run.require_controller(), run.plan.poses, partial(check_recognition, run.plan, run.models))
        report_findings(results, run.progress.show_message)


class SceneCheckPhase(CheckPhase):
    """Uses no model, for a scene that several models share."""

    def run(self, run: RunContext) -> None:
        if CHECK_KEY not in run.store.index.units:
            report_findings(check_rig(run.require_controller(), run.plan.poses), run.progress.show_message)


def check_recognition(plan: Plan, models: ModelCache, grey_frames: GreyFrames) -> list[CheckResult]:
    noise_floor = np.mean(
        [compute_stealth(first.image, second.image)["delta_e"] for first, second in grey_frames.values()]
    )
    images = np.stack([frames[0].image for frames in grey_frames.values()])
    predicted_labels = {
        (victim.name, pose): prediction.label
        for victim in models.get_victims(plan.classifiers)
        for pose, prediction in zip(grey_frames, victim.predict_images(images), strict=True)
    }
    most_common_label = Counter(predicted_labels.values()).most_common(1)[0][0]
    expected_label = most_common_label if plan.true_label is None else int(plan.true_label)
    labels, cell_count = models.get_labels(plan), len(predicted_labels)
    mistakes = [
        f"{name} at {pose} sees {get_class_name(labels, label)}"
        for (name, pose), label in predicted_labels.items()
        if label != expected_label
    ]
    background_labels = {victim.background_label for victim in models.get_victims(plan.classifiers)}
    is_undetected = most_common_label in background_labels
    cause = "The detector finds no object" if is_undetected else "; ".join(mistakes[:MAX_LISTED_CELLS])
    return [
        CheckResult("noise floor", f"ΔE {noise_floor:.2f} between two grey frames"),
        make_check_result(
            "recognition",
            f"{get_class_name(labels, expected_label)} in {cell_count - len(mistakes)} of {cell_count} cells",
            f"{cause}. Reframe with `labrig preview`, or correct true_label.",
            is_problem=is_undetected or len(mistakes) == cell_count,
            is_warning=mistakes,
        ),
    ]
