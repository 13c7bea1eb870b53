"""Fits a surrogate at each sampled pose, and evaluates it on held-out frames."""

import time
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from labrig.calibration.surrogates.base import SurrogateFactory
from labrig.calibration.surrogates.evaluation import evaluate_surrogate
from labrig.calibration.surrogates.samples import CalibrationSamples, FitContext
from labrig.core.errors import InputError, PluginError
from labrig.core.images import GREY_LEVEL, Image, make_flat_image, render_heat_map
from labrig.core.pose import Pose
from labrig.core.progress import Step
from labrig.runtime.checkpoint import Checkpointer
from labrig.runtime.serialization import deserialize_tensors, serialize_tensors
from labrig.runtime.tensors import to_images, to_tensor
from labrig.runtime.validation import guard_plugin, validate_images
from labrig.sessions.pipeline.context import RunContext
from labrig.sessions.pipeline.phases.base import BenchCosts, Phase
from labrig.sessions.pipeline.surrogates import load_frozen_model
from labrig.sessions.pipeline.tasks import TaskSpec, split_progress
from labrig.sessions.plan.components import PlanComponents, SurrogateKey, describe_component
from labrig.sessions.storage.events import FitEvent
from labrig.sessions.storage.files import MODEL_PREFIX, PICTURE_PREFIX
from labrig.sessions.storage.outputs import FitOutput

HEAT_MAP_MAX_LEVELS = 16


class FitPhase(Phase):
    name = "fit"

    def estimate(self, components: PlanComponents, costs: BenchCosts) -> list[Step]:
        steps = []
        for name, factory in components.factories.items():
            step, pose_count = factory.estimate_fit(), len(components.get_surrogate_poses(name))
            steps.append(replace(step, seconds=pose_count * step.seconds, byte_count=pose_count * step.byte_count))
        return steps

    def run(self, run: RunContext) -> None:
        for name, factory in run.components.factories.items():
            poses = run.components.get_surrogate_poses(name)
            for index, pose in enumerate(poses):
                run.fits[SurrogateKey(name, pose)] = fit = _get_fit(
                    run, factory, pose, split_progress(index, len(poses))
                )
                _report_fit(run, factory, pose, fit)


def _get_fit(run: RunContext, factory: SurrogateFactory, pose: Pose, progress_range: tuple[float, float]) -> FitOutput:
    frames = [frame for _, frame in sorted(run.store.index.get_frames(factory.name, pose).items())]
    if not frames:
        raise InputError(f"This session has no training frames at {pose}. Import a directory that has them.")
    pairs = {frame.name: (frame.pattern, frame.path) for frame in frames}
    samples = CalibrationSamples(pairs, frames[0].references, run.store.load_image)

    def compute(_: object, seed: int, checkpointer: Checkpointer) -> list[FitOutput]:
        with guard_plugin(describe_component(factory)):
            return [_fit_surrogate(run, factory, samples, FitContext(run.models.backend, seed, checkpointer))]

    spec = TaskSpec(factory.task_topic, factory.get_settings_key(), FitOutput, progress_range=progress_range)
    return run.tasks.run_cached_tasks(spec, [list(pairs.values())], compute)[0]


def _fit_surrogate(
    run: RunContext, factory: SurrogateFactory, samples: CalibrationSamples, context: FitContext
) -> FitOutput:
    store, device, start_time = run.store, context.backend.device, time.perf_counter()
    model_data = serialize_tensors(factory.fit_model(samples, context).state_dict())
    seconds = time.perf_counter() - start_time
    # Attacks use the reloaded model, so that is the one to validate and evaluate.
    model = load_frozen_model(factory, deserialize_tensors(model_data, device), context.backend)
    patterns, frames = factory.get_test_samples(samples)
    _validate_model(model, patterns, frames, device, describe_component(factory))
    quality = evaluate_surrogate(model, patterns, frames, device)

    def save_prediction(pattern: Image) -> str:
        return store.save_image(PICTURE_PREFIX, to_images(model(to_tensor(pattern, device)))[0])

    grey_frames = samples.grey_frames or [save_prediction(make_flat_image(GREY_LEVEL, run.plan.pattern_size))]
    return FitOutput(
        psnr=round(quality.psnr, 4),
        ssim=round(quality.ssim, 4),
        delta_e=round(quality.delta_e, 4),
        errors=store.save_image(PICTURE_PREFIX, render_heat_map(quality.rms_error_levels, HEAT_MAP_MAX_LEVELS)),
        captured=store.save_image(PICTURE_PREFIX, frames[-1]),
        predicted=save_prediction(patterns[-1]),
        model=store.save_bytes(MODEL_PREFIX, model_data, ".safetensors"),
        grey=grey_frames[0],
        grey_after=grey_frames[-1],
        seconds=round(seconds, 2),
    )


def _validate_model(
    model: nn.Module, patterns: np.ndarray, frames: np.ndarray, device: torch.device, description: str
) -> None:
    if not len(patterns):
        raise PluginError(f"{description} has no held-out frames. Add a group named `test` to make_patterns.")
    predicted = model(to_tensor(patterns[0], device).requires_grad_())
    if not validate_images(predicted, [1, 3, *frames.shape[1:3]], description).requires_grad:
        raise PluginError(f"{description} is not differentiable. Compute its output from the patterns with torch.")


def _report_fit(run: RunContext, factory: SurrogateFactory, pose: Pose, fit: FitOutput) -> None:
    if not any((event.model, event.pose) == (fit.model, pose) for event in run.store.index.get_events(FitEvent)):
        reference = run.components.factory_references[factory.name]
        factory_field = "" if reference == factory.name else reference
        run.store.log_event(FitEvent(surrogate=factory.name, factory=factory_field, **vars(pose), **vars(fit)))
    if fit.psnr < factory.min_psnr_db:
        run.log_note(
            f"The {factory.name} model fits badly at {pose}: {fit.psnr:.1f} dB on unseen frames. {fit.errors} shows "
            f"where; look there for glare, movement or clipping. {factory.poor_fit_advice}".strip()
        )
