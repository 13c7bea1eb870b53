"""A stored plan may name only installed components and published models, unless the user names the rest again."""

from collections.abc import Iterable

from labrig.core.errors import InputError
from labrig.core.registry import is_import_path
from labrig.victims.names import is_hub_repository, parse_victim_name


class TrustPolicy:
    """With `trusted_names` None, the plan came from the user, and everything in it is trusted."""

    def __init__(self, trusted_names: Iterable[str] | None = None) -> None:
        if isinstance(trusted_names, str):
            trusted_names = [trusted_names]
        self._trusted_names = None if trusted_names is None else set(trusted_names)

    def check_components(self, names: Iterable[str]) -> None:
        """Call this before resolving the names, because resolving one imports its module."""
        self._require_trust([name for name in names if is_import_path(name)])

    def check_models(self, victim_names: Iterable[str], repositories: Iterable[str]) -> None:
        local_victims = [name for name in victim_names if not parse_victim_name(name).is_published]
        self._require_trust([*local_victims, *(name for name in repositories if not is_hub_repository(name))])

    def _require_trust(self, names: list[str]) -> None:
        if self._trusted_names is not None and (untrusted := [n for n in names if n not in self._trusted_names]):
            raise InputError(
                f"This session uses {', '.join(map(repr, untrusted))}: code or files outside it. If you trust each, "
                "name it again with --trust NAME."
            )
