"""Adds methods, targets or scoring poses to a session's plan."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from labrig.core.config import merge_tables
from labrig.core.errors import InputError
from labrig.core.pose_parsing import load_poses
from labrig.core.settings import parse_comma_list
from labrig.sessions.pipeline.inputs import copy_plan_inputs, create_components, load_components
from labrig.sessions.pipeline.models import ModelCache, resolve_class_names
from labrig.sessions.plan.components import PlanComponents
from labrig.sessions.plan.loading import PlanSource, load_plan, load_stored_plan
from labrig.sessions.plan.model import Plan
from labrig.sessions.plan.trust import TrustPolicy
from labrig.sessions.storage.audit_records import AUDIT_JOB_KEY
from labrig.sessions.storage.directory import reopen_session
from labrig.sessions.storage.events import ExtendEvent
from labrig.sessions.storage.store import SessionStore
from labrig.sessions.workflows.resume import RigSource, open_session_rig

type Tables = dict[str, dict[str, Any]]


def extend(
    folder: Path | str,
    rig: RigSource = None,
    *,
    methods: Any = (),
    targets: Any = (),
    poses: Any = None,
    exemplars: Path | str | None = None,
    plan: PlanSource = None,
    trust: Iterable[str] = (),
) -> None:
    """Change the plan; `resume` or `compute` then does the new work. `plan` gives the new methods' tables."""
    with reopen_session(folder) as store:
        if AUDIT_JOB_KEY in store.metadata.job:
            raise InputError(f"{folder} is part of an audit, whose protocol is fixed. Start a session of your own.")
        if store.metadata.kind not in ("session", "import"):
            raise InputError(f"{folder} is a {store.metadata.kind}, which has no plan to extend. Start a new one.")
        if store.metadata.condition:
            raise InputError(f"{folder} is a condition, which repeats its parent's plan. Extend the parent.")
        trust_policy = TrustPolicy([*trust, *parse_comma_list(methods)])
        old = load_components(store, trust_policy)
        additions = {
            "methods": [*old.plan.methods, *parse_comma_list(methods)],
            "targets": [*old.plan.targets, *parse_comma_list(targets)],
            "scoring_poses": [*old.plan.scoring_poses, *(() if poses is None else load_poses(poses))],
        }
        given_tables = _get_given_tables(old, additions["methods"], plan, exemplars)
        new_plan = load_stored_plan(merge_tables(store.metadata.plan, additions | given_tables), trust_policy)
        new_plan = _reuse_surrogates(store, old, new_plan, given_tables)
        create_components(store, new_plan).check_trust(trust_policy)
        models = ModelCache("cpu")
        new_plan = resolve_class_names(new_plan, models)
        if new_plan.all_poses != old.plan.all_poses:
            with open_session_rig(store, rig) as opened_rig:
                if opened_rig is None:
                    raise InputError("poses: an imported session has no bench on which to capture new poses.")
                opened_rig.check_poses(new_plan.all_poses)
        copy_plan_inputs(store, _clear_stored_paths(new_plan, given_tables), models.get_labels(new_plan))
        store.log_event(ExtendEvent(methods=new_plan.methods, targets=new_plan.targets))
        store.metadata.plan = _dump_plan(new_plan, _get_used_tables(old))
        store.save_metadata()


def _get_used_tables(components: PlanComponents) -> set[str]:
    return {component.get_table_name() for component in (*components.attacks, *components.factories.values())}


def _get_given_tables(old: PlanComponents, methods: Any, source: PlanSource, exemplars: Path | str | None) -> Tables:
    """Return the table values that the user gave in this call. Tables that have results may not change."""
    given_plan = load_plan(source, methods=methods, preset=old.plan.preset) if source else None
    tables: Tables = {}
    for name, table in given_plan.tables.items() if given_plan else ():
        if values := table.model_dump(exclude_unset=True):
            if name not in _get_used_tables(old):
                # A table that is new to the session also needs its preset's values.
                preset_values = {} if name in old.plan.tables else table.model_dump(exclude={"surrogate"})
                tables[name] = preset_values | values
            elif any(value != old.plan.tables[name].model_dump()[key] for key, value in values.items()):
                raise InputError(f"{name}: the session already has results for other settings. Start a new session.")
    for name, table in (given_plan or old.plan).tables.items():
        if exemplars and "exemplars" in type(table).model_fields:
            tables.setdefault(name, {})["exemplars"] = str(exemplars)
    return tables


def _reuse_surrogates(store: SessionStore, old: PlanComponents, plan: Plan, given_tables: Tables) -> Plan:
    """Switch each new method to a surrogate that the session already has at its poses, if there is one."""

    def needs_sampling(candidate: Plan, method_name: str) -> bool:
        components = create_components(store, candidate)
        (attack,) = (attack for attack in components.attacks if attack.name == method_name)
        return not set(components.get_surrogate_keys(attack)) <= set(old.surrogate_keys)

    for attack in create_components(store, plan).attacks:
        name = attack.get_table_name()
        if "surrogate" not in attack.Settings.model_fields or (
            name in given_tables and "surrogate" in given_tables[name]
        ):
            continue
        for reference in old.factory_references.values():
            table = plan.tables[name].model_copy(update={"surrogate": reference})
            candidate = plan.model_copy(update={name: table})
            if needs_sampling(plan, attack.name) and not needs_sampling(candidate, attack.name):
                plan = candidate
    return plan


def _clear_stored_paths(plan: Plan, given_tables: Mapping[str, Mapping[str, Any]]) -> Plan:
    """A path in a stored plan was copied when it was given, and may be untrusted, so it is never read again."""
    tables = {
        name: table.model_copy(
            update={key: "" for key in table.get_input_path_keys() if key not in given_tables.get(name, {})}
        )
        for name, table in plan.tables.items()
    }
    return plan.model_copy(update=tables)


def _dump_plan(plan: Plan, used_tables: set[str]) -> dict[str, Any]:
    """Tables that are in use keep exactly their stored keys, so that their task keys stay valid."""
    stored_tables = {name: table.dump_stored_values() for name, table in plan.tables.items() if name in used_tables}
    return plan.model_dump(mode="json") | stored_tables
