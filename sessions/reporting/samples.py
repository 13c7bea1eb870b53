"""Splits sessions into experiments that may be pooled, and defines the independent unit of their statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from labrig.core.file_names import escape_undecodable
from labrig.core.grouping import group_by
from labrig.core.pose import Pose
from labrig.sessions.reporting.tables import NON_ADAPTIVE, get_main_results, get_planned_poses, is_control
from labrig.sessions.scoring.result_sets import VictimIdentity, is_evaluation, is_replay, load_victim_identity
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.records import SOURCE_SEPARATOR, Result
from labrig.sessions.storage.results import MAIN_RESULTS, load_results
from labrig.sessions.storage.store import SessionStore

# The name in the plan template of labrig 0.1, and the one that every sweep of a real bench has.
PLACEHOLDER_SUBJECTS = ("", "my-object", "sweep")


@dataclass(frozen=True)
class Sample:
    """One session's cells in one experiment. Samples with the same `subject` are repeats."""

    subject: str
    session_name: str
    metadata: SessionMetadata
    planned_poses: Sequence[Pose]
    cells: Sequence[Result]

    def split_planned_poses(self, planned_name: str) -> dict[str, list[Result]]:
        """Return the cells at the plan's `poses` under `planned_name`, and the others under `scoring`."""
        return group_by(self.cells, lambda cell: planned_name if cell.pose in self.planned_poses else "scoring")


class Experiment(NamedTuple):
    """Everything but the method and the goal that two cells must share to be pooled. Each field is a CSV column."""

    classifier: str
    labels: str
    defence: str
    evaluation: str  # Empty for the plan's classifiers, under the condition that the patterns were made for.
    condition: str

    def format_title(self) -> str:
        parts = [self.classifier, self.defence and f"defence {self.defence}", self.evaluation]
        return ", ".join(filter(None, [*parts, self.condition and f"condition {self.condition}"]))


class _VictimGroup(NamedTuple):
    sample: Sample
    identities: dict[str, VictimIdentity]
    evaluation: str


def has_placeholder_subject(metadata: SessionMetadata) -> bool:
    return metadata.subject in PLACEHOLDER_SUBJECTS


def get_planned_poses_name(samples: Sequence[Sample]) -> str:
    """The plan's `poses` are CAPAA's `all` poses, unless some sample has `scoring_poses` too."""
    return "all" if all(cell.pose in sample.planned_poses for sample in samples for cell in sample.cells) else "planned"


def has_one_subject(samples: Sequence[Sample]) -> bool:
    return len({sample.subject for sample in samples}) == 1


def average_by_unit(values: Sequence[tuple[Sample, Any]]) -> np.ndarray:
    """Return one value for each object: the mean over its repeats. For a single object, return one for each repeat."""
    if has_one_subject([sample for sample, _ in values]):
        return np.array([value for _, value in values], float)
    groups = group_by(values, lambda item: item[0].subject).values()
    return np.array([np.mean([value for _, value in group], axis=0) for group in groups])


def collect_experiments(stores: Sequence[SessionStore]) -> dict[Experiment, list[Sample]]:
    groups = [*_split_session(store, name) for store, name in zip(stores, _name_sessions(stores), strict=True)]
    known_identities = group_by((*group.identities.items() for group in groups), lambda item: item[0])
    experiments: dict[Experiment, list[Sample]] = {}
    for sample, identities, evaluation in groups:
        names, label_sets = [], []
        for name, identity in sorted(identities.items()):
            display_name, labels = _resolve_identity(name, identity, [item[1] for item in known_identities[name]])
            names.append(display_name)
            label_sets.append(labels)
        first_cell, labels = sample.cells[0], ", ".join(dict.fromkeys(label_sets))
        experiment = Experiment(
            SOURCE_SEPARATOR.join(names), labels, first_cell.defence, evaluation, first_cell.condition
        )
        samples = experiments.setdefault(experiment, [])
        if not any(_is_copy(sample, other) for other in samples):
            samples.append(sample)
    return experiments


