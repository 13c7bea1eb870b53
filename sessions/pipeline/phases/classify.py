"""Scores every trial, and stores the results."""

from dataclasses import replace

from labrig.core.progress import Step
from labrig.runtime.costs import CLASSIFIER_PREDICTION_S
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.pipeline.phases.base import BenchCosts, Phase
from labrig.sessions.pipeline.phases.capture import count_scoring_frames
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.scoring.metrics import add_extra_metric, load_extra_metrics
from labrig.sessions.scoring.result_sets import identify_victim, save_victim_identities
from labrig.sessions.scoring.scoring import score_trials
from labrig.sessions.scoring.trials import get_captured_trials
from labrig.sessions.storage.records import Result, Trial
from labrig.sessions.storage.results import save_results
from labrig.victims.labels import get_class_name


class ClassifyPhase(Phase):
    name = "classify"

    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        names = components.plan.classifiers + components.plan.victims
        seconds = count_scoring_frames(components) * len(names) * CLASSIFIER_PREDICTION_S
        return [Step(self.name, "classify", seconds, victim_names=names)]

    def run(self, run: RunContext) -> None:
        plan, trials = run.plan, self.get_trials(run)
        if plan.true_label is not None:
            true_name = get_class_name(run.models.get_labels(plan), int(plan.true_label))
            trials = [replace(trial, true_label=int(plan.true_label), true_name=true_name) for trial in trials]
        score_and_save(run, trials)

    def get_trials(self, run: RunContext) -> list[Trial]:
        return [
            *get_captured_trials(run.store, pattern.record, run.plan.all_poses, pattern.attack.get_surrogate_poses())
            for pattern in run.patterns
        ]


def score_and_save(run: RunContext, trials: list[Trial]) -> None:
    """Score each trial on the plan's classifiers and victims, and on the ones that its attack used."""
    plan, victim_names = run.plan, run.components.victim_names
    results: list[Result] = []
    count_victims = run.progress.create_counter(ClassifyPhase.name, len(victim_names))
    for victim in run.models.get_victims(victim_names):
        scores_every_trial = victim.name in plan.classifiers + plan.victims
        victim_trials = [trial for trial in trials if scores_every_trial or victim.name in trial.source_names]
        results += score_trials(run.store, victim_trials, victim)
        run.progress.show_records(results)
        count_victims(1)
    for metric in load_extra_metrics(plan.metrics):
        results = add_extra_metric(run.store, results, metric, run.models.backend)
    save_victim_identities(run.store, {name: identify_victim(run.models.get_victim(name)) for name in victim_names})
    save_results(run.store, results)
