"""Gives an attack its context: surrogates, victims, and the session's storage and task cache."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from labrig.attacks.base import Attack
from labrig.attacks.context import AttackContext
from labrig.core.components import Artifact
from labrig.core.images import Image
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.serialization import deserialize_tensors, serialize_tensors
from labrig.runtime.validation import guard_plugin
from labrig.sessions.pipeline.attacked_victims import (
    AttackedVictim,
    blame_invalid_logits,
    extend_settings_key,
    prepare_victims,
)
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.pipeline.tasks import TaskSpec
from labrig.sessions.plan.components import SurrogateKey, describe_component
from labrig.sessions.storage.files import MODEL_PREFIX, PICTURE_PREFIX
from labrig.sessions.storage.outputs import ArtifactOutput


class SessionWorkspace:
    """Implements `labrig.attacks.context.Workspace`."""

    def __init__(self, run: RunContext, attack: Attack, victims: Sequence[AttackedVictim]) -> None:
        self._run, self._attack, self._victims = run, attack, victims

    def load_image(self, artifact: Artifact) -> Image:
        return self._run.store.load_image(artifact)

    def save_image(self, image: Image) -> Artifact:
        return self._run.store.save_image(PICTURE_PREFIX, image)

    def load_tensors(self, artifact: Artifact) -> dict[str, Tensor]:
        return deserialize_tensors(self._run.store.load_bytes(artifact), self._run.models.backend.device)

    def save_tensors(self, tensors: Mapping[str, Tensor]) -> Artifact:
        return self._run.store.save_bytes(MODEL_PREFIX, serialize_tensors(tensors), ".safetensors")

    def log_note(self, text: str) -> None:
        self._run.log_note(text)

    def get_patterns(self, method: str) -> Mapping[int | None, Artifact]:
        return {item.goal.target: item.record.pattern for item in self._run.patterns if item.attack.name == method}

    def run_cached_tasks[Item](
        self,
        topic: str,
        settings_key: object,
        items: Sequence[Item],
        compute: Callable[[list[Item], int, Checkpointer], Sequence[Artifact]],
        batch_size: int = 1,
    ) -> list[Artifact]:
        def compute_outputs(batch: list[Item], seed: int, checkpointer: Checkpointer) -> list[ArtifactOutput]:
            with guard_plugin(describe_component(self._attack)), blame_invalid_logits(self._victims):
                return [ArtifactOutput(artifact=artifact) for artifact in compute(batch, seed, checkpointer)]

        spec = TaskSpec(topic, extend_settings_key(self._run, self._victims, settings_key), ArtifactOutput, batch_size)
        return [output.artifact for output in self._run.tasks.run_cached_tasks(spec, items, compute_outputs)]


def create_attack_context(
    run: RunContext, attack: Attack, victim_names: Sequence[str], surrogate_keys: Sequence[SurrogateKey]
) -> AttackContext:
    victims = prepare_victims(run, attack, victim_names)
    return AttackContext(
        surrogates={key.pose: run.get_pose_model(key) for key in surrogate_keys},
        grey_frames={key.pose: run.fits[key].grey for key in surrogate_keys},
        victims=[victim for victim, _ in victims],
        auxiliary_models=run.models.get_auxiliary_models(attack.get_auxiliary_models()),
        pattern_size=run.plan.pattern_size,
        backend=run.models.backend,
        workspace=SessionWorkspace(run, attack, victims),
    )
