"""Reads a list of poses from a CSV, TSV, text or NumPy file."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

lazy import numpy as np

from labrig.core.config import MAX_QUOTED_LENGTH, read_text
from labrig.core.errors import InputError
from labrig.core.pose_numbers import find_decimal_marks, normalize_number, parse_number

POSE_COLUMNS = ("angle_deg", "zoom_mm", "distance_mm")
COLUMN_PATTERNS = {
    "angle_deg": r"angles?(in)?(deg(rees?)?)?",
    "zoom_mm": r"zoom(in)?(mm)?",
    "distance_mm": r"distance(in)?(mm)?",
}
LABEL_COLUMN_PATTERN = r"(pose)?(id|index|name|label|no|nr|number)?|row|unnamed\d+|level\d+"
SUMMARY_LABEL_PATTERN = (
    r"((grand|sub)[ -]?)?(totals?|sum|average|avg|mean|median|count|summe|gesamt\w*|mittelwert|somme|moyenne"
    r"|totale|totaal|suma|promedio|итого|合计|合計|总计)( général)?\s*+(\(.*\))?\s*+(:.*)?"
)
QUANTITY_PATTERN = r"[-−+]?[.,]?\d[\d.,]*+(e[-+]?\d+)?\s*(mm|cm|m|in|°|deg(rees?)?|rad|%|x)?"
NUMERIC_ROW_PATTERN = r"\W*+\d[\d.,]*+([\s;|,\"]++[-−+]?[\d.,]*+)*+"
SAVETXT_NUMBER_PATTERN = r"-?\d\.\d{18}e[-+]\d\d"
SEPARATORS = "\t;|,"
WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".xlsm", ".ods", ".numbers")
MAX_ARRAY_SIZE = 100_000
COLUMN_HELP = f"name the columns from: {', '.join(POSE_COLUMNS)}"


@dataclass(frozen=True)
class _Row:
    location: str
    numbers: dict[str, str]  # By pose column, without empty cells.
    first_label: str | None  # None if the first column is a pose column.


def read_pose_file(path: Path) -> list[dict[str, float]]:
    """Return one table a pose, from column name to value."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise InputError(f"{path} is a workbook. Save its sheet as CSV.")
    if path.suffix.lower() == ".npy":
        return _read_array(path)
    lines = read_text(path).splitlines()
    if not (header := _find_header(lines)):
        return _parse_headerless(lines, path)
    header_index, separator, columns = header
    if len(pose_columns := [column for column in columns if column in POSE_COLUMNS]) > len(set(pose_columns)):
        raise InputError(f"{path} names a column twice. Keep one of each of: {', '.join(POSE_COLUMNS)}.")
    if separator == " " and _has_unnamed_index(lines[header_index + 1 :], len(columns)):
        columns = ["", *columns]
    rows = list(_parse_rows(lines, header_index, separator, columns, path))
    _refuse_unnumbered_row(rows)
    return _convert_rows(rows, separator)


def _read_array(path: Path) -> list[dict[str, float]]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read as an array of numbers ({error}). Save it with numpy.save.") from None
    is_table = array.ndim == 1 or (array.ndim == 2 and array.shape[1] <= len(POSE_COLUMNS))
    if not (is_table and array.dtype.kind in "iuf" and 0 < array.size <= MAX_ARRAY_SIZE):
        raise InputError(f"{path} is {array.dtype} of shape {array.shape}. Give a row of 1 to 3 numbers for each pose.")
    return [dict(zip(POSE_COLUMNS, row, strict=False)) for row in array.reshape(len(array), -1).tolist()]


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Return the index, separator and columns of the first line that is most like a header.

    A title or a comment may also name a pose column, so it has a lower rank.
    """
    headers = []
    for index, line in enumerate(lines):
        if re.search("angle|zoom|distance", line, re.I):
            for separator in [character for character in SEPARATORS if character in line] or [";", " "]:
                cells = _split_line(line.removeprefix("# "), separator)  # numpy.savetxt comments its header out.
                if set(columns := [*map(_normalize_column, cells)]) & set(POSE_COLUMNS):
                    headers.append((index, separator, columns))
        elif headers and re.fullmatch(NUMERIC_ROW_PATTERN, line):
            break  # A later header must not hide the rows above it.

    def rank_header(header: tuple[int, str, list[str]]) -> tuple[int, ...]:
        index, separator, columns = header
        pose_column_count = len(set(columns) & set(POSE_COLUMNS))
        has_only_known_columns = all(c in POSE_COLUMNS or re.fullmatch(LABEL_COLUMN_PATTERN, c) for c in columns)
        is_prose = (separator == " " or lines[index].startswith("# ")) and not has_only_known_columns
        return not is_prose, pose_column_count, not lines[index].startswith("# ")

    return max(headers, key=rank_header, default=None)


def _has_unnamed_index(lines: list[str], column_count: int) -> bool:
    """In a table that spaces separate, pandas' index column has no cell in the header."""
    rows = filter(None, map(str.split, lines))
    return all(len(cells) == column_count + 1 and cells[0] == str(index) for index, cells in enumerate(rows))


