"""What attacks and surrogate factories have in common: a name, a table in the plan, presets and input images."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from labrig.core import settings as settings_module
from labrig.core.images import Image
from labrig.core.pose import Pose

NAME_PATTERN = r"[a-z][a-z0-9_-]{0,39}"
DEFAULT_SURROGATE = "light"

type Artifact = str  # The opaque, content-addressed identifier of an image or tensor file in a session.


@dataclass(frozen=True)
class InputImage:
    """One of the user's images, to be copied into the session. `group` is stored in session.json."""

    group: str
    image: Image
    name: str = ""
    target: int | None = None


@dataclass(frozen=True)
class StoredInput:
    """The session's copy of an InputImage."""

    artifact: Artifact
    name: str
    target: int | None
    load_image: Callable[[], Image]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The part of a plan that every component may read. Targets are class indices."""

    methods: tuple[str, ...]
    classifiers: tuple[str, ...]
    targets: tuple[int, ...]
    untargeted: bool
    poses: tuple[Pose, ...]
    pattern_size: int
    default_surrogate: str = DEFAULT_SURROGATE
    inputs: Mapping[str, Sequence[StoredInput]] = field(default_factory=dict)


class Component:
    name: ClassVar[str]
    table_name: ClassVar[str] = ""  # Set only where several components share one table; otherwise it is `name`.
    Settings: ClassVar[type[settings_module.Settings]] = settings_module.Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # For each preset, the values that it changes.

    def __init__(self, settings: Any, scope: Scope) -> None:
        self.settings = settings
        self.scope = scope

    @classmethod
    def get_table_name(cls) -> str:
        return cls.table_name or cls.name

    def read_inputs(self, labels: Sequence[str]) -> Iterable[InputImage]:
        """Read the images that the `InputPath` settings name. They are available later as `scope.inputs`."""
        return ()


def validate_component(component_class: type[Component]) -> None:
    if not re.fullmatch(NAME_PATTERN, str(getattr(component_class, "name", ""))):
        raise TypeError("it must set `name` to at most 40 lower-case letters, digits, hyphens and underscores")
    settings_class = component_class.Settings
    if not (isinstance(settings_class, type) and issubclass(settings_class, settings_module.Settings)):
        raise TypeError("its Settings must be a subclass of labrig.Settings")
