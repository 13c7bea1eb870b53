"""Fine-tunes a classifier against projected light, and audits it before and after, at poses that it never saw."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from labrig.attacks.anypose.scene import SceneModel
from labrig.attacks.hardening import LabelledImages, LabelledScene, LightTrainer
from labrig.core.errors import InputError
from labrig.core.grouping import group_by
from labrig.core.pose import Pose
from labrig.core.progress import Progress, Step
from labrig.core.settings import parse_comma_list
from labrig.drivers.rig.config import load_rig_config
from labrig.drivers.rig.trust import load_trusted_rig
from labrig.runtime.backend import select_backend
from labrig.runtime.checkpoint import FileCheckpointer
from labrig.sessions.pipeline.surrogates import load_stored_surrogate
from labrig.sessions.plan.audit_protocol import select_protocol
from labrig.sessions.reporting.audit import AuditRow
from labrig.sessions.storage.events import FitEvent
from labrig.sessions.storage.inputs import load_mock_scene
from labrig.sessions.storage.metadata import MANIFEST_FILE
from labrig.sessions.storage.store import SessionStore
from labrig.sessions.workflows.audit import SCENES_DIRECTORY, run_audit
from labrig.sessions.workflows.benches import MAX_OBJECT_COUNT, Bench, BenchObject, BenchSource, create_slug
from labrig.sessions.workflows.campaign import SESSIONS_DIRECTORY, ComputeOptions, open_campaign
from labrig.sessions.workflows.labelled_images import load_labelled_images, measure_accuracy, split_images
from labrig.sessions.workflows.object_labels import find_object_label, parse_labels
from labrig.victims.classifier import Classifier
from labrig.victims.loading import load_victim
from labrig.victims.saving import get_retrained_name, require_trainable, save_classifier

DEFAULT_STEP_COUNT, DEFAULT_LEARNING_RATE = 120, 1e-4
WEIGHTS_FILE, AUDIT_DIRECTORY, CHECKPOINT_KEY = "hardened.safetensors", "audit", "checkpoint"
STEP_S = 1.5
LONE_ANGLE_OFFSET_DEG = 7.5
MIN_ANGLE_GAP_DEG = 4.0
MAX_AUDITED_POSE_COUNT = 7


@dataclass(frozen=True)
class Hardening:
    path: Path
    name: str  # Loads the hardened model.
    before: AuditRow
    after: AuditRow
    notes: list[str]


def harden(
    sessions: Iterable[Path | str],
    classifier: str,
    out: Path | str | None = None,
    *,
    images: Path | str | None = None,
    labels: Any = None,
    rig: BenchSource | None = None,
    audit_objects: Any = None,
    steps: int = DEFAULT_STEP_COUNT,
    rate: float = DEFAULT_LEARNING_RATE,
    preset: str | None = None,
    device: str = "auto",
    trust: Iterable[str] = (),
    progress: Progress | None = None,
) -> Hardening:
    """`sessions` may include the directories of audits and studies. The same call continues from a checkpoint."""
    if steps < 1 or not 0 < rate <= 1:
        raise InputError(f"steps is {steps} and rate is {rate:g}. Give at least 1 step, and a rate from 0 to 1.")
    options, stores = ComputeOptions(device=device, progress=progress or Progress()), _open_sessions(sessions)
    protocol = select_protocol(preset, _select_unseen_poses(stores))
    original = require_trainable(load_victim(classifier, select_backend(device)))
    given_labels = parse_labels(labels, len(stores))
    classes = [find_object_label(store, original, label) for store, label in zip(stores, given_labels, strict=True)]
    training_images, test_images = (
        split_images(load_labelled_images(Path(images), original)) if images else (None, None)
    )
    trained_classes = {*(label.class_index for label in classes), *(training_images.labels if training_images else ())}
    if len(trained_classes) < 2:
        raise InputError(
            "The sessions show one class, so a model that always predicts it would pass for robust. "
            "Add sessions of other objects, or clean images of other classes with --images."
        )
    with Bench(rig or load_trusted_rig(stores[0].metadata.rig, stores[0].metadata.rig_id)) as bench:
        known_labels = [str(label.class_index) if label.is_known else None for label in classes]
        objects = _create_objects(bench, stores, known_labels, audit_objects)
        settings = {
            "classifier": [classifier, original.weights_hash],
            "sessions": [[fit.model for fit in _get_fits(store).values()] for store in stores],
            "labels": [label.class_index for label in classes],
            "images": training_images and training_images.labels,
            "steps": steps,
            "rate": rate,
        }
        with open_campaign(out, "hardening", settings) as directory:
            if "@" in str(weights_path := directory / WEIGHTS_FILE):
                raise InputError(f"out: {directory} has an @, which a model's name cannot hold. Choose another.")
            if not weights_path.exists():
                scenes = [
                    LabelledScene(_load_scene(store, device, trust), label.class_index)
                    for store, label in zip(stores, classes, strict=True)
                ]
                _train_classifier(original, scenes, training_images, steps, rate, weights_path, options.progress)
            names = classifier, get_retrained_name(classifier, weights_path)
            notes = _describe_coverage(names, trained_classes, test_images, device)
            result = run_audit(names, bench, objects, protocol, directory / AUDIT_DIRECTORY, options, notes)
    before, after = (next(row for row in result.ranking if row.classifier == name) for name in names)
    return Hardening(directory, names[1], before, after, notes)


def _open_sessions(directories: Iterable[Path | str]) -> list[SessionStore]:
    paths: list[Path] = []
    for directory in map(Path, [directories] if isinstance(directories, str | Path) else directories):
        if (directory / MANIFEST_FILE).is_file():
            name = SCENES_DIRECTORY if (directory / SCENES_DIRECTORY).is_dir() else SESSIONS_DIRECTORY
            paths += sorted((directory / name).glob("[!.]*"))
        else:
            paths.append(directory)
    if not 1 <= len(paths) <= MAX_OBJECT_COUNT:
        raise InputError(f"sessions: there are {len(paths)}. Give from 1 to {MAX_OBJECT_COUNT}.")
    stores = [SessionStore(path) for path in dict.fromkeys(path.resolve() for path in paths)]
    for store in stores:
        if not (store.metadata.rig and _get_fits(store)):
            raise InputError(f"{store.root} has no fitted surrogate of a bench. Run a session there with --until fit.")
        if store.metadata.simulated != stores[0].metadata.simulated:
            raise InputError(f"Only one of {stores[0].root} and {store.root} is simulated. Use sessions of one bench.")
    return stores


def _get_fits(store: SessionStore) -> dict[Pose, FitEvent]:
    return {fit.pose: fit for fit in store.index.get_events(FitEvent)}


def _select_unseen_poses(stores: Sequence[SessionStore]) -> tuple[Pose, ...]:
    """Return the angles halfway across the widest gaps between the sampled ones, or else beside them."""
    angles = sorted({pose.angle_deg for store in stores for pose in _get_fits(store)})
    gaps = sorted(pairwise(angles), key=lambda gap: gap[0] - gap[1])[:MAX_AUDITED_POSE_COUNT]
    midpoints = sorted((low + high) / 2 for low, high in gaps if high - low >= MIN_ANGLE_GAP_DEG)
    return tuple(map(Pose, midpoints or [angles[0] - LONE_ANGLE_OFFSET_DEG, angles[-1] + LONE_ANGLE_OFFSET_DEG]))


def _create_objects(
    bench: Bench, stores: Sequence[SessionStore], labels: Sequence[str | None], selected_names: Any
) -> list[BenchObject]:
    """Return each audited object once. A simulated one is its session's own copy of the scene."""
    groups = group_by(zip(stores, labels, strict=True), lambda item: item[0].metadata.subject)
    names = list(dict.fromkeys(map(str, parse_comma_list(selected_names or ())))) or list(groups)
    if unknown_names := [name for name in names if name not in groups]:
        raise InputError(f"audit_objects: no session shows {unknown_names[0]!r}. Choose from: {', '.join(groups)}.")
    objects = []
    for name in names:
        store, label = groups[name][0]
        if len({label for _, label in groups[name]}) > 1:
            raise InputError(f"Sessions of different classes are all named {name!r}. Edit `subject` in session.json.")
        bench_object = BenchObject(name, create_slug(name), label=label)
        if bench.is_mock:
            config, asset = load_rig_config(store.metadata.rig), load_mock_scene(store)
            if not config.is_all_mock:
                raise InputError(f"rig: {store.root} is from a real bench, so it cannot be audited on the mock one.")
            bench_object = replace(bench_object, mock_config=config, asset=asset)
        objects.append(bench_object)
    bench.prompts_for_objects = True
    return objects


