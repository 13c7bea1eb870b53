"""The time left, on a simulated clock."""

from types import SimpleNamespace

import pytest

from labrig.core import time_estimate
from labrig.core.progress import Step
from labrig.runtime import speed_probe
from labrig.sessions.pipeline import estimates
from labrig.sessions.pipeline.models import ModelCache
from tests.support import TINY_CLASSIFIER

CAPTURE_STEP = Step("capture", "", 100, frame_count=10, phase="capture")


@pytest.fixture
def advance_step(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time_estimate, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def advance(estimator, key, percentages, seconds_each):
        for percentage in percentages:
            clock.now += seconds_each
            estimator.update(key, percentage / 100)

    return advance


def create_estimator(*steps):
    estimator = time_estimate.TimeEstimator()
    estimator.start(steps)
    return estimator


def test_a_slow_bench_does_not_inflate_the_computation(advance_step):
    estimator = create_estimator(CAPTURE_STEP, Step("attack", "", 200))
    advance_step(estimator, "capture", range(1, 101), 5)
    assert estimator.estimate_seconds_left() == 200


def test_a_running_step_follows_its_own_rate(advance_step):
    estimator = create_estimator(Step("fit", "", 300), Step("attack", "", 100))
    advance_step(estimator, "fit", range(1, 101), 3)
    advance_step(estimator, "attack", range(1, 21), 4)
    assert estimator.estimate_seconds_left() == pytest.approx(80 * 4, rel=0.2)


def test_setup_time_does_not_count_as_slowness(advance_step):
    estimator = create_estimator(Step("attack", "", 100), Step("classify", "", 100))
    advance_step(estimator, "attack", [1], 30)
    assert estimator.estimate_seconds_left() == pytest.approx(199)


def test_cached_work_does_not_count_as_speed(advance_step):
    estimator = create_estimator(Step("fit", "", 300), Step("attack", "", 100))
    advance_step(estimator, "fit", [100], 0.001)
    assert estimator.estimate_seconds_left() == 100


def test_computation_is_scaled_by_the_machine_and_the_loaded_victims(monkeypatch):
    forward_s = 0.5 * 2 * estimates.REFERENCE_CLASSIFIER_FORWARD_S
    monkeypatch.setattr(estimates, "measure_time_ratios", lambda _: speed_probe.TimeRatios(forward=2, gradient=3))
    monkeypatch.setattr(estimates, "measure_call_seconds", lambda *_: forward_s)
    models = ModelCache("cpu")
    models.get_victim(TINY_CLASSIFIER)
    attack_steps = [Step(name, "", 100, phase="generate", victim_names=(name,)) for name in (TINY_CLASSIFIER, "vgg16")]
    steps = estimates.scale_steps([CAPTURE_STEP, Step("fit", "", 100, phase="fit"), *attack_steps], models)
    assert [step.seconds for step in steps] == pytest.approx([100, 200, 150, 300])
