"""Runs an image method on image files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from labrig.attacks.image.base import IMAGE_SIZE, ImageAttack
from labrig.attacks.image.crafting import run_crafting
from labrig.attacks.registry import ATTACKS
from labrig.core.errors import InputError
from labrig.core.image_files import list_images, read_image
from labrig.core.images import crop_and_resize
from labrig.core.progress import Progress
from labrig.core.settings import parse_comma_list
from labrig.runtime.validation import guard_plugin
from labrig.sessions.live.publisher import publish_live_status
from labrig.sessions.pipeline.attacked_victims import get_record_fields, prepare_victims
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.pipeline.estimates import scale_steps
from labrig.sessions.pipeline.inputs import copy_plan_inputs, load_components
from labrig.sessions.pipeline.lifecycle import record_run
from labrig.sessions.pipeline.models import ModelCache
from labrig.sessions.pipeline.phases.classify import score_and_save
from labrig.sessions.pipeline.workspace import create_attack_context
from labrig.sessions.plan.components import PlanComponents, describe_component
from labrig.sessions.plan.loading import PlanSource, load_plan
from labrig.sessions.plan.model import Plan
from labrig.sessions.plan.trust import TrustPolicy
from labrig.sessions.reporting.exports import write_exports
from labrig.sessions.session import Session
from labrig.sessions.storage.directory import create_session, resolve_output_directory
from labrig.sessions.storage.files import INPUT_PREFIX
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.records import Trial
from labrig.sessions.storage.store import SessionStore
from labrig.victims.labels import find_class, get_class_name

MAX_IMAGE_COUNT = 5000
INPUT_GROUP = "images"


class CraftJob(BaseModel):
    """The `job` in a craft's metadata. Both lists are parallel to its input images."""

    names: list[str]
    targets: list[int]


def craft(
    images: Path | str | Sequence[Path | str],
    target: Any,
    out: Path | str | None = None,
    *,
    method: str | None = None,
    plan: PlanSource = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Session:
    """Craft each image towards a target, with `method` or the plan's first image method. Targets are used in turn."""
    sources = [Path(images)] if isinstance(images, str | Path) else map(Path, images)
    paths = [*list_images(source) for source in sources]
    queries = parse_comma_list(target)
    if not 0 < len(paths) <= MAX_IMAGE_COUNT or not 0 < len(queries) <= len(paths):
        raise InputError(f"Give 1 to {MAX_IMAGE_COUNT} images, and from one target to one for each image.")
    directory, craft_plan = resolve_output_directory(out, "craft"), _create_craft_plan(plan, method)
    models = ModelCache(device, craft_plan.precision)
    metadata = SessionMetadata(kind="craft", name=directory.resolve().name)

    def copy_inputs(store: SessionStore) -> None:
        squares = (crop_and_resize(read_image(path, background_level=255), IMAGE_SIZE, IMAGE_SIZE) for path in paths)
        metadata.inputs[INPUT_GROUP] = [store.save_image(INPUT_PREFIX, square) for square in squares]
        labels = models.get_labels(craft_plan)
        targets = [find_class(query, labels, "target") for query in queries]
        image_targets = [targets[index % len(targets)] for index in range(len(paths))]
        metadata.job = CraftJob(names=[path.stem for path in paths], targets=image_targets).model_dump()
        resolved_plan = load_plan(craft_plan, targets=targets)
        metadata.plan = resolved_plan.model_dump(mode="json")
        copy_plan_inputs(store, resolved_plan, labels)
        models.load_for_attacks(PlanComponents(resolved_plan))

    with create_session(directory, metadata, copy_inputs) as store:
        run_craft(store, load_components(store, TrustPolicy()), models, progress or Progress())
    return Session(directory)


def run_craft(store: SessionStore, components: PlanComponents, models: ModelCache, progress: Progress) -> None:
    attack = next(attack for attack in components.attacks if isinstance(attack, ImageAttack))
    job, images = CraftJob.model_validate(store.metadata.job), store.metadata.inputs[INPUT_GROUP]
    models.pin_weights(store)
    steps = attack.estimate_crafting(len(set(job.targets)), len(images))
    with publish_live_status(store, progress, None) as progress, record_run(store), models.backend.disable_tf32():
        victim_names = components.plan.classifiers
        steps = [replace(step, phase="generate", victim_names=victim_names) for step in steps]
        progress.start(scale_steps(steps, models))
        run = RunContext(store, components, models, progress)
        with guard_plugin(describe_component(attack)):
            context = create_attack_context(run, attack, victim_names, surrogate_keys=[])
            crafted_images = run_crafting(attack, context, images, job.targets)
        gradient_fields = get_record_fields(prepare_victims(run, attack, victim_names))
        trials = [
            Trial(
                method=attack.name,
                variant=attack.variant,
                source_names=victim_names,
                target=target,
                target_name=get_class_name(models.get_labels(components.plan), target),
                pattern=crafted_image,
                pattern_name=name,
                frame=crafted_image,
                reference=image,
                evidence="digital",
                **gradient_fields,
            )
            for name, image, target, crafted_image in zip(job.names, images, job.targets, crafted_images, strict=True)
        ]
        score_and_save(run, trials)
        write_exports(store)


def _create_craft_plan(source: PlanSource, method: str | None) -> Plan:
    """Return a plan with one image method, whose classifiers are that method's."""
    candidates = [method] if method else [*load_plan(source).methods, *Plan().methods]
    image_methods = [name for name in candidates if issubclass(ATTACKS.resolve(name, "method"), ImageAttack)]
    if not image_methods:
        raise InputError(f"method: {method} makes patterns, not images. Use a subclass of labrig.ImageAttack.")
    plan = load_plan(source, methods=image_methods[:1])
    (classifiers,) = PlanComponents(plan).attacks[0].get_victim_groups()
    return load_plan(plan, classifiers=classifiers)
