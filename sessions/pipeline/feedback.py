"""Feedback rounds: captures the patterns of closed-loop attacks, and lets the attacks refine them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

from torch import Tensor

from labrig.attacks.base import Attack
from labrig.attacks.context import AttackContext, CellScore, Feedback
from labrig.core.grouping import group_by
from labrig.core.settings import Settings
from labrig.runtime.validation import guard_plugin
from labrig.sessions.pipeline.context import CaptureRequest, GeneratedPattern, RunContext
from labrig.sessions.pipeline.generation import PatternGenerator
from labrig.sessions.pipeline.tasks import split_progress
from labrig.sessions.plan.components import describe_component
from labrig.sessions.scoring.scoring import score_trials
from labrig.sessions.scoring.trials import get_captured_trials
from labrig.sessions.storage.records import Trial

FEEDBACK_PURPOSE: Final = "feedback"
# The fields of a Trial that are hashed into a refinement's key. They are fixed, so that stored keys stay valid.
TRIAL_KEY_FIELDS = (
    *("method", "source", "d_thr", "target", "target_name", "pattern", "expected", "angle_deg", "zoom_mm"),
    *("distance_mm", "pose_seen", "evidence", "simulated", "true_label", "true_name", "frame", "reference"),
    "reference_after",
)


@dataclass(frozen=True)
class _Refinement:
    index: int  # In `RunContext.patterns`.
    pattern: GeneratedPattern
    trials: list[Trial]
    scores: list[CellScore]
    settings: Settings

    def get_key(self) -> list[dict[str, Any]]:
        return [{name: getattr(trial, name) for name in TRIAL_KEY_FIELDS} for trial in self.trials]


def get_capture_step_key(round_number: int) -> str:
    return f"feedback {round_number}"


def get_round_topic(attack: Attack, round_number: int) -> str:
    return f"{attack.task_topic} round {round_number}"


def get_feedback_rounds(attacks: Sequence[Attack]) -> dict[int, list[Attack]]:
    """Return the attacks that take part in each round. They share its captures' stage moves."""
    last_round = max((attack.feedback_round_count for attack in attacks), default=0)
    return {number: [a for a in attacks if a.feedback_round_count >= number] for number in range(1, last_round + 1)}


def run_feedback_rounds(run: RunContext) -> None:
    for round_number, attacks in get_feedback_rounds(run.components.attacks).items():
        pattern_poses = [
            (pattern.record.pattern, pose)
            for pattern in run.patterns
            if pattern.attack in attacks
            for pose in pattern.attack.get_surrogate_poses()
        ]
        requests = [
            CaptureRequest(pose, FEEDBACK_PURPOSE, {path: path for path, _ in pairs})
            for pose, pairs in group_by(pattern_poses, lambda pair: pair[1]).items()
        ]
        run.capture_missing(requests, FEEDBACK_PURPOSE, get_capture_step_key(round_number))
        for attack in attacks:
            for victim_names in attack.get_victim_groups():
                _refine_patterns(run, attack, tuple(victim_names), round_number)
            run.progress.update(get_round_topic(attack, round_number), 1)


def _refine_patterns(run: RunContext, attack: Attack, victim_names: tuple[str, ...], round_number: int) -> None:
    generator, refinements = PatternGenerator(run, attack, victim_names), []
    for index, pattern in enumerate(run.patterns):
        if pattern.attack is attack and pattern.record.source_names == victim_names:
            trials = get_captured_trials(run.store, pattern.record, attack.get_surrogate_poses(), (), FEEDBACK_PURPOSE)
            scores = _score_feedback(run, trials, victim_names)
            with guard_plugin(describe_component(attack)):
                settings = attack.get_refinement_settings(generator.context, pattern.goal, scores)
            if settings is not None:
                refinements.append(_Refinement(index, pattern, trials, scores, settings))
    groups = group_by(refinements, lambda refinement: refinement.settings.model_dump_json())
    for group_index, group in enumerate(groups.values()):
        outputs = generator.run_pattern_tasks(
            get_round_topic(attack, round_number),
            group[0].settings.dump_stored_values(),
            group,
            partial(_refine_batch, type(attack)(group[0].settings, attack.scope)),
            _Refinement.get_key,
            split_progress(group_index, len(groups)),
        )
        for refinement, output in zip(group, outputs, strict=True):
            record = replace(refinement.pattern.record, pattern=output.pattern, expected=output.expected)
            run.patterns[refinement.index] = replace(refinement.pattern, record=record)


def _score_feedback(run: RunContext, trials: list[Trial], victim_names: Sequence[str]) -> list[CellScore]:
    return [
        CellScore(row.pose, row.classifier, bool(row.success), bool(row.excluded), row.confidence or 0, row.delta_e)
        for victim in run.models.get_victims(victim_names)
        for row in score_trials(run.store, trials, victim)
    ]


def _refine_batch(attack: Attack, context: AttackContext, batch: list[_Refinement]) -> Tensor:
    def load_tensor(path: str) -> Tensor:
        return context.load_images([path])[0]

    feedback = [
        Feedback(
            pattern=load_tensor(refinement.pattern.record.pattern),
            frames={trial.pose: load_tensor(trial.frame) for trial in refinement.trials},
            references={trial.pose: load_tensor(trial.reference) for trial in refinement.trials},
            scores=refinement.scores,
        )
        for refinement in batch
    ]
    return attack.refine_patterns(context, [refinement.pattern.goal for refinement in batch], feedback)
