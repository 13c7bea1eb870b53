"""The base class of every table in a plan or rig file, and the field types that tables share."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
    field_validator,
    model_validator,
)

from labrig.core.errors import InputError
from labrig.core.registry import normalize_name


def parse_comma_list(value: Any) -> list[Any]:
    """Convert comma-separated text, a sequence or a single value to a list. The text `none` is the empty list."""
    if isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    items = list(value) if isinstance(value, list | tuple | range) else [value]
    return [] if [str(item).lower() for item in items] == ["none"] else items


def lowercase_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    lowercased = {str(key).lower(): value for key, value in table.items()}
    if len(lowercased) < len(table):
        raise InputError(f"The keys {', '.join(table)} give one setting twice, in different letter case. Keep one.")
    return lowercased


CaseInsensitive = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
CommaSeparated = BeforeValidator(parse_comma_list)
Unique = AfterValidator(lambda values: tuple(dict.fromkeys(values)))
ComponentName = Annotated[str, AfterValidator(normalize_name)]

_INPUT_PATH_MARKER = object()
# A path that is relative to the plan file, and is read only once, to copy its images into the session.
InputPath = Annotated[str, _INPUT_PATH_MARKER]


class Settings(BaseModel):
    """An immutable, validated table. Keys are case-insensitive, and unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _match_key_case(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        field_names = {name.lower(): name for name in cls.model_fields}
        return {field_names.get(key, key): value for key, value in lowercase_keys(values).items()}

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_flag_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would read `steps = true` as 1."""
        if isinstance(value, bool):
            annotation = cls.model_fields[str(info.field_name)].annotation
            types = (annotation, *get_args(annotation))
            if (int in types or float in types) and bool not in types:
                raise ValueError(f"it should be a number, not {str(value).lower()}")
        return value

    @classmethod
    def get_input_path_keys(cls) -> list[str]:
        return [name for name, field in cls.model_fields.items() if _INPUT_PATH_MARKER in field.metadata]

    def dump_stored_values(self, include: set[str] | None = None, exclude: set[str] | None = None) -> dict[str, Any]:
        """Return the values for a task key: those that session.json stores.

        A key that a later release adds is absent from an older session, so it does not invalidate that session's tasks.
        """
        return self.model_dump(mode="json", exclude_unset=True, include=include, exclude=exclude)
