"""The generate phase of an audit's session, which has one classifier and a `true_label`.

It runs `least-light` on each kind of gradient, searches for the threshold on the bench, and confirms it on frames that
the search never saw.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from labrig.attacks.least_light.attack import LeastLight
from labrig.attacks.least_light.settings import LeastLightSettings
from labrig.attacks.random_control import predict_delta_e
from labrig.attacks.registry import CONTROL_METHODS
from labrig.core.grouping import group_by
from labrig.core.pose import Pose
from labrig.core.progress import Step
from labrig.runtime.costs import CLASSIFIER_GRADIENT_S
from labrig.runtime.tensors import to_tensor
from labrig.sessions.pipeline.attacked_victims import prepare_victims
from labrig.sessions.pipeline.context import GeneratedPattern, RunContext
from labrig.sessions.pipeline.controls import add_random_controls
from labrig.sessions.pipeline.generation import mark_failed_patterns
from labrig.sessions.pipeline.phases.base import BenchCosts
from labrig.sessions.pipeline.phases.generate import GeneratePhase, run_attacks
from labrig.sessions.pipeline.threshold_search import (
    REFERENCE_DELTA_E,
    SEARCH_STEP_KEY,
    PatternSeries,
    confirm_thresholds,
    get_leading_series,
    search_thresholds,
)
from labrig.sessions.plan.audit_protocol import AuditProtocol
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.storage.audit_records import (
    ALL_POSES,
    QUERIES,
    TRANSFER,
    WHITE_BOX,
    AttackRun,
    save_attack_runs,
)
from labrig.victims.gradients.selection import GradientChoice
from labrig.victims.names import GradientMode

WHITE_BOX_MODES = ("exact", "straight-through")
PROMOTION_RATIO = 3.0  # A screening run with at most this multiple of the white-box attack's ΔE is repeated in full.
ALL_POSE_SETTINGS = {"pose_fraction": 1.0, "margin": 0.2, "jitter": 0.02}  # It survives a less accurate light model.
EXPECTED_SEARCH_PATTERN_COUNT, EXPECTED_SEARCH_ROUND_COUNT = 22, 3
GRADIENT_COSTS = {WHITE_BOX: 1, TRANSFER: 5, QUERIES: 15}  # Relative to the victim's own gradient.


class AuditGeneratePhase(GeneratePhase):
    def __init__(self, protocol: AuditProtocol) -> None:
        self._protocol = protocol
        self._screening_steps = {TRANSFER: protocol.transfer_screening_steps, QUERIES: protocol.query_screening_steps}

    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        """A transfer or query attack that runs in full is not expected, so it has a bar but almost no time."""
        gradient_counts = {
            WHITE_BOX: self._protocol.steps,
            **{f"{name} screening": count * GRADIENT_COSTS[name] for name, count in self._screening_steps.items()},
            **dict.fromkeys(self._screening_steps, 1),
            ALL_POSES: self._protocol.all_pose_steps,
        }
        steps = [
            Step(
                LeastLight.get_optimization_topic(name),
                f"attack: {name}",
                count * CLASSIFIER_GRADIENT_S,
                victim_names=components.plan.classifiers,
            )
            for name, count in gradient_counts.items()
        ]
        pose_count = len(components.plan.poses)
        frame_count, move_count = EXPECTED_SEARCH_PATTERN_COUNT * pose_count, EXPECTED_SEARCH_ROUND_COUNT * pose_count
        label = "search for the threshold"
        return [*steps, costs.estimate_capture(SEARCH_STEP_KEY, label, frame_count, costs.settled_frame_s, move_count)]

    def run(self, run: RunContext) -> None:
        poses = _find_correct_poses(run)
        attacks = self._run_attacks(run, poses) if poses else []
        if all_series := [series for _, series in attacks if series]:
            search_thresholds(run, all_series)
            confirm_thresholds(run, all_series)
        records = [_add_patterns(run, record, series) if series else record for record, series in attacks]
        save_attack_runs(run.store, records)
        mark_failed_patterns(run)
        run_attacks(run, [attack for attack in run.components.attacks if attack.name in CONTROL_METHODS])
        add_random_controls(run, _select_controlled_patterns(run))

    def _run_attacks(self, run: RunContext, poses: tuple[Pose, ...]) -> list[tuple[AttackRun, PatternSeries | None]]:
        attacks = [_optimize(run, poses, WHITE_BOX, "auto", self._protocol.steps)]
        white_box_series = attacks[0][1]
        modes: tuple[GradientMode, ...] = ("transfer", "queries")
        for mode in modes:
            if white_box_series:
                record, series = _optimize(run, poses, f"{mode} screening", mode, self._screening_steps[mode])
                if not series or series.get_delta_e(0) > PROMOTION_RATIO * white_box_series.get_delta_e(0):
                    attacks.append((replace(record, name=mode, is_screening=True), series))
                    continue
            attacks.append(_optimize(run, poses, mode, mode, self._protocol.steps))
        if all_series := [series for _, series in attacks if series]:
            best_mode = get_leading_series(all_series).run.plan.gradients
            attacks.append(
                _optimize(run, poses, ALL_POSES, best_mode, self._protocol.all_pose_steps, **ALL_POSE_SETTINGS)
            )
        return attacks


def _select_controlled_patterns(run: RunContext) -> list[GeneratedPattern]:
    """Return each attack's strongest pattern and its median one. A control for every level would double the time."""
    attack_patterns = (pattern for pattern in run.patterns if pattern.attack.name not in CONTROL_METHODS)
    groups = group_by(attack_patterns, lambda pattern: pattern.attack.variant).values()
    return [*(patterns[len(patterns) // 2], patterns[-1]) for patterns in groups]


def _find_correct_poses(run: RunContext) -> tuple[Pose, ...]:
    images = np.stack([run.store.load_image(fit.grey) for fit in run.fits.values()])
    predictions = run.models.get_victim(run.plan.classifiers[0]).predict_images(images)
    return tuple(key.pose for key, p in zip(run.fits, predictions, strict=True) if p.label == run.plan.true_label)


def _optimize(
    run: RunContext, poses: tuple[Pose, ...], name: str, mode: GradientMode, step_count: int, **settings: Any
) -> tuple[AttackRun, PatternSeries | None]:
    """Return no series if the attack cannot run, or does not move its pattern."""
    run = replace(run, components=PlanComponents(run.plan.model_copy(update={"gradients": mode})))
    scope = replace(run.components.attacks[0].scope, poses=poses)
    attack = LeastLight(LeastLightSettings(steps=step_count, variant=name, **settings), scope)
    (victim_name,) = run.plan.classifiers
    if mode == "transfer" and not any(s.shares_classes for s in run.models.get_substitutes(run.plan, victim_name)):
        return AttackRun(name=name, note="no substitute has its classes"), None
    ((_, choice),) = prepare_victims(run, attack, [victim_name])
    if problem := _describe_unusable_choice(choice, mode):
        return AttackRun(name=name, note=problem), None
    series = PatternSeries(run, attack)
    record = AttackRun(name=name, gradients=choice.mode, step_count=step_count)
    strong_level = max(0, series.find_level(REFERENCE_DELTA_E))
    if not np.ptp(run.store.load_image(series.create_patterns([strong_level])[strong_level].record.pattern)):
        return replace(record, note="its pattern never moved"), None
    return replace(record, note=f"its own gradients {choice.problem}" if choice.problem else ""), series


def _describe_unusable_choice(choice: GradientChoice, mode: GradientMode) -> str:
    if mode == "auto" and not (choice.is_usable and choice.mode in WHITE_BOX_MODES):
        return f"its gradients {choice.problem}"
    return "" if choice.is_usable else "its scores do not respond to a small change"


def _add_patterns(run: RunContext, record: AttackRun, series: PatternSeries) -> AttackRun:
    """Add the confirmed levels to `run.patterns`, and return `record` with their predicted ΔE."""
    patterns = series.create_patterns(sorted(series.outcomes))
    run.patterns += patterns.values()
    pose_models = [run.get_pose_model(key) for key in run.components.get_surrogate_keys(series.attack)]
    paths, device = (pattern.record.pattern for pattern in patterns.values()), run.models.backend.device
    return replace(
        record,
        predicted_delta_e={p: predict_delta_e(pose_models, to_tensor(run.store.load_image(p), device)) for p in paths},
    )
