"""Parses the numbers in a pose file, whose locale is unknown."""

import re
from collections.abc import Iterable

DECIMAL_MARKS = {".": ",", ",": "."}  # To the thousands separator that goes with each.
UNITS = {"angle_deg": r"°|º|deg(rees?)?", "zoom_mm": "mm", "distance_mm": "mm"}


def normalize_number(text: str, column: str) -> str:
    """Remove the column's unit, and the spaces or apostrophes that group thousands."""
    number = re.sub(rf"({UNITS[column]})$", "", text.replace("−", "-").replace("–", "-"), flags=re.I).rstrip()
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", number)


def find_decimal_marks(numbers: Iterable[str]) -> set[str]:
    """Return the decimal marks of those numbers that have only one reading."""
    readings = (_get_readings(number) for number in numbers)
    return {*reading for reading in readings if len(reading) == 1}


def parse_number(number: str, decimal_marks: set[str]) -> list[float]:
    """Return each possible value. There are two for `1,200`, unless `decimal_marks` has exactly one element."""
    readings = _get_readings(number)
    if len(set(readings.values())) > 1 and len(decimal_marks) == 1:
        return [readings[mark] for mark in decimal_marks]
    return sorted(set(readings.values()))


def _get_readings(number: str) -> dict[str, float]:
    """Return the value for each decimal mark with which `number` is well formed."""
    readings = {}
    for mark, separator in DECIMAL_MARKS.items():
        integer = rf"(\d+|[1-9]\d{{0,2}}([{separator}]\d{{3}})+)"
        if re.fullmatch(rf"[-+]?({integer}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?", number, re.I):
            readings[mark] = float(number.replace(separator, "").replace(mark, "."))
    return readings
