"""Builds a validated Plan from a preset, a file or a table, and overrides."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from labrig.attacks.registry import ATTACKS
from labrig.calibration.surrogates.registry import SURROGATES
from labrig.core.components import Component
from labrig.core.config import describe_unknown_key, merge_tables, read_toml, validate_settings
from labrig.core.errors import InputError
from labrig.core.settings import Settings, lowercase_keys, parse_comma_list
from labrig.sessions.plan.components import create_attacks, get_surrogate_references, resolve_classes
from labrig.sessions.plan.model import Plan
from labrig.sessions.plan.presets import DEFAULT_PRESET, PRESETS
from labrig.sessions.plan.trust import TrustPolicy

type PlanSource = Plan | Mapping[str, Any] | Path | str | None


def load_plan(source: PlanSource = None, /, **overrides: Any) -> Plan:
    """Apply a preset, then a plan file or table, then the overrides that are not None."""
    if isinstance(source, Plan):
        values = source.get_explicit_values()
    else:
        values = lowercase_keys(read_toml(Path(source)) if isinstance(source, str | Path) else source or {})
    overrides = {key: value for key, value in overrides.items() if value is not None}
    plan = _PlanBuilder(merge_tables(values, overrides), TrustPolicy(), unused_methods=values.get("methods")).build()
    if isinstance(source, str | Path):
        return _resolve_relative_paths(plan, Path(source).resolve().parent, overrides)
    return plan


def load_stored_plan(values: Mapping[str, Any], trust: TrustPolicy) -> Plan:
    """Load a session's plan, importing only what `trust` allows. The preset does not apply to tables that it has."""
    return _PlanBuilder(lowercase_keys(values), trust, is_stored=True).build()


def load_plan_keys(values: Mapping[str, Any]) -> Plan:
    """Validate only the top-level keys. This imports no component."""
    return validate_settings(Plan, {key: value for key, value in values.items() if key in Plan.model_fields})


def set_table_values(plan: Plan, key: str, value: Any) -> Plan:
    """Return `plan` with `key` set in every table that has that key."""
    tables = {name: {key: value} for name, table in plan.tables.items() if key in type(table).model_fields}
    return load_plan(plan, **tables)


class _PlanBuilder:
    """`unused_methods` may have tables in `values` although an override has removed them from `methods`."""

    def __init__(
        self, values: dict[str, Any], trust: TrustPolicy, is_stored: bool = False, unused_methods: Any = None
    ) -> None:
        self._values, self._trust, self._is_stored = values, trust, is_stored
        self._unused_methods = parse_comma_list(unused_methods or ())
        self._preset = str(values.get("preset", DEFAULT_PRESET)).lower()
        if self._preset not in PRESETS:
            raise InputError(f"preset: there is no {self._preset!r}. Use one of: {', '.join(PRESETS)}.")
        self._tables: dict[str, Settings] = {}

    def build(self) -> Plan:
        # A preset's scoring poses complement its own sampled poses.
        preset_values = PRESETS[self._preset] | ({"scoring_poses": ()} if "poses" in self._values else {})
        plan = load_plan_keys(preset_values | self._values | {"preset": self._preset})
        plan.model_fields_set.intersection_update(self._values)
        self._trust.check_components([*plan.methods, *plan.metrics])
        self._add_tables(resolve_classes(ATTACKS, [*ATTACKS.built_ins, *plan.methods], "methods").values())
        surrogates = list(get_surrogate_references(create_attacks(plan.model_copy(update=self._tables))).values())
        self._trust.check_components(surrogates)
        self._add_tables(resolve_classes(SURROGATES, [*SURROGATES.built_ins, *surrogates], "surrogate").values())
        self._refuse_unknown_keys()
        return plan.model_copy(update={name: table for name, table in self._tables.items() if type(table).model_fields})

    def _add_tables(self, component_classes: Iterable[type[Component]]) -> None:
        for component_class in component_classes:
            name = component_class.get_table_name()
            if name not in self._tables and not hasattr(Plan, name) and name not in Plan.model_fields:
                self._tables[name] = self._validate_table(component_class)
            elif type(self._tables.get(name)) is not component_class.Settings:
                raise InputError(f"{component_class.name}: the plan already has a key {name!r}. Use another name.")

    def _validate_table(self, component_class: type[Component]) -> Settings:
        name = component_class.get_table_name()
        explicit_values = self._values.get(name, {})
        if isinstance(explicit_values, Settings):
            explicit_values = explicit_values.model_dump(exclude_unset=True)
        if not isinstance(explicit_values, Mapping):
            raise InputError(f"{name}: it should be a table, such as [{name}], not {explicit_values!r}.")
        ignores_preset = self._is_stored and name in self._values
        preset_values = {} if ignores_preset else component_class.presets.get(self._preset, {})
        explicit_values = lowercase_keys(explicit_values)
        settings = validate_settings(component_class.Settings, lowercase_keys(preset_values) | explicit_values, name)
        preset_keys = [key for key in settings.model_fields_set if key.lower() not in explicit_values]
        settings.model_fields_set.difference_update(preset_keys)
        return settings

    def _refuse_unknown_keys(self) -> None:
        known_keys = [*Plan.model_fields, *self._tables]
        unknown_keys = [key for key in self._values if key not in known_keys]
        for name in self._unused_methods if unknown_keys else ():
            with suppress(InputError, ValueError):
                unknown_keys.remove(ATTACKS.resolve(str(name), "methods").get_table_name())
        if messages := [
            f"{key}: {describe_unknown_key(key, known_keys)}" for key in unknown_keys if key not in ATTACKS
        ]:
            raise InputError("\n".join(messages))


def _resolve_relative_paths(plan: Plan, plan_directory: Path, overrides: Mapping[str, Any]) -> Plan:
    """Paths in a plan file are relative to that file, and overrides to the working directory."""
    tables = {}
    for name, table in plan.tables.items():
        overridden_keys = lowercase_keys(overrides.get(name, {}))
        keys = [
            key for key in table.get_input_path_keys() if getattr(table, key) and key.lower() not in overridden_keys
        ]
        paths = {key: str(plan_directory / Path(getattr(table, key)).expanduser()) for key in keys}
        tables[name] = table.model_copy(update=paths)
    return plan.model_copy(update=tables)
