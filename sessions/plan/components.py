"""The attacks and surrogate factories that a plan names, instantiated with their settings."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from labrig.attacks.base import Attack, AuxiliaryModel
from labrig.attacks.registry import ATTACKS, CONTROL_METHODS
from labrig.calibration.surrogates.base import SurrogateFactory
from labrig.calibration.surrogates.registry import SURROGATES
from labrig.core.components import DEFAULT_SURROGATE, Component, StoredInput
from labrig.core.errors import InputError, wrap_plugin_errors
from labrig.core.pose import Pose
from labrig.core.registry import Registry, normalize_name
from labrig.sessions.plan.model import Plan
from labrig.sessions.plan.trust import TrustPolicy


class SurrogateKey(NamedTuple):
    name: str
    pose: Pose


def describe_component(component: Component) -> str:
    return f"The {'method' if isinstance(component, Attack) else 'surrogate'} {component.name!r}"


def resolve_classes(registry: Registry, names: Sequence[str], setting_key: str) -> dict[str, Any]:
    """Return the class for each of `names`. Two classes may not have one `name`, which identifies their results."""
    classes = {name: registry.resolve(name, setting_key) for name in names}
    owners = {name: registry.resolve(name, setting_key) for name in registry.built_ins}
    for reference, component_class in classes.items():
        if owners.setdefault(component_class.name, component_class) is not component_class:
            raise InputError(
                f"{setting_key}: {reference} has the name {component_class.name!r}, which another {registry.kind} "
                "has. Give it a name of its own."
            )
    return classes


def create_attacks(plan: Plan, *scope_arguments: Any) -> list[Attack]:
    """Return the plan's attacks and the controls, each after the ones that it depends on."""
    classes = dict.fromkeys(resolve_classes(ATTACKS, [*plan.methods, *CONTROL_METHODS], "methods").values())
    scope, attacks = plan.create_scope([cls.name for cls in classes], *scope_arguments), {}
    dependencies = {}
    for attack_class in classes:
        with wrap_plugin_errors(f"The method {attack_class.name!r}"):
            attacks[attack_class.name] = attack = attack_class(plan.get_settings(attack_class), scope)
            dependencies[attack.name] = attack.get_dependencies()
        if missing := set(dependencies[attack.name]) - set(scope.methods):
            raise InputError(f"methods: {attack.name} starts from {min(missing)!r}. Add that to the methods.")
    try:
        return [attacks[name] for name in TopologicalSorter(dependencies).static_order()]
    except CycleError as error:
        raise InputError(
            f"methods: {' and '.join(error.args[1][1:])} start from each other. Break the cycle."
        ) from None


def get_surrogate_references(attacks: Sequence[Attack]) -> dict[str, str]:
    """Return, for each attack that uses a surrogate, that surrogate's registry name or import path."""
    references = {}
    for attack in attacks:
        with wrap_plugin_errors(describe_component(attack)):
            if attack.get_surrogate_poses():
                references[attack.name] = normalize_name(attack.get_surrogate_name())
    return references


class PlanComponents:
    def __init__(
        self,
        plan: Plan,
        inputs: Mapping[str, Sequence[StoredInput]] | None = None,
        default_surrogate: str = DEFAULT_SURROGATE,
    ) -> None:
        self.plan = plan
        self.attacks = create_attacks(plan, inputs, default_surrogate)
        references = get_surrogate_references(self.attacks)
        classes = resolve_classes(SURROGATES, list(references.values()), "surrogate")
        self.factory_references = {classes[reference].name: reference for reference in references.values()}
        self.factories: dict[str, SurrogateFactory] = {
            name: classes[reference](plan.get_settings(classes[reference]), self.attacks[0].scope)
            for name, reference in sorted(self.factory_references.items())
        }
        self._surrogate_names = {method: classes[reference].name for method, reference in references.items()}
        victim_names = [*plan.classifiers, *plan.victims]
        self.auxiliary_models: dict[str, AuxiliaryModel] = {}
        for attack in self.attacks:
            with wrap_plugin_errors(describe_component(attack)):
                victim_names += [*group for group in attack.get_victim_groups()]
                self._add_auxiliary_models(attack)
        self.victim_names = tuple(dict.fromkeys(victim_names))

    @property
    def surrogate_keys(self) -> list[SurrogateKey]:
        return list(dict.fromkeys(*self.get_surrogate_keys(attack) for attack in self.attacks))

    def get_attacked_names(self) -> list[str]:
        """Return the victims whose gradients some attack needs."""
        groups = [*attack.get_victim_groups() for attack in self.attacks if attack.needs_gradients]
        return list(dict.fromkeys(*group for group in groups))

    def get_surrogate_keys(self, attack: Attack) -> list[SurrogateKey]:
        return [SurrogateKey(self._surrogate_names[attack.name], pose) for pose in attack.get_surrogate_poses()]

    def get_surrogate_poses(self, surrogate_name: str) -> list[Pose]:
        return [key.pose for key in self.surrogate_keys if key.name == surrogate_name]

    def check_trust(self, trust: TrustPolicy) -> None:
        repositories = [model.name for model in self.auxiliary_models.values()]
        trust.check_models([*self.victim_names, *self.plan.substitutes], repositories)

    def _add_auxiliary_models(self, attack: Attack) -> None:
        for key, model in attack.get_auxiliary_models().items():
            if self.auxiliary_models.setdefault(key, model) is not model:
                raise InputError(f"methods: {attack.name} and another method both name a model {key!r}. Rename one.")
