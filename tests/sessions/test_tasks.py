from functools import partial

import pytest
import torch

import labrig
from labrig.core.progress import Progress
from labrig.runtime import checkpoint
from labrig.sessions.pipeline.tasks import TaskRunner, TaskSpec
from labrig.sessions.storage.directory import create_session
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.outputs import AttentionOutput


@pytest.fixture
def run_tasks(tmp_path):
    with create_session(tmp_path, SessionMetadata(kind="craft", name="tasks")) as store:
        runner = TaskRunner(store, 0, torch.device("cpu"), Progress())
        yield partial(runner.run_cached_tasks, TaskSpec("test", None, AttentionOutput, batch_size=16))


def test_batch_is_halved_until_it_fits_in_memory(run_tasks):
    def compute(batch, *_, capacity=2):
        if len(batch) > capacity:
            raise torch.OutOfMemoryError
        return [AttentionOutput(classifier=item) for item in batch]

    assert [output.classifier for output in run_tasks("abcdefghi", compute)] == list("abcdefghi")
    with pytest.raises(labrig.InputError, match="--device cpu"):
        run_tasks("jk", partial(compute, capacity=0))


@pytest.mark.parametrize(("error_type", "expected_first_step"), [(KeyboardInterrupt, 3), (labrig.PluginError, 0)])
def test_checkpoint_survives_an_interrupt_but_not_a_plugin_error(
    run_tasks, monkeypatch, error_type, expected_first_step
):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_S", -1)
    steps = []

    def compute(batch, seed, checkpointer, failing_step=None):
        total = torch.zeros(())
        for step in checkpointer.iterate_steps(6, {"total": total}):
            if step == failing_step:
                raise error_type
            steps.append(step)
            total += step
        return [AttentionOutput(classifier=str(int(total)))]

    with pytest.raises(error_type):
        run_tasks("a", partial(compute, failing_step=3))
    steps.clear()
    assert run_tasks("a", compute)[0].classifier == "15"
    assert steps[0] == expected_first_step
