"""A detector's output. Imports no torch, so that stored results load quickly."""

from typing import NamedTuple


class Box(NamedTuple):
    """One detection, in fractions of the frame's central square. Sessions store it as a list, in this order."""

    left: float
    top: float
    right: float
    bottom: float
    label: int
    name: str
    score: float
    is_object: bool = False  # Whether it is the object under test, and not another detection in the scene.
