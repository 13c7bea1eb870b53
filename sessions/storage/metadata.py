"""session.json."""

import json
from typing import Any, Literal

from pydantic import BaseModel

from labrig.core.errors import InputError
from labrig.sessions.storage.files import ContentStore

FORMAT_VERSION = 2
METADATA_FILE = "session.json"
MANIFEST_FILE = "campaign.json"  # In the directory of a study, an audit or a hardening.

type SessionKind = Literal["session", "sweep", "import", "craft"]


class InputDetails(BaseModel):
    name: str = ""
    target: int | None = None


class SessionMetadata(BaseModel):
    """Sessions store the field names, so they may not change."""

    format_version: int = FORMAT_VERSION
    kind: SessionKind
    name: str
    created: str = ""
    plan: dict[str, Any] = {}
    job: dict[str, Any] = {}  # What a sweep, a craft, an import or a replay needs beyond a plan.
    rig: dict[str, Any] = {}
    rig_id: str = ""
    simulated: bool = False
    moves: str = "camera"
    zoom: str = "stage"
    asks_operator: bool = False
    subject: str = ""  # Identifies the object, for pooling.
    condition: str = ""  # Set in a child session, which repeats its parent on the bench as it was later.
    inputs: dict[str, list[str]] = {}  # The paths of the copies of the user's files, by group.
    input_details: dict[str, list[InputDetails]] = {}  # Parallel to `inputs`, for the groups that have details.
    devices: dict[str, Any] = {}
    weights: dict[str, str] = {}
    versions: dict[str, str] = {}


def read_metadata(files: ContentStore) -> SessionMetadata:
    if files.resolve_path(MANIFEST_FILE).is_file():
        raise InputError(
            f"{files.root} holds several sessions. Name one of them or, to continue them all, repeat the command that "
            "started them."
        )
    if not (path := files.resolve_path(METADATA_FILE)).is_file():
        raise InputError(f"{files.root} is not a session: it has no {METADATA_FILE}. Check the path.")
    try:
        values = json.loads(path.read_bytes())
        if (version := values["format_version"]) <= FORMAT_VERSION:
            return SessionMetadata.model_validate(values)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}). Restore it from a copy.") from None
    raise InputError(f"{path} has format_version {version}, and this labrig reads up to {FORMAT_VERSION}. Upgrade it.")
