"""Reads configuration files, and converts validation errors to messages that name the key."""

import difflib
import re
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
lazy from bs4 import UnicodeDammit

from labrig.core.errors import InputError
from labrig.core.file_names import escape_undecodable
from labrig.core.settings import lowercase_keys

MAX_TEXT_BYTES = 1_000_000
MAX_QUOTED_LENGTH = 60


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of 1 MB for a text file. Check that it is the right file.")
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    return "\n".join(text.splitlines())


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        character = error.doc[error.pos : error.pos + 1]
        if not character.isascii() and not character.isalnum():
            raise InputError(
                f"{path} is not valid TOML: line {error.lineno}, column {error.colno} has the character "
                f"{unicodedata.name(character, ascii(character))}. Type a plain space, quote or hyphen in its place."
            ) from None
        raise InputError(
            f"{path} is not valid TOML: {error}. Write key = value, with text in straight quotes, Windows paths in "
            "'single quotes', and # before a title or comment."
        ) from None


def merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to `base`, and to its immediate subtables key by key. Keys become lower case."""
    merged = lowercase_keys(base)
    for key, value in lowercase_keys(overrides).items():
        are_both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = lowercase_keys(merged[key]) | lowercase_keys(value) if are_both_tables else value
    return merged


def validate_settings[Model: BaseModel](model: type[Model], values: Any, table_name: str = "") -> Model:
    """Validate `values`, or raise an InputError with one line for each invalid key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        messages: dict[str, str] = {}
        for details in error.errors():
            messages.setdefault(_format_key(model, table_name, details["loc"]), _format_problem(model, details))
        raise InputError("\n".join(f"{key}: {message}" for key, message in messages.items())) from None


def describe_unknown_key(key: str, known_keys: Sequence[str]) -> str:
    if close_matches := difflib.get_close_matches(key, known_keys, 1):
        return f"unknown key. Did you mean {close_matches[0]}?"
    return f"unknown key. Use one of: {', '.join(known_keys)}." if known_keys else "this table has no keys. Remove it."


def _format_key(model: type[BaseModel], table_name: str, location: Sequence[Any]) -> str:
    depth = len(_get_nested_models(model, location))  # The rest of `location` names branches of a union.
    return ".".join(filter(None, [table_name, *map(str, location[:depth])])) or model.__name__.lower()


def _get_nested_models(model: type[BaseModel], location: Sequence[Any]) -> list[type[BaseModel]]:
    models = [model]
    for key in location:
        annotation = getattr(models[-1].model_fields.get(key), "annotation", None)
        candidates = (annotation, *get_args(annotation))
        submodels = [item for item in candidates if isinstance(item, type) and issubclass(item, BaseModel)]
        if not submodels:
            break
        models.append(submodels[0])
    return models


def _get_advice(model: type[BaseModel], location: Sequence[Any]) -> str | None:
    """Return the next step that a field declares as `json_schema_extra={"too_long": ...}`."""
    models = _get_nested_models(model, location)
    field = models[-1].model_fields.get(location[len(models) - 1])
    return (getattr(field, "json_schema_extra", None) or {}).get("too_long")


def _format_problem(model: type[BaseModel], details: Mapping[str, Any]) -> str:
    location, value = details["loc"], str(details["input"])[:MAX_QUOTED_LENGTH]
    match details["type"]:
        case "extra_forbidden":
            return describe_unknown_key(str(location[-1]), list(_get_nested_models(model, location)[-1].model_fields))
        case "missing":
            return "missing. Add it."
        case "model_type":
            return f"it should be a table, not {value!r}."
        case "too_long":
            limit = details["ctx"]["max_length"]
            count = len(details["input"]) if isinstance(details["input"], Sized) else f"over {limit}"
            return f"there are {count}, and the limit is {limit}. {_get_advice(model, location) or 'Give fewer.'}"
        case "too_short":
            return f"there are {details['ctx']['actual_length']}. Give at least {details['ctx']['min_length']}."
        case "string_unicode":
            return f"'{escape_undecodable(value)}' is not UTF-8 text, so a session cannot store it. Rename it."
        case "value_error":
            message = str(details["ctx"]["error"])
            key, _, remainder = message.partition(": ")
            repeats_key = location and str(location[0]).endswith(key)
            return (remainder if repeats_key else message).rstrip(".") + "."
    requirement = re.sub(r", (unable|got) .*", "", re.sub(r"^\w+ should", "it should", details["msg"]))
    return f"{requirement.replace('tuple', 'list')}, not {value!r}."
