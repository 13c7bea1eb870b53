"""One session's self-contained report."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from pydantic_core import to_jsonable_python

from labrig.core.grouping import group_by
from labrig.core.hashing import compute_key
from labrig.core.pose import Pose
from labrig.sessions.reporting import tables
from labrig.sessions.reporting.curves import compute_success_curves, render_svg
from labrig.sessions.reporting.headlines import create_headlines
from labrig.sessions.reporting.html import encode_data_url, render_template
from labrig.sessions.reporting.page_images import DIFFERENCE_GAIN, PageImages
from labrig.sessions.reporting.samples import Sample
from labrig.sessions.scoring.result_sets import is_evaluation
from labrig.sessions.storage.events import (
    CheckEvent,
    FaultEvent,
    FitEvent,
    NoteEvent,
    RealignEvent,
    RegistrationEvent,
    RetakeEvent,
)
from labrig.sessions.storage.files import PICTURE_PREFIX
from labrig.sessions.storage.index import SessionIndex
from labrig.sessions.storage.outputs import ATTENTION_TOPIC, AttentionOutput
from labrig.sessions.storage.records import Result, Unit
from labrig.sessions.storage.results import MAIN_RESULTS
from labrig.sessions.storage.store import SessionStore

MAX_GRID_IMAGES = 1500
MAX_SWEEP_IMAGES = 120
CURVES_TOPIC = "curves"


@dataclass(frozen=True)
class Grid:
    """Each row holds one pattern's results under one condition, by pose."""

    poses: list[Pose]
    rows: list[dict[Pose, list[Result]]]
    total_row_count: int


def render_session_page(store: SessionStore, result_sets: Mapping[str, list[Result]]) -> str:
    metadata, index, results = store.metadata, store.index, result_sets.get(MAIN_RESULTS, [])
    evaluations = {name: rows for name, rows in result_sets.items() if rows and is_evaluation(name, rows)}
    condition_results = [
        *rows for name, rows in result_sets.items() if name != MAIN_RESULTS and name not in evaluations
    ]
    main_results, curves, detail_tables = tables.get_main_results(metadata, results), None, []
    if results and metadata.kind != "craft":
        curves = _get_curves(store, main_results)
        detail_tables = [tables.create_classifier_table(metadata, results), tables.create_pose_table(metadata, results)]
    summaries = [tables.create_summary_table(metadata, results)] if results else []
    if condition_results:
        summaries.append(tables.create_condition_table(metadata, [*results, *condition_results]))
    grids = _create_grids({MAIN_RESULTS: [*results, *condition_results], **evaluations})
    check = index.get_last_event(CheckEvent)
    attention_maps = (AttentionOutput(**unit.result) for unit in index.find_units_by_topic(ATTENTION_TOPIC))
    return render_template(
        "session.html",
        metadata=metadata,
        headlines=create_headlines(main_results),
        summaries=summaries,
        curves=curves,
        detail_tables=detail_tables,
        evaluations={name: tables.create_evaluation_tables(metadata, rows) for name, rows in evaluations.items()},
        grid=grids.pop(MAIN_RESULTS, None),
        evaluation_grids=grids,
        sweep_frames=index.get_pattern_frames()[:MAX_SWEEP_IMAGES] if metadata.kind == "sweep" and not grids else [],
        fits=_get_current_fits(store),
        attention_maps=[output for output in attention_maps if output.picture],
        check_results=check.findings if check else [],
        incidents=[*_describe_measured_angles(index), *_describe_incidents(index)],
        notes=[event.text for event in index.get_events(NoteEvent)],
        metadata_json=json.dumps(
            metadata.model_dump(exclude={"inputs", "input_details", "job"}), indent=1, ensure_ascii=False
        ),
        images=PageImages(store),
        format_method=tables.format_method,
        difference_gain=DIFFERENCE_GAIN,
    )


