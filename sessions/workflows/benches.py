"""Provides the rig with each of several objects on it: by opening a mock scene, or by prompting the operator."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from labrig.core.errors import InputError
from labrig.core.file_names import require_utf_8
from labrig.core.hashing import compute_key
from labrig.core.settings import parse_comma_list
from labrig.drivers.mock.assets import load_asset
from labrig.drivers.mock.scenes import Asset
from labrig.drivers.operator import confirm_action
from labrig.drivers.rig.config import RigConfig, load_rig_config
from labrig.drivers.rig.rig import Rig
from labrig.drivers.rig.scrubbing import scrub_raised_errors

DEFAULT_OBJECT_NAME = "object"
MAX_OBJECT_COUNT, MAX_NAME_LENGTH = 200, 200
MAX_SLUG_LENGTH, SLUG_HASH_LENGTH = 40, 6

type BenchSource = Rig | RigConfig | Path | str | Mapping[str, Any]


@dataclass(frozen=True)
class BenchObject:
    name: str
    slug: str  # Names its directory.
    mock_config: RigConfig | None = None  # Set only if the whole bench is simulated.
    asset: Asset | None = None
    label: str | None = None  # Its class, if the user gave one.


def create_slug(text: str, *other_values: object) -> str:
    """Return a directory name that differs for different arguments, even where letter case does not count."""
    slug = re.sub(r"[^0-9a-z_]+", "-", text.lower()).strip("-")[-MAX_SLUG_LENGTH:].lstrip("-")
    if slug == text and not any(other_values):
        return slug
    return f"{slug}-{compute_key(text, other_values)[:SLUG_HASH_LENGTH]}".lstrip("-")


class Bench:
    """Devices are opened when they are first needed, so a run that has nothing to capture needs none."""

    def __init__(self, source: BenchSource) -> None:
        self._rig = source if isinstance(source, Rig) else None
        with scrub_raised_errors():
            self.config = source.config if isinstance(source, Rig) else _load_config(source)
        self._open_rigs = ExitStack()
        self._current_name: str | None = None
        self.prompts_for_objects = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._open_rigs.__exit__(*exception)

    @property
    def is_mock(self) -> bool:
        return self.config.is_all_mock

    def get_fixed_settings(self) -> dict[str, Any]:
        """Return what may not differ between the sessions of one study or audit."""
        settings = self.config.model_dump(mode="json", include={"moves", "size", "simulated"})
        if self.config.has_mock_camera:
            return settings | {
                "mock": self.config.mock.model_dump(mode="json", exclude={"scene"}, exclude_defaults=True)
            }
        return settings

    def create_objects(self, names: Any) -> list[BenchObject]:
        """On the mock bench, each name is a scene. Without names, there is the one object that the bench has."""
        names = [str(name) for name in parse_comma_list(names or ())]
        names = names or [self.config.mock.scene if self.is_mock else DEFAULT_OBJECT_NAME]
        require_utf_8(names)
        if len(names) > MAX_OBJECT_COUNT:
            raise InputError(f"objects: there are {len(names)}, and the limit is {MAX_OBJECT_COUNT}. Split them up.")
        objects = [self._create_mock_object(name) if self.is_mock else _create_real_object(name) for name in names]
        require_distinct_names(objects)
        self.prompts_for_objects = len(objects) > 1
        return objects

    @contextmanager
    def open_rig(self, bench_object: BenchObject) -> Iterator[Rig]:
        if bench_object.mock_config and not (self._rig and bench_object.mock_config == self.config):
            with Rig(bench_object.mock_config, bench_object.asset) as rig:
                yield rig
            return
        if self.prompts_for_objects and not self.is_mock and bench_object.name != self._current_name:
            confirm_action(f"Put {bench_object.name!r} on the bench. If it is there already, do not move it.")
        self._current_name = bench_object.name
        self._rig = self._rig or self._open_rigs.enter_context(Rig(self.config))
        yield self._rig

    def _create_mock_object(self, scene: str) -> BenchObject:
        config = self.config.model_copy(update={"mock": self.config.mock.model_copy(update={"scene": scene})})
        return BenchObject(Path(scene).stem, create_slug(scene), config, load_asset(scene, config.mock.up_axis))


def require_distinct_names(objects: Sequence[BenchObject]) -> None:
    names = [bench_object.name.casefold() for bench_object in objects]
    if repeated_name := next((name for name in names if names.count(name) > 1), None):
        raise InputError(
            f"objects: two are named {repeated_name!r}, so their results would be mixed. Name each object once; a "
            "scene file is named by its stem, so give its directory if that differs."
        )


def _create_real_object(name: str) -> BenchObject:
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"objects: a name has {len(name)} characters. Use at most {MAX_NAME_LENGTH}.")
    return BenchObject(name, create_slug(name))


def _load_config(source: RigConfig | Path | str | Mapping[str, Any]) -> RigConfig:
    return source if isinstance(source, RigConfig) else load_rig_config(source)