def _split_line(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # A field over the csv module's limit.
        return []


def _normalize_column(cell: str) -> str:
    """`Angle (deg)` and `angle` both become `angle_deg`. `Zoom (%)` does not become `zoom_mm`."""
    name = re.sub(r"[\s_()\[\]/.:,#°º\"'*-]", "", cell.lower())
    return next((column for column, pattern in COLUMN_PATTERNS.items() if re.fullmatch(pattern, name)), name)


def _parse_headerless(lines: list[str], path: Path) -> list[dict[str, float]]:
    """Accept a list of angles, or the default output of numpy.savetxt, whose rows are poses as the API takes them."""
    rows = []
    for line_number, line in enumerate(lines, 1):
        cells = re.split(r"[\s,;]+", line.strip())
        if cells == [""] or line.startswith("# "):
            continue
        is_array_row = all(re.fullmatch(SAVETXT_NUMBER_PATTERN, cell) for cell in cells)
        numbers = {column: normalize_number(cell, column) for column, cell in zip(POSE_COLUMNS, cells, strict=False)}
        is_angle = len(cells) == 1 and parse_number(numbers["angle_deg"], set())
        if not (is_angle or (is_array_row and len(cells) <= len(POSE_COLUMNS))):
            raise InputError(
                f"{path} has no header row, and line {line_number}, {line[:MAX_QUOTED_LENGTH]!r}, is not one angle. "
                f"Add a header, and {COLUMN_HELP}."
            )
        rows.append(_Row(f"{path}, line {line_number}", numbers, None))
    return _convert_rows(rows, " ")


def _parse_rows(lines: list[str], header_index: int, separator: str, columns: list[str], path: Path) -> Iterator[_Row]:
    body = ("" if line.startswith("# ") else line.strip(" ") for line in lines[header_index + 1 :])
    reader = csv.reader(io.StringIO("\n".join(body)), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for values in reader:
            if row := _parse_row(values, columns, f"{path}, line {header_index + 1 + reader.line_num}"):
                yield row
    except csv.Error as error:
        raise InputError(f"{path}, line {header_index + 1 + reader.line_num}: {error}. Check its quotes.") from None


def _parse_row(values: list[str], columns: list[str], location: str) -> _Row | None:
    """Return None for an empty row, a repeated header, and a row of units or totals."""
    values = [value.strip() for value in values]
    is_header = [*map(_normalize_column, values)] == columns
    if is_header or re.fullmatch(SUMMARY_LABEL_PATTERN, next(filter(None, values), ""), re.I):
        return None
    numbers = {}
    for index, (column, value) in enumerate(itertools.zip_longest(columns, values, fillvalue="")):
        is_label = re.fullmatch(LABEL_COLUMN_PATTERN, column) if column else index == 0 and value.isdecimal()
        if column in POSE_COLUMNS and value:
            numbers[column] = normalize_number(value, column)
        elif not is_label and re.fullmatch(QUANTITY_PATTERN, value, re.I):
            # A column of comments is harmless, but a numeric one may be an axis with a misspelt name or another unit.
            description = f"the unknown column {column!r}" if column else "no column"
            raise InputError(f"{location}: {value} is in {description}. Check the separator, and {COLUMN_HELP}.")
    if not any(numbers.values()):
        return None
    if "angle_deg" in columns and "angle_deg" not in numbers:
        raise InputError(f"{location}: the angle is empty. Write it, even if it is 0.")
    return _Row(location, numbers, None if columns[0] in POSE_COLUMNS else values[0])


def _refuse_unnumbered_row(rows: list[_Row]) -> None:
    """Below numbered rows, a row with no number is probably a summary whose label is unknown."""
    is_numbered = [bool(row.first_label and row.first_label.isdecimal()) for row in rows]
    if sum(is_numbered) > 1 and is_numbered[0] and not is_numbered[-1]:
        row = rows[is_numbered.index(False)]
        raise InputError(
            f"{row.location}: the rows above are numbered, and this one has the label {row.first_label!r}. "
            "Number it if it is a pose, and remove it if it is a total."
        )


def _convert_rows(rows: list[_Row], separator: str) -> list[dict[str, float]]:
    decimal_marks = find_decimal_marks(*row.numbers.values() for row in rows)
    return [{column: _convert_cell(row, column, separator, decimal_marks) for column in row.numbers} for row in rows]


def _convert_cell(row: _Row, column: str, separator: str, decimal_marks: set[str]) -> float:
    text = row.numbers[column]
    may_group_with_points = separator == ";" and column == "distance_mm"
    if not decimal_marks and "," not in text and not may_group_with_points:
        decimal_marks = {"."}
    match parse_number(text, decimal_marks):
        case [value]:
            return value
        case [fraction, thousands]:
            raise InputError(f"{row.location}: {text} may be {fraction:g} or {thousands:g}. Write it as one of those.")
    raise InputError(f"{row.location}: {text[:MAX_QUOTED_LENGTH]!r} in {column} is not a number. Correct or remove it.")