def _get_curves(store: SessionStore, results: Sequence[Result]) -> str | None:
    """Return a data URL. The figure is cached, because matplotlib would take most of an evaluation's time."""
    metadata = store.metadata
    sample = Sample(metadata.subject, metadata.name, metadata, tables.get_planned_poses(metadata), results)
    if not (curves := compute_success_curves([sample])):
        return None
    title = "Cumulative success (simulated)" if metadata.simulated else "Cumulative success"
    key = compute_key(CURVES_TOPIC, title, to_jsonable_python(curves, fallback=lambda array: array.tolist()))
    if key not in store.index.units or store.get_integrity_error(store.index.units[key].files[0]):
        path = store.save_bytes(PICTURE_PREFIX, render_svg(curves, title), ".svg")
        store.commit_units([Unit(key=key, topic=CURVES_TOPIC, files=(path,))])
    return encode_data_url(store.load_bytes(store.index.units[key].files[0]), "svg+xml")


def _create_grids(result_sets: Mapping[str, list[Result]]) -> dict[str, Grid]:
    """A set gets a grid if it has boxes, or frames that no earlier grid has. The grids share MAX_GRID_IMAGES."""
    grids, image_count = {}, 0
    shown_frames: set[str] = set()
    for name, results in result_sets.items():
        if not any(result.frame not in shown_frames or result.boxes or result.clean_boxes for result in results):
            continue
        poses = sorted({result.pose for result in results}, key=_get_pose_order)
        patterns = group_by(
            results, lambda row: (row.method, row.variant, row.source, row.d_thr, row.target, row.pattern)
        )
        rows = [*group_by(group, lambda row: row.condition).values() for group in patterns.values()]
        shown_rows = islice(rows, (MAX_GRID_IMAGES - image_count) // len(poses))
        grids[name] = Grid(poses, [group_by(cells, lambda row: row.pose) for cells in shown_rows], len(rows))
        image_count += len(grids[name].rows) * len(poses)
        shown_frames |= {result.frame for result in results}
    return grids


def _describe_measured_angles(index: SessionIndex) -> list[str]:
    angles = {frame.pose: frame.measured_angle_deg for frame in index.get_pattern_frames() if frame.role == "score"}
    errors = [abs(angle - pose.angle_deg) for pose, angle in angles.items() if angle is not None]
    lines = [f"Measured angles are within {max(errors):.2f}° of the commanded ones."] if errors else []
    if unverified_poses := [str(pose) for pose, angle in angles.items() if angle is None]:
        lines.append(f"Angle unverified (as commanded) at: {'; '.join(unverified_poses)}.")
    return lines


def _get_pose_order(pose: Pose) -> tuple[float, ...]:
    return pose.distance_mm, pose.zoom_mm != 0, pose.angle_deg, pose.zoom_mm


def _describe_incidents(index: SessionIndex) -> list[str]:
    shifts = [event.shift_px for event in index.get_events(RegistrationEvent)]
    lines = [f"{len(shifts)} returns to a pose; the largest shift was {max(shifts):.2f} px."] if shifts else []
    for pose, retakes in group_by(index.get_events(RetakeEvent), lambda event: event.pose).items():
        (reason, _), *_ = Counter(event.reason for event in retakes).most_common()
        lines.append(f"Retakes at {pose}: {len(retakes)}, most often because {reason}.")
    for event in index.get_events(RealignEvent, FaultEvent):
        match event:
            case RealignEvent():
                lines.append(f"Realignment at {event.pose}.")
            case FaultEvent():
                lines.append(f"Fault: {event.message}")
    return lines


def _get_current_fits(store: SessionStore) -> list[FitEvent]:
    fits = store.index.get_events(FitEvent)
    intact_fits = (fit for fit in fits if all(store.resolve_path(path).is_file() for path in fit.get_files()))
    return list({(fit.surrogate, fit.pose): fit for fit in intact_fits}.values())
