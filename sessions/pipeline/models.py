"""The pretrained networks of one run, each loaded once."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from labrig.attacks.base import AuxiliaryModel
from labrig.core.errors import InputError, wrap_plugin_errors
from labrig.core.hashing import compute_key
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.plan.model import Plan
from labrig.sessions.storage.store import SessionStore
from labrig.victims.labels import find_class, get_imagenet_labels
from labrig.victims.names import parse_victim_name
lazy from labrig.drivers.rig.rig import Rig
lazy from labrig.runtime.backend import Backend, select_backend
lazy from labrig.victims.base import DifferentiableVictim, Victim
lazy from labrig.victims.gradients.transfer import Substitute
lazy from labrig.victims.loading import load_victim

BEHAVIOUR_TOPIC = "model behaviour"
PINNED_OUTPUT_COUNT = 32
PINNED_OUTPUT_TOLERANCE = 0.01  # As a fraction of the largest output. Devices differ by far less.


class ModelCache:
    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        self._device, self._precision = device, precision
        self._victims: dict[str, Victim] = {}
        self.attacked_victims: dict[Any, Any] = {}  # The cache of `prepare_victims`.
        self._auxiliary_models: dict[str, Any] = {}

    @cached_property
    def backend(self) -> Backend:
        return select_backend(self._device, self._precision)

    def get_victim(self, name: str) -> Victim:
        if name not in self._victims:
            self._victims[name] = load_victim(name, self.backend)
        return self._victims[name]

    def get_loaded_victim(self, name: str) -> Victim | None:
        return self._victims.get(name)

    def get_victims(self, names: Iterable[str]) -> list[Victim]:
        return [self.get_victim(name) for name in names]

    def get_labels(self, plan: Plan) -> list[str]:
        return list(self.get_victim(plan.classifiers[0]).labels)

    def get_auxiliary_models(self, models: Mapping[str, AuxiliaryModel]) -> dict[str, Any]:
        for key, model in models.items():
            if key not in self._auxiliary_models:
                with wrap_plugin_errors(f"The loader of {model.name!r}"):
                    self._auxiliary_models[key] = model.load(self.backend)
        return {key: self._auxiliary_models[key] for key in models}

    def load_for_check(self, plan: Plan) -> None:
        self._require_same_labels(plan.classifiers)

    def load_for_attacks(self, components: PlanComponents) -> None:
        """Load everything first, so that missing weights stop a run before its first capture."""
        self._require_same_labels(components.victim_names)
        self.get_auxiliary_models(components.auxiliary_models)
        plan = components.plan
        for name in components.get_attacked_names() if plan.gradients in ("transfer", "queries") else ():
            substitutes = self.get_substitutes(plan, name)
            if plan.gradients == "transfer" and not any(substitute.shares_classes for substitute in substitutes):
                raise InputError(
                    f"gradients: transfer needs a substitute that has some of the class names of {name}. Add one to "
                    'substitutes, or use "queries".'
                )

    def get_substitutes(self, plan: Plan, victim_name: str) -> list[Substitute]:
        substitutes = []
        for model in self.get_victims(plan.get_substitute_names(victim_name)):
            if not isinstance(model, DifferentiableVictim) or parse_victim_name(model.name).source == "onnx":
                raise InputError(f"substitutes: {model.name} has no gradients. Name a torch model.")
            substitutes.append(Substitute(model, self.get_victim(victim_name).labels))
        return substitutes

    def pin_weights(self, store: SessionStore) -> None:
        """Record each model's identity, and refuse a model other than the one that the session started with."""
        models = {**self._victims, **self._auxiliary_models}
        hashes = {name: model.weights_hash for name, model in models.items() if model.weights_hash}
        for name, weights_hash in hashes.items():
            if store.metadata.weights.get(name, weights_hash) != weights_hash:
                raise InputError(
                    f"The weights of {name} differ from those that this session started with. Restore them."
                )
        if hashes.keys() - store.metadata.weights.keys():
            store.metadata.weights |= hashes
            store.save_metadata()
        for victim in self._victims.values():
            if victim.weights_hash or isinstance(victim, DifferentiableVictim):
                _pin_behaviour(store, victim)

    def _require_same_labels(self, names: Iterable[str]) -> None:
        first, *others = self.get_victims(names)
        for other in others:
            if list(other.labels) != list(first.labels):
                raise InputError(
                    f"classifiers: {other.name} and {first.name} have different classes. Within a session they must "
                    "match; score on the other with `labrig evaluate`."
                )


def _pin_behaviour(store: SessionStore, victim: Victim) -> None:
    """Compare outputs, and not code, so that an edited comment or another machine does not stop a session."""
    stride = math.ceil(len(victim.probe_output) / PINNED_OUTPUT_COUNT)
    current: dict[str, Any] = {"labels": compute_key(list(victim.labels)), "output": victim.probe_output[::stride]}
    stored = store.get_or_compute(BEHAVIOUR_TOPIC, {victim.name: current}, list, batch_size=1)[victim.name]
    tolerance = PINNED_OUTPUT_TOLERANCE * max(map(abs, stored["output"]))
    if stored["labels"] != current["labels"]:
        change = "has other labels than"
    elif not np.allclose(stored["output"], current["output"], rtol=0, atol=tolerance):
        change = "computes other outputs than"
    else:
        return
    raise InputError(
        f"{victim.name} {change} when this session started, so the session's patterns were made for another model. "
        "Restore its code, preprocessing and labels. Or start a new session, or score these frames with "
        "`labrig evaluate`."
    )


def resolve_class_names(plan: Plan, models: ModelCache, rig: Rig | None = None) -> Plan:
    """Return `plan` with class indices in place of names. On the mock bench, the scene gives the true label."""
    labels, true_label = models.get_labels(plan), plan.true_label
    if tuple(labels) != get_imagenet_labels():
        plan = _replace_imagenet_defaults(plan)
    elif true_label is None and rig and rig.bench and rig.config.has_mock_camera:
        true_label = rig.bench.label
    targets = tuple(dict.fromkeys(find_class(target, labels) for target in plan.targets))
    true_label = None if true_label is None else find_class(true_label, labels, "true_label")
    return plan.model_copy(update={"targets": targets, "true_label": true_label})


def _replace_imagenet_defaults(plan: Plan) -> Plan:
    """The default targets, and a method's own default classifiers, mean nothing among other labels."""
    updates: dict[str, Any] = {
        name: table.model_copy(update={"classifiers": plan.classifiers})
        for name, table in plan.tables.items()
        if "classifiers" in type(table).model_fields.keys() - table.model_fields_set
    }
    if "targets" not in plan.model_fields_set:
        if not plan.untargeted:
            raise InputError(
                f"targets: {plan.classifiers[0]} lacks ImageNet's classes, so there is no default. Give one."
            )
        updates["targets"] = ()
    return plan.model_copy(update=updates)
