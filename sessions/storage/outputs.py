"""The outputs of cached tasks. Sessions store the field names, so they may not change."""

from collections.abc import Iterable

from pydantic import AliasChoices, Field
from pydantic.dataclasses import dataclass

ATTENTION_TOPIC = "attention"


@dataclass(frozen=True, kw_only=True)
class TaskOutput:
    def get_files(self) -> Iterable[str]:
        """Return the paths that `labrig verify` checks. Empty ones are ignored."""
        return ()


@dataclass(frozen=True, kw_only=True)
class FitOutput(TaskOutput):
    psnr: float
    ssim: float
    delta_e: float
    errors: str  # A heat map of the error on the test frames.
    captured: str  # One test frame.
    predicted: str  # The prediction of that frame.
    model: str
    grey: str
    grey_after: str
    seconds: float

    def get_files(self) -> Iterable[str]:
        return self.errors, self.captured, self.predicted, self.model, self.grey, self.grey_after


@dataclass(frozen=True, kw_only=True)
class PatternOutput(TaskOutput):
    pattern: str
    expected: str = ""

    def get_files(self) -> Iterable[str]:
        return self.pattern, self.expected


@dataclass(frozen=True, kw_only=True)
class ArtifactOutput(TaskOutput):
    """The output of a task that an attack runs itself. Format 1 names the field `latent` or `image`."""

    artifact: str = Field(validation_alias=AliasChoices("artifact", "latent", "image"))

    def get_files(self) -> Iterable[str]:
        return (self.artifact,)


@dataclass(frozen=True, kw_only=True)
class AttentionOutput(TaskOutput):
    classifier: str = ""
    picture: str = ""  # Empty if the victim has no attention map.

    def get_files(self) -> Iterable[str]:
        return (self.picture,)
