"""Scores trials by a vision-language model's answers (RFCoA's Table 5)."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from labrig.core.errors import InputError
from labrig.core.images import crop_to_square
from labrig.core.progress import ProgressCounter
from labrig.sessions.scoring.metrics import compute_image_metrics
from labrig.sessions.storage.records import Result, Trial
from labrig.sessions.storage.store import SessionStore
from labrig.victims.defences.registry import LoadedDefence
from labrig.victims.labels import get_class_name, get_imagenet_labels
from labrig.victims.vlm import ENHANCED_PROMPT, VLM_TASKS, VisionLanguageModel, VlmTask, mentions_class

PROMPT_COUNT = 2 * len(VLM_TASKS)
CACHE_BATCH_SIZE = 8


class _Query(NamedTuple):
    path: str
    prompt: str

    @property
    def cache_key(self) -> str:
        return f"{self.path}|{self.prompt}"


def evaluate_vlm(
    store: SessionStore,
    trials: Sequence[Trial],
    model: VisionLanguageModel,
    defence: LoadedDefence | None,
    count_prompts: ProgressCounter,
) -> list[Result]:
    """The clean image gets the same prompt, so a model that only repeats the hint scores no success."""
    trials = [trial for trial in trials if trial.target is not None or trial.true_label is not None]
    if not trials:
        raise InputError("vlm: an answer is scored against a target or a true label, and this session has neither.")
    results = []
    for task, is_enhanced in itertools.product(VLM_TASKS, (False, True)):
        task_trials = [trial for trial in trials if trial.target is not None or not is_enhanced]
        answer_pairs = _get_answers(store, task_trials, model, defence, task, is_enhanced)
        victim_name = f"{model.name} {task.name}, enhanced" if is_enhanced else f"{model.name} {task.name}"
        rows = zip(task_trials, answer_pairs, compute_image_metrics(store, task_trials), strict=True)
        for trial, (clean_answer, answer), metrics in rows:
            is_clean_fooled, is_fooled = (_is_fooled(trial, text) for text in (clean_answer, answer))
            exclusion = ""
            if trial.is_unmoved:
                exclusion = "attack_failed"
            elif is_clean_fooled:
                exclusion = "misread" if trial.target is None else "already_target"
            results.append(
                Result(
                    **vars(trial),
                    **metrics,
                    classifier=victim_name,
                    defence=defence.name if defence else "",
                    clean_label=None,
                    clean_name=clean_answer,
                    predicted=None,
                    predicted_name=answer,
                    confidence=None,
                    success=None if trial.evidence == "predicted" else is_fooled and not exclusion,
                    excluded=exclusion,
                )
            )
        count_prompts(1)
    return results


def _get_answers(
    store: SessionStore,
    trials: Sequence[Trial],
    model: VisionLanguageModel,
    defence: LoadedDefence | None,
    task: VlmTask,
    is_enhanced: bool,
) -> list[list[str]]:
    """Return each trial's answers for its reference and for its frame."""

    def answer_queries(queries: list[_Query]) -> Iterable[str]:
        for query in queries:
            image = store.load_image(query.path)
            image = defence.apply(image[None])[0] if defence else image
            yield model.generate_answer(crop_to_square(image), query.prompt, task.max_token_count)

    query_pairs = []
    for trial in trials:
        prompt = (
            ENHANCED_PROMPT.format(prompt=task.prompt, target_name=trial.target_name) if is_enhanced else task.prompt
        )
        query_pairs.append([_Query(path, prompt) for path in (trial.reference, trial.frame)])
    topic: str | None = f"answers {model.name}"
    if defence:
        topic = f"{topic} {defence.name}" if defence.is_built_in else None
    queries = {query.cache_key: query for pair in query_pairs for query in pair}
    answers = store.get_or_compute(topic, queries, answer_queries, CACHE_BATCH_SIZE)
    return [[answers[query.cache_key] for query in pair] for pair in query_pairs]


def _is_fooled(trial: Trial, answer: str) -> bool:
    if trial.target is None:
        return not mentions_class(answer, _add_synonyms(trial.true_label, trial.true_name))
    return mentions_class(answer, _add_synonyms(trial.target, trial.target_name))


def _add_synonyms(class_index: int | None, name: str) -> str:
    labels = get_imagenet_labels()
    if class_index is not None and class_index < len(labels) and get_class_name(labels, class_index) == name:
        return labels[class_index]
    return name
