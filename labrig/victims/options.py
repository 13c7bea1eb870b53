"""What a model's own files do not say: its labels, preprocessing and output."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from labrig.core.config import read_toml, validate_settings
from labrig.core.errors import InputError
from labrig.core.settings import CaseInsensitive, Settings, lowercase_keys
from labrig.victims.label_files import read_labels
from labrig.victims.names import OPTIONS_SUFFIX, VictimName

MAX_INPUT_SIZE = 4096

type Side = Annotated[int, Field(ge=1, le=MAX_INPUT_SIZE)]


def _repeat_scalar(count: int) -> BeforeValidator:
    def convert(value: Any) -> Any:
        values = value if isinstance(value, list | tuple) else [value]
        return values * count if len(values) == 1 else values

    return BeforeValidator(convert)


class ModelOptions(Settings):
    """The TOML file in `MODEL@OPTIONS.toml`. None means that the value comes from the model."""

    labels: tuple[str, ...] | None = Field(default=None, min_length=1)
    input_size: Annotated[tuple[Side, Side], _repeat_scalar(2)] | None = None  # Height and width.
    mean: Annotated[tuple[float, float, float], _repeat_scalar(3)] | None = None
    std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], _repeat_scalar(3)] | None = None
    channels: Annotated[Literal["rgb", "bgr", "grey"], CaseInsensitive] | None = None
    output_key: int | str | None = None  # Selects one of several outputs.
    weights_key: str = ""  # Selects one of several models in a checkpoint.
    score_threshold: float = Field(default=0.5, gt=0, lt=1)  # For a detector.

    @model_validator(mode="after")
    def _validate_normalization(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both mean and std, or neither")
        return self


def load_model_options(name: VictimName) -> ModelOptions:
    if not name.options_path:
        return ModelOptions()
    path = Path(name.options_path).expanduser()
    if path.suffix.lower() != OPTIONS_SUFFIX:
        return ModelOptions(labels=tuple(read_labels(path)))
    values = lowercase_keys(read_toml(path))
    if isinstance(values.get("labels"), str):
        values["labels"] = read_labels(path.parent / Path(values["labels"]).expanduser())
    try:
        return validate_settings(ModelOptions, values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
