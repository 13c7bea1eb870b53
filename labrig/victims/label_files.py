"""Reads class names from a text, CSV or JSON file."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from labrig.core.config import read_text
from labrig.core.errors import InputError
from labrig.victims.labels import WORDNET_ID_PATTERN

NAME_COLUMNS = ("name", "class name", "label name", "display name", "label", "class", "category", "labels", "classes")
INDEX_COLUMNS = ("index", "id", "class id", "class index", "label id", "idx", "label", "class")
JSON_KEYS = ("id2label", "labels", "classes", "class_names", "names", "class_to_idx")
DELIMITERS = "\t;,"
INDEX_FIRST = re.compile(r"(?P<index>\d+)\s*[\s:;,.=|]\s*(?P<name>.+)")
INDEX_LAST = re.compile(r"(?P<name>.+?)\s*[\s:;,=|]\s*(?P<index>\d+)")


def read_labels(path: Path) -> list[str]:
    """Return the class names in the order of the model's outputs."""
    text = read_text(path)
    try:
        labels = _parse_json(text) if path.suffix.lower() == ".json" else _parse_lines(text)
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}: {error}. Give one class name a line, in the order of the outputs.") from None
    return [re.sub(rf"^{WORDNET_ID_PATTERN}[\s,;:]+", "", label) for label in labels]


def convert_labels(value: Any) -> list[str]:
    """Convert a list of names, a mapping from index to name, or one from name to index."""
    if isinstance(value, dict):
        has_index_values = all(isinstance(item, int) for item in value.values())
        pairs = [(index, name) for name, index in value.items()] if has_index_values else value.items()
        if not all(str(index).isdecimal() for index, _ in pairs):
            raise ValueError("it maps neither indices to names nor names to indices")
        value = _sort_by_index([(int(index), name) for index, name in pairs])
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("it has no list of class names")
    # Keras's imagenet_class_index.json has [WordNet id, name] for each class.
    names = [item[-1] if isinstance(item, list) and item else item for item in value]
    if not all(isinstance(name, str | int) and str(name).strip() for name in names):
        raise ValueError("a class name is empty, or is not text")
    return [str(name).strip() for name in names]


def _parse_json(text: str) -> list[str]:
    value = json.loads(text)
    if isinstance(value, dict):
        value = next((value[key] for key in JSON_KEYS if isinstance(value.get(key), list | dict)), value)
    return convert_labels(value)


def _parse_lines(text: str) -> list[str]:
    lines = [line for line in text.splitlines() if line.strip(f' "{DELIMITERS}') and not line.lstrip().startswith("#")]
    for line_index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            header = [_normalize_header(cell) for cell in next(csv.reader([line], delimiter=delimiter))]
            if _is_header(header, is_first_line=line_index == 0):
                rows = csv.reader(lines[line_index + 1 :], delimiter=delimiter, skipinitialspace=True)
                return _parse_table(header, list(rows))
    lines = [line.strip().strip(DELIMITERS).replace('"', "").strip() for line in lines]
    if lines and _normalize_header(lines[0]) in NAME_COLUMNS:
        del lines[0]
    if len(lines) == 1:
        lines = re.split(f"[{DELIMITERS}]", lines[0])
    return convert_labels(_parse_indexed_lines(lines) or lines)


def _is_header(cells: list[str], is_first_line: bool) -> bool:
    """After the first line, a header needs two known columns, because a class may be called `label`."""
    if len(cells) < 2 or not set(cells) & set(NAME_COLUMNS) or any(map(str.isdecimal, cells)):
        return False
    return is_first_line or len(set(cells) & {*NAME_COLUMNS, *INDEX_COLUMNS}) > 1


def _parse_table(header: list[str], rows: list[list[str]]) -> list[str]:
    if short_row := next((row for row in rows if len(row) < len(list(filter(None, header)))), None):
        raise ValueError(f"the row {short_row} has fewer cells than the header")
    columns = {
        name: [row[index].strip() if index < len(row) else "" for row in rows] for index, name in enumerate(header)
    }
    if any(any(row[len(header) :]) for row in rows):
        raise ValueError("a row has more cells than the header; put quotes around names that contain the separator")
    index_key = next((key for key in (*INDEX_COLUMNS, "") if all(map(str.isdecimal, columns.get(key, ["-"])))), None)
    name_key = next((key for key in NAME_COLUMNS if key in columns and key != index_key), None)
    if name_key is None:
        raise ValueError(f"none of the columns {', '.join(header)} is called name")
    if index_key is None:
        return convert_labels(columns[name_key])
    return convert_labels(_sort_by_index(list(zip(map(int, columns[index_key]), columns[name_key], strict=True))))


def _parse_indexed_lines(lines: list[str]) -> list[str] | None:
    """Return None unless every line has a number, and the numbers look like indices and not like parts of names."""
    for pattern in (INDEX_FIRST, INDEX_LAST):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        indices = {int(match["index"]) for match in matches}
        is_part_of_name = pattern is INDEX_LAST and len({match["name"] for match in matches}) < len(matches)
        if len(matches) == len(lines) and {0, 1} & indices and not is_part_of_name:
            return _sort_by_index([(int(match["index"]), match["name"].strip("'")) for match in matches])
    return None


def _sort_by_index(pairs: list[tuple[int, Any]]) -> list[Any]:
    indices = sorted(index for index, _ in pairs)
    if indices not in (list(range(len(pairs))), list(range(1, len(pairs) + 1))):
        raise ValueError(f"its {len(pairs)} indices, {indices[0]} to {indices[-1]}, have a gap or a duplicate")
    return [name for _, name in sorted(pairs, key=lambda pair: pair[0])]


def _normalize_header(cell: str) -> str:
    return " ".join(cell.casefold().replace("_", " ").replace('"', "").split())