def _name_sessions(stores: Sequence[SessionStore]) -> list[str]:
    names = [store.root.name for store in stores]
    return [escape_undecodable(s.root.name if names.count(s.root.name) == 1 else str(s.root)) for s in stores]


def _split_session(store: SessionStore, session_name: str) -> Iterator[_VictimGroup]:
    """The plan's classifiers form one group, as in CAPAA's Table I. Every other victim is a group of its own."""
    metadata, result_sets = store.metadata, load_results(store)
    subject = f"unnamed ({session_name})" if has_placeholder_subject(metadata) else metadata.subject
    sample = Sample(subject, session_name, metadata, get_planned_poses(metadata), ())

    def create_group(cells: Sequence[Result], result_set_name: str, evaluation: str = "") -> _VictimGroup:
        identities = {
            name: load_victim_identity(store, name, result_set_name) for name in {c.classifier for c in cells}
        }
        return _VictimGroup(replace(sample, cells=[_complete_cell(sample, c) for c in cells]), identities, evaluation)

    has_own_results = any(result.success is not None for result in result_sets.get(MAIN_RESULTS, ()))
    evaluations = {}  # A later evaluation replaces an earlier one of the same victim and defence.
    for name, results in result_sets.items():
        if not (results := [result for result in results if result.success is not None]):
            continue
        if not is_evaluation(name, results):
            label = NON_ADAPTIVE if is_replay(metadata, results, result_sets.get(MAIN_RESULTS, ())) else ""
            yield create_group(get_main_results(metadata, results), MAIN_RESULTS, label)
            sources = SOURCE_SEPARATOR.join(sorted(metadata.plan.get("classifiers", ())))
            for victim_name, cells in group_by(results, lambda result: result.classifier).items():
                if victim_name in metadata.plan.get("victims", ()) and victim_name not in metadata.plan["classifiers"]:
                    yield create_group(cells, MAIN_RESULTS, f"{label} transfer from {sources}".strip())
        elif not has_own_results:
            for key, cells in group_by(results, lambda result: (result.classifier, result.defence)).items():
                group = create_group(cells, name, NON_ADAPTIVE)
                evaluations[key, *group.identities.values()] = group
    yield from evaluations.values()


def _complete_cell(sample: Sample, cell: Result) -> Result:
    """Add the variant, which format 1 has only in its plan, and give the grey control the plan's sampled poses."""
    changes: dict[str, Any] = {}
    settings = sample.metadata.plan.get(cell.method)
    if not cell.variant and isinstance(settings, dict) and "variant" in settings:
        changes["variant"] = str(settings["variant"])
    if is_control(cell) and not cell.variant:
        changes["pose_seen"] = cell.pose in sample.planned_poses
    if condition := sample.metadata.condition:
        changes["condition"] = condition
    return replace(cell, **changes) if changes else cell


def _resolve_identity(name: str, identity: VictimIdentity, others: Sequence[VictimIdentity]) -> tuple[str, str]:
    """Return a name that is unique among `others`, and the label set. Format 1 stores none, so it is inferred."""
    label_sets = {other.labels for other in others if other.weights == identity.weights and other.labels}
    labels = identity.labels or (min(label_sets) if len(label_sets) == 1 else "")
    if len({other.weights for other in others}) > 1:
        name += f" (weights {identity.weights or 'unknown'})"
    if len(label_sets) > 1:
        name += f" ({labels or 'unknown classes'})"
    return name, labels


def _is_copy(first: Sample, second: Sample) -> bool:
    """A copied directory, or a simulated session with the same seeds, is not an independent repeat."""

    def get_outcomes(sample: Sample) -> list[tuple[Any, ...]]:
        return [(cell.frame.rpartition("/")[2], cell.method, cell.success, cell.excluded) for cell in sample.cells]

    return first.subject == second.subject and get_outcomes(first) == get_outcomes(second)