def _load_scene(store: SessionStore, device: str, trust: Iterable[str]) -> SceneModel:
    return SceneModel([load_stored_surrogate(store, pose, None, device, trust) for pose in _get_fits(store)])


def _train_classifier(
    classifier: Classifier,
    scenes: Sequence[LabelledScene],
    images: LabelledImages | None,
    step_count: int,
    learning_rate: float,
    weights_path: Path,
    progress: Progress,
) -> None:
    progress.start([Step("train", "train against light", step_count * STEP_S, phase="fit")])
    checkpointer = FileCheckpointer(weights_path.parent, CHECKPOINT_KEY, lambda done: progress.update("train", done))
    LightTrainer(classifier, scenes, images, step_count, learning_rate).run(checkpointer)
    save_classifier(classifier, weights_path)
    checkpointer.delete_checkpoints()
    progress.update("train", 1)


def _describe_coverage(
    names: Sequence[str], trained_classes: set[int], test_images: LabelledImages | None, device: str
) -> list[str]:
    """The audit sees only the sessions' objects, so it cannot show what training did to other images."""
    victims = [load_victim(name, select_backend(device)) for name in names]
    notes = ["The audit's poses are new, but its objects are those of the training."]
    if test_images:
        before, after = (measure_accuracy(victim, test_images) for victim in victims)
        notes.append(f"Accuracy on {len(test_images.labels)} held-out images: {before:.1%} before, {after:.1%} after.")
    if len(trained_classes) < (class_count := len(victims[0].labels)):
        notes.append(
            f"Training covered {len(trained_classes)} of {class_count} classes. Accuracy on the others is unmeasured, "
            "and may have collapsed. Give images of them with --images."
        )
    return notes
