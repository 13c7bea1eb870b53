"""Groups rows by a key."""

from collections.abc import Callable, Iterable


def group_by[Row, Key](rows: Iterable[Row], get_key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """Unlike itertools.groupby, this needs no sorted input. Groups are in order of first appearance."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(get_key(row), []).append(row)
    return groups
