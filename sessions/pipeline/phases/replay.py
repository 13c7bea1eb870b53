"""The phases of a replay, whose patterns come from its parent session."""

from collections.abc import Sequence
from dataclasses import fields, replace

from pydantic import BaseModel

from labrig.attacks.base import Attack
from labrig.attacks.goals import Goal
from labrig.core.components import Scope
from labrig.core.grouping import group_by
from labrig.core.pose import Pose
from labrig.core.progress import Step
from labrig.sessions.pipeline.context import GeneratedPattern, RunContext
from labrig.sessions.pipeline.phases.base import BenchCosts, Phase
from labrig.sessions.pipeline.phases.classify import ClassifyPhase
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.storage.records import PatternRecord, Result
from labrig.sessions.storage.results import MAIN_RESULTS, load_results
from labrig.sessions.storage.store import SessionStore

PATTERN_GROUP = "replayed patterns"


class _ReplayedPattern(BaseModel):
    record: PatternRecord
    seen_poses: tuple[Pose, ...]


class _ReplayJob(BaseModel):
    patterns: list[_ReplayedPattern]
    clean_names: dict[str, set[str]]  # For each victim, the classes that it saw in the parent's grey frames.


class _StoredAttack(Attack):
    """Stands for the method that made a pattern. The poses in its scope are those that the method sampled."""

    name = "stored"

    def __init__(self, scope: Scope) -> None:
        super().__init__(self.Settings(), scope)


def save_replayed_patterns(parent: SessionStore, results: Sequence[Result], child: SessionStore) -> None:
    def get_record(result: Result) -> PatternRecord:
        return PatternRecord(**{field.name: getattr(result, field.name) for field in fields(PatternRecord)})

    patterns = [
        _ReplayedPattern(
            record=replace(record, expected=""),  # The prediction was for the parent's condition.
            seen_poses=tuple(dict.fromkeys(cell.pose for cell in cells if cell.pose_seen)),
        )
        for record, cells in group_by(results, get_record).items()
    ]
    clean_names = {
        victim_name: {cell.clean_name for cell in cells}
        for victim_name, cells in group_by(results, lambda result: result.classifier).items()
    }
    child.metadata.job = _ReplayJob(patterns=patterns, clean_names=clean_names).model_dump(mode="json")
    child.metadata.inputs[PATTERN_GROUP] = [child.copy_file(parent, pattern.record.pattern) for pattern in patterns]


class ReplayGeneratePhase(Phase):
    name = "generate"

    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        return []

    def run(self, run: RunContext) -> None:
        scope = run.plan.create_scope()
        run.patterns = [
            GeneratedPattern(
                _StoredAttack(replace(scope, poses=item.seen_poses)), Goal(item.record.target), item.record
            )
            for item in _ReplayJob.model_validate(run.store.metadata.job).patterns
        ]


class ReplayClassifyPhase(ClassifyPhase):
    def run(self, run: RunContext) -> None:
        super().run(run)
        clean_names = _ReplayJob.model_validate(run.store.metadata.job).clean_names
        results = load_results(run.store)[MAIN_RESULTS]
        if not any(result.clean_name in clean_names.get(result.classifier, ()) for result in results):
            run.log_note(
                f"Under grey, no victim sees the class that it saw in the original session: {results[0].classifier} "
                f"now sees {results[0].clean_name}. Check that this is the same object."
            )
