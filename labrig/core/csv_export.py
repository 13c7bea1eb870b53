"""Writes CSV that a spreadsheet opens safely."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from labrig.core.file_names import escape_undecodable

FORMULA_PREFIXES = tuple("=+-@\t\r\n")


def encode_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> bytes:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row.get(column)) for column in columns] for row in rows)
    return escape_undecodable(output.getvalue()).encode()


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value
