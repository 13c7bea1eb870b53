"""Runs resumable jobs, one for each directory, as a Slurm job array."""

import math
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from labrig.core.errors import InputError, summarize_error
from labrig.runtime.allocator import retain_freed_memory
from labrig.sessions.pipeline.inputs import load_components
from labrig.sessions.plan.trust import TrustPolicy
from labrig.sessions.storage.store import SessionStore
from labrig.sessions.workflows.resume import compute

MAX_TIMEOUT_COUNT = 50  # Pre-emptions do not count.
DEFAULT_SBATCH_OPTIONS = {"time": "240", "mem": "12G", "cpus-per-task": "4"}
UNLIMITED_TIMES, UNLIMITED_DURATION = ("unlimited", "infinite", "-1"), timedelta(days=365)
TIME_FORMATS = (
    re.compile(r"(?P<minutes>\d{1,7})(:(?P<seconds>\d{1,7}))?"),
    re.compile(r"(?P<hours>\d{1,7}):(?P<minutes>\d{1,7}):(?P<seconds>\d{1,7})"),
    re.compile(r"(?P<days>\d{1,7})-(?P<hours>\d{1,7})(:(?P<minutes>\d{1,7})(:(?P<seconds>\d{1,7}))?)?"),
)

# A picklable call that continues from the state in its directory, and returns the status that it reached.
type ResumableTask = Callable[[], str]


@dataclass(frozen=True)
class JobUpdate:
    directory: Path
    job_id: str
    status: str  # `submitted`, `failed`, or the status that the task returned.
    log_path: Path | None = None

    def __str__(self) -> str:
        log_advice = f"; see {self.log_path}" if self.log_path else ""
        return f"{self.directory}: job {self.job_id}, {self.status}{log_advice}"


@dataclass(frozen=True)
class _RequeueableJob:
    task: ResumableTask

    def __call__(self) -> str:
        retain_freed_memory()
        return self.task()

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or timeout. The directory holds all the state, so the call is repeated."""
        return _import_submitit().helpers.DelayedSubmission(self)


def validate_slurm_options(sbatch_options: Sequence[str], device: str) -> None:
    """Raise an InputError unless this machine can submit jobs with these options."""
    _import_submitit()
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("--slurm: there is no sbatch or srun here. Run this on the cluster's login node.")
    parse_time_limit(_parse_sbatch_options(sbatch_options, device).get("time", ""))


def run_on_slurm(
    tasks: Mapping[Path, ResumableTask], device: str, sbatch_options: Sequence[str], log_directory: Path
) -> Iterator[JobUpdate]:
    """Yield an update for each job when all are submitted, and another when it ends. Options are KEY=VALUE."""
    validate_slurm_options(sbatch_options, device)
    submitit, parameters = _import_submitit(), _parse_sbatch_options(sbatch_options, device)
    # submitit tells a timeout from a pre-emption by its own `time`, which defaults to 5 minutes.
    time_limit_minutes = parse_time_limit(parameters.get("time", ""))
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_TIMEOUT_COUNT)
    executor.update_parameters(job_name="labrig", time=time_limit_minutes, additional_parameters=parameters)
    try:
        jobs = dict(zip(tasks, executor.submit_array([*map(_RequeueableJob, tasks.values())]), strict=True))
    except RuntimeError as error:
        raise InputError(f"Slurm refused the jobs ({summarize_error(error)}). Adjust them with --sbatch.") from None
    yield from (JobUpdate(directory, job.job_id, "submitted") for directory, job in jobs.items())
    for directory, job in jobs.items():
        if job.exception():
            yield JobUpdate(directory, job.job_id, "failed", job.paths.stderr)
        else:
            yield JobUpdate(directory, job.job_id, job.result())


def compute_on_slurm(
    directories: Sequence[Path], device: str, trust: Sequence[str], sbatch_options: Sequence[str], log_directory: Path
) -> Iterator[JobUpdate]:
    """Run `compute` on each session. All of them are validated before any is submitted."""
    tasks = {path: partial(_compute_session, path, device, tuple(trust)) for path in map(Path.resolve, directories)}
    for directory in tasks:
        load_components(SessionStore(directory), TrustPolicy(trust))
    return run_on_slurm(tasks, device, sbatch_options, log_directory)


def parse_time_limit(text: str) -> int:
    """Convert one of sbatch's time formats to minutes, rounded up as Slurm does. Zero means no limit."""
    if text.lower() in UNLIMITED_TIMES:
        duration = UNLIMITED_DURATION
    elif match := next(filter(None, (pattern.fullmatch(text) for pattern in TIME_FORMATS)), None):
        duration = timedelta(**{unit: int(count) for unit, count in match.groupdict("0").items()})
    else:
        raise InputError(f"--sbatch: time={text} is not a time limit. Write it like time=90, 1:30:00 or 2-12.")
    return math.ceil((duration or UNLIMITED_DURATION) / timedelta(minutes=1))


def _compute_session(directory: Path, device: str, trust: Sequence[str]) -> str:
    return compute(directory, device=device, trust=trust).status


def _parse_sbatch_options(options: Sequence[str], device: str) -> dict[str, str]:
    parameters = DEFAULT_SBATCH_OPTIONS | ({} if device == "cpu" else {"gres": "gpu:1"})
    for option in options:
        key, separator, value = option.lstrip("-").partition("=")
        if not separator or not option.isprintable():
            raise InputError(f"--sbatch: {option!r} is not KEY=VALUE. Write it like partition=gpu.")
        parameters[key.replace("_", "-")] = value
    return {key: value for key, value in parameters.items() if value}


def _import_submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise InputError('--slurm needs the slurm extra. In a clone, run: pip install ".[slurm]"') from None
    return submitit
