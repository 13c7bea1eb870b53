"""Runs the attacks through the surrogates, and then their feedback rounds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from labrig.attacks.base import Attack
from labrig.attacks.registry import CONTROL_METHODS
from labrig.core.errors import InputError, wrap_plugin_errors
from labrig.core.images import render_heat_map
from labrig.core.progress import Step
from labrig.runtime.costs import CLASSIFIER_GRADIENT_S, CLASSIFIER_PREDICTION_S
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.pipeline.controls import add_random_controls
from labrig.sessions.pipeline.feedback import (
    get_capture_step_key,
    get_feedback_rounds,
    get_round_topic,
    run_feedback_rounds,
)
from labrig.sessions.pipeline.generation import PatternGenerator, mark_failed_patterns
from labrig.sessions.pipeline.phases.base import GREY_FRAMES_PER_BATCH, BenchCosts, Phase
from labrig.sessions.pipeline.tasks import TaskSpec, split_progress
from labrig.sessions.plan.components import PlanComponents, describe_component
from labrig.sessions.storage.files import PICTURE_PREFIX
from labrig.sessions.storage.outputs import ATTENTION_TOPIC, AttentionOutput
from labrig.victims.attention import compute_attention_map

PREPARATION_GRADIENT_COUNT = 20  # The cost of a victim's rewrites, gradient check and attention map.


class GeneratePhase(Phase):
    name = "generate"

    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        steps = estimate_attacks(components.attacks)
        frame_s = costs.settled_frame_s + len(components.plan.classifiers) * CLASSIFIER_PREDICTION_S
        for number, attacks in get_feedback_rounds(components.attacks).items():
            pose_count = len({*attack.get_surrogate_poses() for attack in attacks})
            frame_count = pose_count * (sum(attack.count_patterns() for attack in attacks) + GREY_FRAMES_PER_BATCH)
            key, label = get_capture_step_key(number), f"capture feedback {number}"
            steps.append(costs.estimate_capture(key, label, frame_count, frame_s, pose_count))
            steps += [
                Step(
                    get_round_topic(attack, number),
                    f"{attack.name}: round {number}",
                    attack.estimate_refinement_seconds(),
                    victim_names=_get_victim_names(attack),
                )
                for attack in attacks
            ]
        return steps

    def run(self, run: RunContext) -> None:
        methods = [attack for attack in run.components.attacks if attack.name not in CONTROL_METHODS]
        run_attacks(run, methods)
        render_attention_maps(run)
        run_feedback_rounds(run)
        mark_failed_patterns(run)
        run_attacks(run, [attack for attack in run.components.attacks if attack not in methods])
        add_random_controls(run, run.patterns)


def estimate_attacks(attacks: Sequence[Attack]) -> list[Step]:
    """The first step that needs a victim's gradients also pays for its preparation."""
    steps: list[Step] = []
    prepared_names: set[str] = set()
    for attack in attacks:
        with wrap_plugin_errors(describe_component(attack)):
            names = _get_victim_names(attack)
            attack_steps = [replace(step, victim_names=names) for step in attack.estimate_steps() if step.seconds]
        if attack_steps and attack.needs_gradients:
            preparation_s = len(set(names) - prepared_names) * PREPARATION_GRADIENT_COUNT * CLASSIFIER_GRADIENT_S
            attack_steps[0] = replace(attack_steps[0], seconds=attack_steps[0].seconds + preparation_s)
            prepared_names.update(names)
        steps += attack_steps
    return steps


def _get_victim_names(attack: Attack) -> tuple[str, ...]:
    return tuple(dict.fromkeys(*group for group in attack.get_victim_groups()))


def run_attacks(run: RunContext, attacks: Sequence[Attack]) -> None:
    for attack in attacks:
        groups = attack.get_victim_groups()
        for index, victim_names in enumerate(groups):
            generator = PatternGenerator(run, attack, tuple(victim_names))
            run.patterns += generator.generate_patterns(split_progress(index, len(groups)))


def render_attention_maps(run: RunContext) -> None:
    """Store, for the report, each classifier's attention on the first fit's grey frame."""
    if not (fit := next(iter(run.fits.values()), None)):
        return

    def compute(names: list[str], *_: object) -> list[AttentionOutput]:
        frame = run.store.load_image(fit.grey)
        with suppress(InputError):
            attention = compute_attention_map(run.models.get_victim(names[0]), frame).cpu().numpy()
            overlay = frame // 2 + render_heat_map(attention, 1) // 2
            return [AttentionOutput(classifier=names[0], picture=run.store.save_image(PICTURE_PREFIX, overlay))]
        return [AttentionOutput()]

    run.tasks.run_cached_tasks(TaskSpec(ATTENTION_TOPIC, fit.grey, AttentionOutput), run.plan.classifiers, compute)
