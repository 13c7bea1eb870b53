"""Creates a session from frames that were captured without labrig."""

from collections.abc import Iterator
from pathlib import Path

from labrig.core.bit_depth import BIT_DEPTHS, infer_bit_depth
from labrig.core.errors import InputError
from labrig.core.pose import Pose
from labrig.sessions.importers.copying import DatasetCopier
from labrig.sessions.importers.layouts import read_dataset
from labrig.sessions.importers.patterns import PatternReader
from labrig.sessions.pipeline.inputs import IMPORT_SURROGATE, copy_plan_inputs, create_components
from labrig.sessions.pipeline.models import ModelCache, resolve_class_names
from labrig.sessions.pipeline.phases.imported import require_importable
from labrig.sessions.plan.loading import PlanSource, load_plan, set_table_values
from labrig.sessions.plan.model import Plan
from labrig.sessions.session import Session
from labrig.sessions.storage.directory import create_session, resolve_output_directory
from labrig.sessions.storage.events import NoteEvent
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.store import SessionStore


def import_folder(
    folder: Path | str,
    out: Path | str | None = None,
    *,
    plan: PlanSource = None,
    setup: str | None = None,
    bit_depth: int | None = None,
    stretch: bool = False,
) -> Session:
    """Import one of the authors' layouts, or matching images in `projected/` and `captured/`.

    `bit_depth` is the camera's, for captures in 16-bit files. `stretch` accepts patterns that are not square.
    """
    if bit_depth is not None and bit_depth not in range(min(BIT_DEPTHS), max(BIT_DEPTHS) + 1):
        raise InputError(
            f"bit-depth: {bit_depth} is not a whole number from {min(BIT_DEPTHS)} to {max(BIT_DEPTHS)}. Correct it."
        )
    pattern_reader = PatternReader(stretch)
    dataset = read_dataset(Path(folder).expanduser(), setup, pattern_reader)
    bit_depth = bit_depth or infer_bit_depth(dataset.get_captures())
    directory, models = resolve_output_directory(out, dataset.name), ModelCache("cpu")
    import_plan = resolve_class_names(_adapt_plan(load_plan(plan)), models)
    metadata = SessionMetadata(
        kind="import",
        name=import_plan.name or dataset.name,
        subject=dataset.name,
        plan=import_plan.model_dump(mode="json"),
    )

    def copy_inputs(store: SessionStore) -> None:
        require_importable(create_components(store, import_plan))
        DatasetCopier(store, dataset, pattern_reader, import_plan.pattern_size, bit_depth).copy_dataset()
        store.commit_units([], *_create_notes(bit_depth, pattern_reader.screen_size))
        copy_plan_inputs(store, import_plan, models.get_labels(import_plan))

    with create_session(directory, metadata, copy_inputs):
        return Session(directory)


def _create_notes(bit_depth: int | None, screen_size: tuple[int, int] | None) -> Iterator[NoteEvent]:
    if bit_depth:
        yield NoteEvent(text=f"The 16-bit captures were read as {bit_depth}-bit data.")
    if screen_size and screen_size[0] != screen_size[1]:
        width, height = screen_size
        yield NoteEvent(text=f"The patterns were {width}x{height}. Stretch new ones to that size to project them.")


def _adapt_plan(plan: Plan) -> Plan:
    """Imported data has one trained pose, and no fringes."""
    warp_source = "mask" if plan.tables[IMPORT_SURROGATE].warp_from == "mask" else "patterns"
    surrogate_table = {IMPORT_SURROGATE: {"warp_from": warp_source, "patterns": ""}}
    plan = load_plan(plan, poses=[Pose()], scoring_poses=[], **surrogate_table)
    return set_table_values(plan, "surrogate", IMPORT_SURROGATE)
