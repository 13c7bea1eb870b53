"""A sweep's frames as trials. A pattern named `CLASS/NAME` has that target, as in the `files` method."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from labrig.attacks.files import UNTARGETED_DIRECTORY
from labrig.attacks.registry import ATTACKS
from labrig.core.errors import InputError
from labrig.core.progress import Progress
from labrig.sessions.plan.model import UNRESOLVED_TARGET
from labrig.sessions.scoring.trials import create_trial
from labrig.sessions.storage.records import Frame, PatternRecord, Trial
from labrig.sessions.storage.store import SessionStore
from labrig.victims.labels import find_class, get_class_name


def get_sweep_trials(store: SessionStore) -> list[Trial]:
    """A target is only a name until `resolve_sweep_targets` has a victim's labels."""
    return [create_trial(store, _create_record(frame), frame) for frame in store.index.get_pattern_frames()]


def resolve_sweep_targets(trials: Sequence[Trial], labels: Sequence[str], progress: Progress) -> list[Trial]:
    """A name that is not in `labels` stays unresolved, and scoring then excludes its cells."""
    targets = {}
    for name in dict.fromkeys(trial.target_name for trial in trials if trial.target == UNRESOLVED_TARGET):
        try:
            targets[name] = find_class(name, labels, f"The patterns in {name}/ are excluded")
        except InputError as error:
            progress.show_message(str(error))
    return [
        replace(
            trial, target=targets[trial.target_name], target_name=get_class_name(labels, targets[trial.target_name])
        )
        if trial.target_name in targets
        else trial
        for trial in trials
    ]


def _create_record(frame: Frame) -> PatternRecord:
    path = PurePosixPath(frame.name)
    is_targeted = path.parent.name.lower() not in ("", UNTARGETED_DIRECTORY)
    method = path.stem if path.suffix[1:].isalpha() else path.name  # The `.5` of `eps0.5` is no file suffix.
    return PatternRecord(
        method=f"sweep {method}" if method.lower() in ATTACKS else method,
        target=UNRESOLVED_TARGET if is_targeted else None,
        target_name=path.parent.name if is_targeted else "",
        pattern=frame.pattern,
        pattern_name=frame.name,
    )
