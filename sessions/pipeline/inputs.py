"""Connects a plan's components to a session's stored inputs."""

from collections.abc import Iterator, Sequence

from labrig.core.components import DEFAULT_SURROGATE, Component, InputImage
from labrig.core.errors import wrap_plugin_errors
from labrig.sessions.plan.components import PlanComponents, describe_component
from labrig.sessions.plan.loading import load_stored_plan
from labrig.sessions.plan.model import Plan
from labrig.sessions.plan.trust import TrustPolicy
from labrig.sessions.storage.inputs import get_stored_inputs, save_inputs
from labrig.sessions.storage.store import SessionStore

IMPORT_SURROGATE = "pcnet"  # Imported frames are ordinary training pairs, with no fringes.


def create_components(store: SessionStore, plan: Plan) -> PlanComponents:
    default_surrogate = IMPORT_SURROGATE if store.metadata.kind == "import" else DEFAULT_SURROGATE
    return PlanComponents(plan, get_stored_inputs(store), default_surrogate)


def load_components(store: SessionStore, trust: TrustPolicy) -> PlanComponents:
    """Every run uses the stored plan, even the first, so that all runs compute the same task keys."""
    components = create_components(store, load_stored_plan(store.metadata.plan, trust))
    components.check_trust(trust)
    return components


def copy_plan_inputs(store: SessionStore, plan: Plan, labels: Sequence[str]) -> None:
    """Copy the images that the plan's path settings name into the session."""
    components = create_components(store, plan)
    for component in (*components.attacks, *components.factories.values()):
        save_inputs(store, _read_inputs(component, labels))


def _read_inputs(component: Component, labels: Sequence[str]) -> Iterator[InputImage]:
    with wrap_plugin_errors(describe_component(component), passthrough=(OSError,)):
        yield from component.read_inputs(labels)
