"""The contract of each kind of component, over every registered one, and over one that is named `module:Name`."""

import inspect

import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

import labrig
from labrig.attacks.registry import ATTACKS
from labrig.calibration.surrogates.registry import SURROGATES
from labrig.drivers.base import DEVICE_KINDS, Camera, Projector, Stage
from labrig.drivers.registry import DRIVERS, MOCK_DRIVER, get_settings_class
from labrig.metrics.registry import METRICS, load_metric
from labrig.runtime.tensors import to_tensor
from labrig.sessions.plan.components import PlanComponents
from labrig.victims.defences.registry import DEFENCES, load_defence
from labrig.victims.loading import load_victim
from labrig.victims.registry import VICTIM_SOURCES
from tests.support import (
    TINY_CLASSIFIER,
    create_tiny_plan,
    make_textures,
    open_small_rig,
    run_tiny_session,
    write_images,
)

PLUGINS = "tests.contracts.plugins"
IMAGES = np.stack(make_textures(3))


def get_task_keys(session):
    return [key for key, unit in session.store.index.units.items() if unit.topic != "results"]


@pytest.mark.parametrize(
    "name", [*(name for name in ATTACKS.get_names() if name != "random"), f"{PLUGINS}:Noise", f"{PLUGINS}:Darkening"]
)
def test_attack_is_estimated_scored_reported_and_cached(name, tmp_path, autoencoder):
    attack_class = ATTACKS.resolve(name, "methods")
    small_values = {"classifiers": [TINY_CLASSIFIER], "autoencoder": autoencoder, "surrogate": "light"}
    small_values["directory"] = str(write_images(tmp_path / "patterns", make_textures(2)))
    table = {key: value for key, value in small_values.items() if key in attack_class.Settings.model_fields}
    values = create_tiny_plan(preset="smoke", methods=[name], poses=[0]) | {attack_class.get_table_name(): table}
    plan = labrig.load_plan(values)
    attack = next(attack for attack in PlanComponents(plan).attacks if isinstance(attack, attack_class))
    assert attack.estimate_steps()[-1].key == attack.task_topic
    with open_small_rig() as rig:
        session = labrig.run_session(rig, plan, tmp_path / "out", device="cpu")
    results = [row for row in session.results if row.method not in ("grey", "random") or row.method == name]
    assert len(results) == attack.count_patterns() > 0
    assert all(session.image(row.pattern).std() > 0 or name == "grey" for row in results)
    assert all(row.method in (session.path / "report.html").read_text() for row in results)
    (session.path / "results.csv").unlink()
    resumed = labrig.resume(session.path, trust=[name, TINY_CLASSIFIER, autoencoder], device="cpu")
    assert (get_task_keys(resumed), resumed.results) == (get_task_keys(session), session.results)


@pytest.mark.parametrize("name", [*SURROGATES.get_names(), f"{PLUGINS}:MeanColour"])
def test_surrogate_serves_attacks_and_loads_from_the_session(name, tmp_path):
    session = run_tiny_session(tmp_path, methods="capaa", poses=[0], capaa={"iterations": 2, "surrogate": name})
    surrogate = session.load_surrogate(0, trust=[name])
    result = session.results[0]
    patterns = to_tensor(session.image(result.pattern)).requires_grad_()
    predicted = surrogate(patterns)
    torch.testing.assert_close(predicted, to_tensor(session.image(result.expected)), atol=2 / 255, rtol=0)
    assert torch.autograd.grad(predicted.sum(), patterns)[0].abs().sum() > 0


@pytest.mark.parametrize(
    "source", [*VICTIM_SOURCES.get_names(), f"{PLUGINS}:LinearVictim", f"{PLUGINS}:BrightnessVictim"]
)
def test_victim_predicts_and_scores(source, backend, tmp_path):
    name = source if ":" in source else f"{source}:{VICTIM_SOURCES.resolve(source, 'classifiers').example_model}"
    if source == "torchvision":  # Its download host is not reachable everywhere, and timm has the same weights.
        weights = load_victim("resnet18", backend).network.state_dict()
        safetensors.torch.save_file(
            {key: value.contiguous() for key, value in weights.items()}, tmp_path / "w.safetensors"
        )
        name += f"@{tmp_path / 'w.safetensors'}"
    victim = load_victim(name, backend)
    predictions = victim.predict_images(IMAGES)
    assert [item.label for item in predictions] == [victim.predict_images(image[None])[0].label for image in IMAGES]
    assert not victim.score_prediction(predictions[0], predictions[0], None, None).success
    if isinstance(victim, labrig.DifferentiableVictim):
        frames = to_tensor(IMAGES, backend.device).requires_grad_()
        logits = victim(frames)
        assert logits.shape == (len(IMAGES), len(victim.labels))
        assert torch.autograd.grad(logits[:, 0].sum(), frames)[0].abs().sum() > 0


# AlexNet's weights are not on the Hub, so tests/metrics/test_lpips.py covers lpips_alex.
@pytest.mark.parametrize(
    "name", [*(name for name in METRICS.get_names() if name != "lpips_alex"), f"{PLUGINS}:max_error"]
)
def test_metric_gives_one_independent_value_an_image(name):
    metric, frames = load_metric(name), to_tensor(IMAGES)
    references = torch.cat([frames[:1], 1 - frames[1:]])
    values = metric.compute(frames, references)
    assert values[0] != values[1]
    assert values[1] == pytest.approx(metric.compute(frames[1:2], references[1:2])[0], rel=1e-3)


@pytest.mark.parametrize("name", [*DEFENCES.get_names(), f"{PLUGINS}:Dimming:0.5"])
def test_defence_changes_frames_deterministically(name, backend, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    DDPMPipeline(UNet2DModel(16, norm_num_groups=4, **blocks), DDPMScheduler()).save_pretrained(tmp_path)
    defence = load_defence(f"{name}@{tmp_path}", backend)
    defended = defence.apply(IMAGES)
    assert not np.array_equal(defended, IMAGES)
    assert np.array_equal(defended[1], defence.apply(IMAGES[1:2])[0])


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in DEVICE_KINDS for name in DRIVERS[kind].get_names()]
)
def test_driver_has_its_protocol_and_refuses_unknown_options(kind, name):
    driver = DRIVERS[kind].resolve(name, "driver")
    protocol = {"projector": Projector, "camera": Camera, "stage": Stage}[kind]
    for method_name, method in inspect.getmembers(protocol, inspect.isfunction):
        if not method_name.startswith("_"):
            assert len(inspect.signature(getattr(driver, method_name)).parameters) == len(
                inspect.signature(method).parameters
            )
    assert name == MOCK_DRIVER or get_settings_class(driver)
    devices = {other: {"driver": MOCK_DRIVER} for other in DEVICE_KINDS}
    with pytest.raises(labrig.InputError, match=rf"{kind}\.bogus: "):
        labrig.open_rig(devices | {kind: {"driver": name, "bogus": 1}})
