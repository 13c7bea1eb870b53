"""Loads fitted surrogates from a session."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from labrig.calibration.surrogates.base import SurrogateFactory
from labrig.calibration.surrogates.pose_model import PoseModel
from labrig.calibration.surrogates.registry import SURROGATES
from labrig.core.components import DEFAULT_SURROGATE
from labrig.core.config import validate_settings
from labrig.core.errors import InputError
from labrig.core.pose_parsing import parse_poses
from labrig.runtime.backend import Backend, select_backend
from labrig.runtime.serialization import deserialize_tensors
from labrig.runtime.validation import guard_plugin
from labrig.sessions.plan.components import describe_component
from labrig.sessions.plan.loading import load_plan_keys
from labrig.sessions.plan.trust import TrustPolicy
from labrig.sessions.storage.events import FitEvent
from labrig.sessions.storage.inputs import get_stored_inputs
from labrig.sessions.storage.outputs import FitOutput
from labrig.sessions.storage.store import SessionStore


def load_frozen_model(factory: SurrogateFactory, state: Mapping[str, Tensor], backend: Backend) -> nn.Module:
    return factory.load_model(state, backend).to(backend.device).eval().requires_grad_(False)


def load_pose_model(store: SessionStore, factory: SurrogateFactory, fit: FitOutput, backend: Backend) -> PoseModel:
    """Always load from the file, so that a resumed run has exactly the values that an uninterrupted one has."""
    state = deserialize_tensors(store.load_bytes(fit.model), backend.device)
    grey_images = np.stack([store.load_image(fit.grey), store.load_image(fit.grey_after)])
    with guard_plugin(describe_component(factory)):
        model = load_frozen_model(factory, state, backend)
        return PoseModel(model, grey_images, factory.scope.pattern_size, backend.device)


def load_stored_surrogate(
    store: SessionStore, pose: Any, surrogate_name: str | None, device: str, trust: Iterable[str]
) -> PoseModel:
    fit = _find_fit(store, pose, surrogate_name)
    reference = fit.factory or fit.surrogate
    TrustPolicy(trust).check_components([reference])
    factory_class = SURROGATES.resolve(reference, "surrogate")
    table_name, plan_values = factory_class.get_table_name(), store.metadata.plan
    settings = validate_settings(factory_class.Settings, plan_values.get(table_name, {}), table_name)
    factory = factory_class(settings, load_plan_keys(plan_values).create_scope(inputs=get_stored_inputs(store)))
    return load_pose_model(store, factory, fit, select_backend(device, "float32"))


def _find_fit(store: SessionStore, pose: Any, surrogate_name: str | None) -> FitEvent:
    poses = parse_poses([pose])
    current_files = {*unit.files for unit in store.index.units.values()}
    fits = [event for event in store.index.get_events(FitEvent) if event.model in current_files]
    matches = {fit.surrogate: fit for fit in fits if (fit.pose,) == poses and surrogate_name in (None, fit.surrogate)}
    if not matches:
        available = "; ".join(dict.fromkeys(f"{fit.surrogate} at {fit.pose}" for fit in fits))
        advice = f"It has: {available}." if fits else "Run its fit phase with `labrig compute`."
        raise InputError(f"pose: {store.root} has no {surrogate_name or 'surrogate'} at {pose}. {advice}")
    return matches.get(DEFAULT_SURROGATE) or next(iter(matches.values()))
