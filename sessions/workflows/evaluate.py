"""Scores stored frames again, without a bench."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from labrig.core.errors import InputError
from labrig.core.file_names import require_utf_8
from labrig.core.hashing import compute_key
from labrig.core.pose_parsing import load_poses
from labrig.core.progress import Progress, Step
from labrig.core.settings import parse_comma_list
from labrig.runtime.backend import select_backend
from labrig.runtime.costs import CLASSIFIER_PREDICTION_S
from labrig.sessions.importers.trials import get_imported_trials
from labrig.sessions.reporting.exports import get_csv_path, sanitize_file_name, write_exports
from labrig.sessions.scoring.metrics import add_extra_metric, load_extra_metrics
from labrig.sessions.scoring.result_sets import identify_victim, is_evaluation, save_victim_identities
from labrig.sessions.scoring.scoring import score_trials
from labrig.sessions.scoring.vlm import PROMPT_COUNT, evaluate_vlm
from labrig.sessions.storage.directory import reopen_session
from labrig.sessions.storage.records import Result, Trial
from labrig.sessions.storage.results import MAIN_RESULTS, load_results, save_results
from labrig.sessions.storage.store import SessionStore
from labrig.sessions.workflows.sweep_trials import get_sweep_trials, resolve_sweep_targets
from labrig.victims.defences.registry import LoadedDefence, load_defence
from labrig.victims.labels import get_imagenet_labels
from labrig.victims.loading import load_victim
from labrig.victims.names import CAPAA_CLASSIFIERS, expand_victim_sets
from labrig.victims.vlm import VisionLanguageModel
lazy from labrig.sessions.workflows.prints import capture_prints

PRINT_S, VLM_TRIAL_S = 0.5, 10
MAX_NAME_LENGTH, NAME_HASH_LENGTH = 60, 4


def evaluate(
    folder: Path | str,
    classifiers: Any = (),
    *,
    defences: Any = (),
    metrics: Any = (),
    lpips: bool = False,
    vlm: str | None = None,
    print_poses: Any = None,
    name: str | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> list[Result]:
    """Score a session's frames on other victims. The session's own results do not change."""
    progress, backend = progress or Progress(), select_backend(device)
    requested_names = parse_comma_list(classifiers) or ([] if vlm else CAPAA_CLASSIFIERS)
    victim_names, defence_names = expand_victim_sets(requested_names), list(map(str, parse_comma_list(defences)))
    require_utf_8([victim_names, defence_names, vlm])
    extra_metrics = load_extra_metrics(dict.fromkeys([*parse_comma_list(metrics), *(["lpips"] if lpips else [])]))
    poses = () if print_poses is None else load_poses(print_poses)
    with reopen_session(folder, repair=False) as store, backend.disable_tf32():
        name_parts = [*requested_names, *defence_names, *([vlm] if vlm else []), *(["prints"] if poses else [])]
        name = sanitize_file_name(name or "") or _create_name(name_parts, poses)
        result_sets = load_results(store)
        if not is_evaluation(name, result_sets.get(name, [])):
            raise InputError(f"name: {name!r} holds the results of a replay. Choose another name.")
        trials = _get_trials(store, result_sets.get(MAIN_RESULTS, []))
        if poses and store.metadata.kind != "craft":
            raise InputError("print-poses: only crafted images can be printed. For a session, use `labrig extend`.")
        loaded_defences: list[LoadedDefence | None] = [load_defence(text, backend) for text in defence_names] or [None]
        progress.start(_estimate_steps(len(trials), len(poses), len(loaded_defences), len(victim_names), bool(vlm)))
        if poses:
            trials = capture_prints(store, trials, poses, progress.create_counter("print", len(trials)))
        results, count_victims = [], progress.create_counter("classify", len(victim_names))
        identities = {}
        for victim_name in victim_names:  # One at a time, because a set may not fit in memory.
            victim = load_victim(victim_name, backend)
            identities[victim.name] = identify_victim(victim)
            victim_trials = resolve_sweep_targets(trials, victim.labels, progress)
            results += [*score_trials(store, victim_trials, victim, defence) for defence in loaded_defences]
            count_victims(1)
        if vlm:
            model = VisionLanguageModel(vlm, backend)
            count_prompts = progress.create_counter("vlm", PROMPT_COUNT * len(loaded_defences))
            vlm_trials = resolve_sweep_targets(trials, get_imagenet_labels(), progress)
            results += [*evaluate_vlm(store, vlm_trials, model, defence, count_prompts) for defence in loaded_defences]
        for metric in extra_metrics:
            results = add_extra_metric(store, results, metric, backend)
        save_victim_identities(store, identities, name)
        save_results(store, results, name)
        write_exports(store)
    progress.show_message(f"Written to {store.root / get_csv_path(name)}, and added to the report.")
    return results


def _estimate_steps(
    trial_count: int, pose_count: int, defence_count: int, victim_count: int, has_vlm: bool
) -> list[Step]:
    scoring_count = trial_count * max(1, pose_count) * defence_count
    steps = [
        Step("print", "photograph the prints", trial_count * pose_count * PRINT_S, phase="capture"),
        Step("classify", "classify", scoring_count * victim_count * CLASSIFIER_PREDICTION_S, phase="classify"),
        Step("vlm", "query the language model", scoring_count * VLM_TRIAL_S if has_vlm else 0, phase="classify"),
    ]
    return [step for step in steps if step.seconds]


def _create_name(parts: list[str], poses: object) -> str:
    return f"{sanitize_file_name('+'.join(parts))[:MAX_NAME_LENGTH]}-{compute_key(parts, poses)[:NAME_HASH_LENGTH]}"


def _get_trials(store: SessionStore, results: Sequence[Result]) -> list[Trial]:
    trials = list(dict.fromkeys(result.get_trial() for result in results))
    if store.metadata.kind == "import":  # Format 1 stored its imported trials without `resize`.
        trials = [replace(trial, resize="area") if trial.evidence == "captured" else trial for trial in trials]
        trials = trials or get_imported_trials(store)
    if not trials and store.metadata.kind == "sweep":
        trials = get_sweep_trials(store)
    if not trials:
        raise InputError(f"{store.root} has no attacks to score yet. Run `labrig resume` or `labrig compute` first.")
    return trials
