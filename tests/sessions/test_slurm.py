"""Job submission, against a stand-in for sbatch and against a real Slurm. docs/sessions.md says how to start one."""

import os
import subprocess
import time
from functools import partial

import pytest
from submitit.core.job_environment import SignalHandler
from submitit.core.utils import DelayedSubmission

import labrig
from labrig.sessions.workflows.slurm import compute_on_slurm, parse_time_limit, run_on_slurm
from tests.support import TINY_CLASSIFIER, create_tiny_plan, open_small_rig


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("90:01", 91), ("1:30:00", 90), ("2-12", 3600), ("1-0:30", 1470), ("1-0:0:30", 1441)],
)
def test_time_limit_is_converted_to_minutes(text, minutes):
    assert parse_time_limit(text) == minutes


@pytest.mark.parametrize("text", ["", "2h", "1.5", "1:2:3:4"])
def test_invalid_time_limit_is_refused(text):
    with pytest.raises(labrig.InputError, match="not a time limit"):
        parse_time_limit(text)


@pytest.mark.filterwarnings("ignore:.*:ResourceWarning")
@pytest.mark.parametrize(("time_limit", "times_out"), [("4:00:00", True), ("UNLIMITED", False), ("0", False)])
def test_pre_emption_is_not_counted_as_a_timeout(tmp_path, monkeypatch, time_limit, times_out):
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text("#!/bin/sh\necho Submitted batch job 7\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    updates = run_on_slurm({tmp_path: partial(str, "complete")}, "cpu", [f"time={time_limit}"], tmp_path / "logs")
    assert next(updates).status == "submitted"
    assert f"#SBATCH --time={time_limit}\n" in (tmp_path / "logs/7_submission.sh").read_text()
    submission = DelayedSubmission.load(tmp_path / "logs/7_submitted.pkl")
    assert submission.function.checkpoint().function.task() == "complete"
    handler = SignalHandler(None, None, submission)
    handler._start_time -= 3600
    assert not handler.has_timed_out()
    handler._start_time -= 3 * 3600 - 90
    assert handler.has_timed_out() == times_out


@pytest.mark.skipif("LABRIG_TEST_SLURM" not in os.environ, reason="set LABRIG_TEST_SLURM to submit jobs to your Slurm")
@pytest.mark.filterwarnings("ignore:.*:ResourceWarning")
def test_sessions_are_computed_and_survive_pre_emption(tmp_path):
    plan, directories = create_tiny_plan(methods="capaa", poses=[0]), [tmp_path / "short", tmp_path / "long one"]
    for directory, steps in zip(directories, (5, 1500), strict=True):
        with open_small_rig() as rig:
            labrig.run_session(rig, {**plan, "pcnet": {**plan["pcnet"], "steps": steps}}, directory, until="sample")
    updates = compute_on_slurm(directories, "cpu", [TINY_CLASSIFIER], ["mem=2G", "cpus-per-task=1"], tmp_path / "logs")
    _, job_id = next(updates).job_id, next(updates).job_id

    def count_starts():
        return sum(event["kind"] == "start" for event in labrig.open_session(directories[1]).events)

    def has_restarted():
        subprocess.run(["scontrol", "update", f"JobId={job_id}", "StartTime=now"], capture_output=True, check=False)
        return count_starts() == 3

    wait_until(lambda: any(directories[1].glob("checkpoints/*.safetensors")))
    subprocess.run(["scancel", "--signal=USR2", job_id], check=True)  # Slurm sends this before a pre-emption.
    wait_until(has_restarted)
    assert [update.status for update in updates] == ["needs the bench"] * 2
    assert "this job is preempted" in "".join(path.read_text() for path in (tmp_path / "logs").glob("*.err"))
    assert labrig.resume(directories[1], trust=[TINY_CLASSIFIER]).results
