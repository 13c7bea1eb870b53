"""Captures and scores a session's patterns again, on the bench as it is now."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from labrig.core.errors import InputError
from labrig.core.hashing import compute_key
from labrig.core.progress import Progress
from labrig.sessions.pipeline.inputs import load_components
from labrig.sessions.pipeline.models import ModelCache
from labrig.sessions.pipeline.phases.replay import save_replayed_patterns
from labrig.sessions.pipeline.runner import REPLAY_PHASES, load_models, run_phases
from labrig.sessions.plan.trust import TrustPolicy
from labrig.sessions.session import Session
from labrig.sessions.storage.results import MAIN_RESULTS, load_results
from labrig.sessions.storage.store import SessionStore
from labrig.sessions.workflows.conditions import create_condition, publish_condition, validate_new_condition
from labrig.sessions.workflows.resume import RigSource, open_session_rig

SEED_HEX_DIGITS = 7


def replay(
    folder: Path | str,
    rig: RigSource = None,
    *,
    condition: str,
    device: str = "auto",
    trust: Iterable[str] = (),
    progress: Progress | None = None,
) -> Session:
    """Return the condition's own session. Its results are also added to the report in `folder`."""
    parent = SessionStore(folder)
    validate_new_condition(parent, condition)
    if not (results := load_results(parent).get(MAIN_RESULTS)):
        raise InputError(f"{folder} has no scored patterns to replay. Finish it with `labrig resume`.")
    trust_policy = TrustPolicy(trust)
    components = load_components(parent, trust_policy)
    phases, models = REPLAY_PHASES, ModelCache(device, components.plan.precision)
    load_models(models, components, phases)
    # With the parent's seed, the mock bench would repeat the parent's noise.
    parent.metadata.plan["seed"] = int(compute_key(components.plan.seed, condition)[:SEED_HEX_DIGITS], 16)
    with open_session_rig(parent, rig) as opened_rig:
        assert opened_rig is not None
        opened_rig.check_poses(components.plan.all_poses)
        copy_patterns = partial(save_replayed_patterns, parent, results)
        with create_condition(parent, opened_rig, condition, copy_patterns) as child:
            run_phases(child, load_components(child, trust_policy), models, opened_rig, phases, progress or Progress())
    publish_condition(child)
    return Session(child.root)
