"""A session directory, opened for reading."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from labrig.core.grouping import group_by
from labrig.core.images import Image
from labrig.sessions.storage.integrity import verify_session
from labrig.sessions.storage.records import Frame, Result
from labrig.sessions.storage.results import MAIN_RESULTS, load_results
from labrig.sessions.storage.store import SessionStore
lazy from labrig.calibration.surrogates.pose_model import PoseModel
lazy from labrig.sessions.pipeline.surrogates import load_stored_surrogate


class Session:
    def __init__(self, directory: Path | str) -> None:
        self.store = SessionStore(directory)
        self.path = self.store.root
        self.metadata = self.store.metadata
        self.events = self.store.index.events
        self.status = self.store.index.status

    @cached_property
    def frames(self) -> list[Frame]:
        return [*unit.frames for unit in self.store.index.units.values()]

    @property
    def results(self) -> list[Result]:
        return self._result_sets.get(MAIN_RESULTS, [])

    @property
    def evaluations(self) -> dict[str, list[Result]]:
        return {
            name: results
            for name, results in self._result_sets.items()
            if name != MAIN_RESULTS and not any(result.condition for result in results)
        }

    @property
    def conditions(self) -> dict[str, list[Result]]:
        """The results of each replay and recalibration, by the name of its condition."""
        results = (*results for name, results in self._result_sets.items() if name != MAIN_RESULTS)
        return group_by([result for result in results if result.condition], lambda result: result.condition)

    def image(self, path: str) -> Image:
        """Load the image at a path that a frame or a result gives."""
        return self.store.load_image(path)

    def verify(self) -> dict[str, str]:
        """Return each damaged file, with `missing`, `altered` or `truncated`."""
        return verify_session(self.store)

    def load_surrogate(
        self, pose: Any, surrogate: str | None = None, *, device: str = "cpu", trust: Iterable[str] = ()
    ) -> PoseModel:
        """Return the differentiable callable, from patterns to predicted frames, that attacks get for `pose`.

        `surrogate` selects a kind, such as `pcnet`. By default it is the light model, if `pose` has one.
        """
        return load_stored_surrogate(self.store, pose, surrogate, device, trust)

    @cached_property
    def _result_sets(self) -> dict[str, list[Result]]:
        return load_results(self.store)


def open_session(folder: Path | str) -> Session:
    """Open a session directory. This runs no code from it, and reads nothing outside it."""
    return Session(folder)
