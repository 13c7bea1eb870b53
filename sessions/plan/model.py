"""The plan's top-level keys. Each method and surrogate adds a table of its own."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from labrig.core.components import DEFAULT_SURROGATE, Component, Scope, StoredInput
from labrig.core.pose import PAPER_POSES, Pose
from labrig.core.pose_parsing import parse_poses
from labrig.core.settings import CaseInsensitive, CommaSeparated, ComponentName, Settings, Unique
from labrig.victims.names import CAPAA_CLASSIFIERS, DEFAULT_SUBSTITUTES, GradientMode, VictimNames

MAX_SAMPLED_POSE_COUNT = 64
UNRESOLVED_TARGET = -1

Poses = Annotated[tuple[Pose, ...], BeforeValidator(parse_poses)]
ComponentNames = Annotated[tuple[ComponentName, ...], CommaSeparated, Unique]


class Plan(Settings):
    """Create one with `load_plan`. Tables are attributes too, as in `plan.pcnet.steps`."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(default="", max_length=200)
    preset: str = "quick"
    seed: int = Field(default=0, ge=0)
    methods: ComponentNames = Field(default=("capaa", "rfcoa", "anypose"), min_length=1)
    targets: Annotated[tuple[StrictInt | str, ...], CommaSeparated, Unique] = Field(default=(340,), max_length=1000)
    untargeted: bool = True
    true_label: StrictInt | str | None = None
    classifiers: VictimNames = Field(default=CAPAA_CLASSIFIERS, min_length=1)
    victims: VictimNames = ()  # Scored too, but never used by an attack.
    gradients: Annotated[GradientMode, CaseInsensitive] = "auto"
    substitutes: VictimNames = DEFAULT_SUBSTITUTES  # Give gradients for transfer, and directions for queries.
    metrics: ComponentNames = ()
    poses: Poses = Field(
        default=PAPER_POSES,
        min_length=1,
        max_length=MAX_SAMPLED_POSE_COUNT,
        json_schema_extra={"too_long": "Move the others to scoring_poses."},
    )
    scoring_poses: Poses = ()
    pattern_size: int = Field(default=256, ge=64, le=1024, multiple_of=8)
    precision: Annotated[Literal["auto", "float32", "baseline"], CaseInsensitive] = "auto"

    @model_validator(mode="after")
    def _validate_goals(self) -> Self:
        if not (self.targets or self.untargeted):
            raise ValueError("there is no goal. Give targets, or set untargeted = true")
        return self

    @property
    def all_poses(self) -> tuple[Pose, ...]:
        return tuple(dict.fromkeys(self.poses + self.scoring_poses))

    @property
    def tables(self) -> dict[str, Any]:
        return self.model_extra or {}

    def get_substitute_names(self, victim_name: str) -> list[str]:
        """A model is not its own substitute, and `victims` are never used by an attack."""
        return [name for name in self.substitutes if name not in (victim_name, *self.victims)]

    def get_settings(self, component_class: type[Component]) -> Settings:
        return self.tables.get(component_class.get_table_name()) or component_class.Settings()

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the values that the user gave, without those from the preset and the defaults."""
        tables = {
            name: table.model_dump(exclude_unset=True) if isinstance(table, Settings) else table
            for name, table in self.tables.items()
        }
        return {key: getattr(self, key) for key in self.model_fields_set} | tables

    def create_scope(
        self,
        method_names: Sequence[str] = (),
        inputs: Mapping[str, Sequence[StoredInput]] | None = None,
        default_surrogate: str = DEFAULT_SURROGATE,
    ) -> Scope:
        """Until class names are resolved, they become UNRESOLVED_TARGET, which is enough for an estimate."""
        return Scope(
            methods=tuple(method_names),
            classifiers=self.classifiers,
            targets=tuple(target if isinstance(target, int) else UNRESOLVED_TARGET for target in self.targets),
            untargeted=self.untargeted,
            poses=self.poses,
            pattern_size=self.pattern_size,
            default_surrogate=default_surrogate,
            inputs=inputs or {},
        )
