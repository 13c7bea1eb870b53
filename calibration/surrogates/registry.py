"""Every kind of surrogate, by name."""

from typing import Any

from labrig.calibration.surrogates.base import SurrogateFactory
from labrig.core.components import validate_component
from labrig.core.registry import Registry, require_subclass

# A factory's name is the `purpose` of its frames, so it may not be the purpose of any other frames.
RESERVED_NAMES = ("check", "feedback", "score", "sweep", "print")


def _validate_factory(candidate: Any) -> None:
    require_subclass(candidate, SurrogateFactory, "make_patterns", "fit_model", "load_model")
    validate_component(candidate)
    if candidate.name in RESERVED_NAMES:
        raise TypeError(f"its name may not be one of {', '.join(RESERVED_NAMES)}")


SURROGATES: Registry[type[SurrogateFactory]] = Registry(
    "surrogate",
    "labrig.surrogates",
    {
        "light": "labrig.calibration.surrogates.light.factory:LightModelFactory",
        "pcnet": "labrig.calibration.surrogates.pcnet.factory:PCNetFactory",
    },
    _validate_factory,
)
