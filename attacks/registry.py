"""Every method, by name."""

from typing import Any

from labrig.attacks.base import Attack
from labrig.core.components import validate_component
from labrig.core.registry import Registry, require_subclass

CONTROL_METHODS = ("grey", "random")  # Every session at a bench scores these too.


def _validate_attack(candidate: Any) -> None:
    require_subclass(candidate, Attack, "generate_patterns")
    validate_component(candidate)


ATTACKS: Registry[type[Attack]] = Registry(
    "method",
    "labrig.attacks",
    {
        "spaa": "labrig.attacks.capaa.attack:Spaa",
        "capaa-no-attention": "labrig.attacks.capaa.attack:CapaaWithoutAttention",
        "capaa-single": "labrig.attacks.capaa.attack:SingleClassifierCapaa",
        "capaa": "labrig.attacks.capaa.attack:Capaa",
        "rfcoa": "labrig.attacks.rfcoa.attack:Rfcoa",
        "anypose": "labrig.attacks.anypose.attack:Anypose",
        "copy-paste": "labrig.attacks.baselines.copy_paste:CopyPaste",
        "tpa": "labrig.attacks.baselines.tpa:Tpa",
        "rfla": "labrig.attacks.baselines.rfla:Rfla",
        "cleansheet": "labrig.attacks.baselines.cleansheet:CleanSheet",
        "least-light": "labrig.attacks.least_light.attack:LeastLight",
        "files": "labrig.attacks.files:PatternFiles",
        "grey": "labrig.attacks.grey:GreyControl",
        "random": "labrig.attacks.random_control:RandomControl",
    },
    _validate_attack,
)
