"""The phases of an imported session. It has no bench, so new patterns are scored on predicted frames."""

from labrig.attacks.base import Attack
from labrig.attacks.registry import CONTROL_METHODS
from labrig.core.errors import InputError
from labrig.core.progress import Step
from labrig.sessions.importers.trials import get_imported_trials
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.pipeline.generation import mark_failed_patterns
from labrig.sessions.pipeline.inputs import IMPORT_SURROGATE
from labrig.sessions.pipeline.phases.base import BenchCosts
from labrig.sessions.pipeline.phases.classify import ClassifyPhase
from labrig.sessions.pipeline.phases.fit import FitPhase
from labrig.sessions.pipeline.phases.generate import GeneratePhase, estimate_attacks, render_attention_maps, run_attacks
from labrig.sessions.plan.components import PlanComponents, SurrogateKey
from labrig.sessions.storage.records import Trial


def _get_methods(components: PlanComponents) -> list[Attack]:
    return [attack for attack in components.attacks if attack.name not in CONTROL_METHODS]


def require_importable(components: PlanComponents) -> None:
    for attack in _get_methods(components):
        if components.get_surrogate_keys(attack) != [SurrogateKey(IMPORT_SURROGATE, components.plan.poses[0])]:
            raise InputError(
                f"methods: an imported session has no bench, and only the frames for {IMPORT_SURROGATE}, which "
                f"{attack.name} does not use. Change its surrogate, or remove it."
            )


class ImportedFitPhase(FitPhase):
    def run(self, run: RunContext) -> None:
        require_importable(run.components)
        super().run(run)


class ImportedGeneratePhase(GeneratePhase):
    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        return estimate_attacks(_get_methods(components))

    def run(self, run: RunContext) -> None:
        run_attacks(run, _get_methods(run.components))
        mark_failed_patterns(run)
        render_attention_maps(run)


class ImportedClassifyPhase(ClassifyPhase):
    def get_trials(self, run: RunContext) -> list[Trial]:
        ((key, fit),) = run.fits.items()
        predicted_trials = [
            Trial(
                **vars(pattern.record),
                **vars(key.pose),
                pose_seen=True,
                evidence="predicted",
                frame=pattern.record.expected,
                reference=fit.grey,
            )
            for pattern in run.patterns
        ]
        return [*get_imported_trials(run.store), *predicted_trials]
