"""Captures the frames that the surrogates are fitted to."""

from labrig.calibration.surrogates.base import SurrogateFactory
from labrig.calibration.surrogates.samples import format_sample_name
from labrig.core.errors import PluginError, wrap_plugin_errors
from labrig.core.image_files import load_image
from labrig.core.progress import Step
from labrig.sessions.acquisition.costs import FRAME_BYTES
from labrig.sessions.pipeline.context import CaptureRequest, RunContext
from labrig.sessions.pipeline.phases.base import GREY_FRAMES_PER_BATCH, BenchCosts, Phase
from labrig.sessions.plan.components import PlanComponents, describe_component
from labrig.sessions.storage.files import PATTERN_PREFIX
from labrig.sessions.storage.store import SessionStore


class SamplePhase(Phase):
    name = "sample"

    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        frame_count, keys = 0, components.surrogate_keys
        for name, factory in components.factories.items():
            with wrap_plugin_errors(describe_component(factory)):
                frame_count += len(components.get_surrogate_poses(name)) * (
                    factory.count_patterns() + GREY_FRAMES_PER_BATCH
                )
        move_count = len({key.pose for key in keys})
        frame_s = costs.pipelined_frame_s
        return [costs.estimate_capture(self.name, "sample the scene", frame_count, frame_s, move_count, FRAME_BYTES)]

    def run(self, run: RunContext) -> None:
        requests = []
        for name, factory in run.components.factories.items():
            patterns = _save_patterns(run.store, factory)
            requests += [CaptureRequest(pose, name, patterns) for pose in run.components.get_surrogate_poses(name)]
        run.capture_missing(requests, "calibration", self.name)


def _save_patterns(store: SessionStore, factory: SurrogateFactory) -> dict[str, str]:
    description, size, paths = describe_component(factory), factory.scope.pattern_size, {}
    with wrap_plugin_errors(description):
        for group, patterns in factory.make_patterns().items():
            for index, pattern in enumerate(patterns):
                image = load_image(pattern, f"{description} made a pattern that")
                if image.shape[:2] != (size, size):
                    raise PluginError(
                        f"{description} made a pattern of shape {image.shape}. Make it {size} x {size} x 3."
                    )
                paths[format_sample_name(group, index)] = store.save_image(PATTERN_PREFIX, image)
    return paths
