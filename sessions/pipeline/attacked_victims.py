"""Prepares victims for a gradient attack: checks their gradients on the scene, and replaces unusable ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from labrig.attacks.base import Attack
from labrig.core.hashing import compute_key
from labrig.runtime.tensors import crop_center, to_tensor
from labrig.sessions.pipeline.context import RunContext
from labrig.victims.base import DifferentiableVictim, Victim
from labrig.victims.gradients.selection import GradientChoice, apply_choice, choose_gradients
from labrig.victims.probes import create_probe_frames

CHECK_TOPIC = "gradient check"
CHECKED_FRAME_COUNT = 2
CRAFT_INPUT_GROUP = "images"
MODE_DESCRIPTIONS = {
    "exact": "its own gradients",
    "straight-through": "a straight-through estimate",
    "transfer": "gradients transferred from {substitutes}",
    "queries": "gradients estimated from queries on the surrogate's frames",
}


class AttackedVictim(NamedTuple):
    victim: Victim
    choice: GradientChoice


def prepare_victims(run: RunContext, attack: Attack, names: Sequence[str]) -> list[AttackedVictim]:
    """An attack that needs no gradients gets its victims as they were loaded."""
    if attack.needs_gradients:
        return [_prepare_victim(run, name) for name in names]
    return [AttackedVictim(victim, GradientChoice(mode="exact")) for victim in run.models.get_victims(names)]


@contextmanager
def blame_invalid_logits(victims: Sequence[AttackedVictim]) -> Iterator[None]:
    """On a GPU, NaN logits are only recorded during an attack. Report them before anything that they caused."""
    try:
        yield
    finally:
        for victim, _ in victims:
            if isinstance(victim, DifferentiableVictim):
                victim.require_valid_logits()


def extend_settings_key(run: RunContext, victims: Sequence[AttackedVictim], settings_key: object) -> object:
    """Add the fallbacks to a task's key. With exact gradients, the key stays as released sessions have it."""
    choices = [victim.choice for victim in victims]
    if all(choice.mode == "exact" for choice in choices):
        return settings_key
    return settings_key, choices, run.plan.substitutes


def get_record_fields(victims: Sequence[AttackedVictim]) -> dict[str, Any]:
    """Return the fields of a PatternRecord that say which gradients made it."""
    modes = dict.fromkeys(victim.choice.mode for victim in victims if victim.choice.is_usable)
    return {
        "gradients": "+".join(mode for mode in modes if mode != "exact"),
        "unattacked_names": tuple(victim.name for victim, choice in victims if not choice.is_usable),
    }


def _prepare_victim(run: RunContext, name: str) -> AttackedVictim:
    """The session stores the choice, so that each attack, and each machine that continues it, uses the same."""
    topic = f"{CHECK_TOPIC} {compute_key(run.plan.gradients, run.plan.substitutes)}"
    key = (run.store.root, topic, name)
    if key not in run.models.attacked_victims:
        frames = _load_clean_frames(run)
        victim = run.models.get_victim(name).focus_on_object(frames)
        load_substitutes = cache(lambda: run.models.get_substitutes(run.plan, name))

        def choose(_: object) -> list[GradientChoice]:
            return [choose_gradients(victim, frames[:CHECKED_FRAME_COUNT], run.plan.gradients, load_substitutes)]

        choice = GradientChoice(**run.store.get_or_compute(topic, {name: name}, choose, batch_size=1)[name])
        run.models.attacked_victims[key] = AttackedVictim(apply_choice(victim, choice, load_substitutes), choice)
        for note in [*victim.assumptions, *_describe_choice(run, name, choice)]:
            run.log_note(note)
    return run.models.attacked_victims[key]


def _load_clean_frames(run: RunContext) -> list[Tensor]:
    """Return each sampled pose's grey frame or, in a craft, the first input images."""
    grey_images = {key.pose: fit.grey for key, fit in run.fits.items()}
    images = grey_images.values() or run.store.metadata.inputs.get(CRAFT_INPUT_GROUP, [])[:CHECKED_FRAME_COUNT]
    device = run.models.backend.device
    frames = [crop_center(to_tensor(run.store.load_image(image), device)) for image in images]
    return frames or [create_probe_frames(1, device)]


def _describe_choice(run: RunContext, name: str, choice: GradientChoice) -> list[str]:
    substitutes = ", ".join(run.plan.get_substitute_names(name))
    source = MODE_DESCRIPTIONS[choice.mode].format(substitutes=substitutes)
    cause = f"its gradients {choice.problem}" if choice.problem else f'gradients = "{choice.mode}"'
    if not choice.is_usable:
        outcome = "no fallback works" if run.plan.gradients == "auto" else "that mode does not work"
        return [
            f"{name} could not be attacked: {cause}, and {outcome}. "
            "Its cells are excluded, because they are no evidence of robustness."
        ]
    return [] if choice.mode == "exact" else [f"{name}: {cause}, so attacks use {source}."]
