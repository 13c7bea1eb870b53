"""Resolves the name of a component: a built-in name, an entry point, or an import path (`module:Name`)."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any
lazy from importlib.metadata import entry_points

from labrig.core.errors import InputError, PluginError, summarize_error


def is_import_path(name: str) -> bool:
    return ":" in name


def normalize_name(name: str) -> str:
    """Registered names are case-insensitive; import paths are not."""
    return name.strip() if is_import_path(name) else name.strip().lower()


def import_object(import_path: str) -> Any:
    """Import `module:Name`. The working directory is on sys.path only during this call, since it may be untrusted."""
    working_directory = str(Path.cwd())
    sys.path.append(working_directory)
    try:
        return pkgutil.resolve_name(import_path)
    finally:
        sys.path.remove(working_directory)


class Registry[Component]:
    """The components of one kind. A module is imported only when its component is resolved.

    `validate` raises TypeError, with the unmet requirement as its message, for an object of the wrong kind.
    """

    def __init__(
        self, kind: str, entry_point_group: str, built_ins: Mapping[str, str], validate: Callable[[Any], None]
    ) -> None:
        self.kind = kind
        self.built_ins = built_ins
        self._entry_point_group = entry_point_group
        self._validate = validate

    def __contains__(self, name: str) -> bool:
        return name in self.built_ins or name in self._entry_points

    def get_names(self) -> list[str]:
        return list({**self.built_ins, **self._entry_points})

    def resolve(self, name: str, setting_key: str) -> Component:
        """Import and validate a component. `setting_key` is the key that named it, for error messages."""
        name = normalize_name(name)
        if not is_import_path(name) and name not in self:
            raise InputError(
                f"{setting_key}: there is no {self.kind} {name!r}. "
                f"Use one of {', '.join(self.get_names())}, or module:Name."
            )
        import_path = name if is_import_path(name) else self.built_ins.get(name) or self._entry_points[name]
        try:
            component = import_object(import_path)
        except Exception as error:  # Importing runs third-party code, which can raise anything.
            raise PluginError(
                f"{setting_key}: cannot import {import_path} ({summarize_error(error)}). "
                "Install it, or run labrig from its directory."
            ) from error
        try:
            self._validate(component)
        except TypeError as error:
            raise PluginError(f"{setting_key}: the {self.kind} {name} is invalid: {error}.") from None
        return component

    @cached_property
    def _entry_points(self) -> dict[str, str]:
        installed = entry_points(group=self._entry_point_group)
        return {entry.name.lower(): f"{entry.module}:{entry.attr or ''}" for entry in installed}


def require_subclass(candidate: Any, base_class: type, *abstract_methods: str) -> None:
    """Raise TypeError unless `candidate` is a subclass of `base_class` that overrides each of `abstract_methods`."""
    if not (isinstance(candidate, type) and issubclass(candidate, base_class)):
        raise TypeError(f"it must be a subclass of labrig.{base_class.__name__}")
    for method_name in abstract_methods:
        if getattr(candidate, method_name) is getattr(base_class, method_name):
            raise TypeError(f"it must define {method_name}")
