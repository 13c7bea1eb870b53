"""Writes the files that people open: the CSV files, plan.toml, report.html and printable images."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import PIL.Image
import tomli_w

from labrig.core.csv_export import encode_csv
from labrig.sessions.reporting.session_page import render_session_page
from labrig.sessions.reporting.tables import NON_ADAPTIVE, get_extra_metric_names
from labrig.sessions.scoring.result_sets import is_evaluation
from labrig.sessions.storage.records import MEASURED_FIELD_NAMES, Result
from labrig.sessions.storage.results import MAIN_RESULTS, load_results
from labrig.sessions.storage.store import SessionStore

# New columns go at the end, so that existing ones keep their positions.
RESULT_COLUMNS = (
    *("method", "source", "d_thr", "target", "target_name", "angle_deg", "zoom_mm", "distance_mm", "pose_seen"),
    *("evidence", "simulated", "classifier", "defence", "true_label", "clean_label", "clean_name", "predicted"),
    *("predicted_name", "confidence", "success", "excluded", "delta_e", "l2", "linf", "ssim", "lpips", "noise_floor"),
    *("pattern", "frame", "reference", "variant", "pattern_name", "delta_e_denoised", "delta_e_p99", "condition"),
    *(*MEASURED_FIELD_NAMES, "gradients", "resize"),
)
SWEEP_COLUMNS = ("name", "angle_deg", "zoom_mm", "distance_mm", "pattern", "path", "full_path", *MEASURED_FIELD_NAMES)
PRINT_SIZE_INCHES = 10 / 2.54  # As in RFCoA's paper.
JPEG_BLOCK_SIZE = 8
MAX_FILE_NAME_LENGTH = 80


def write_exports(store: SessionStore) -> None:
    result_sets, metadata = load_results(store), store.metadata
    files = {get_csv_path(name): _encode_results(name, results) for name, results in result_sets.items()}
    if metadata.kind == "session":
        files["plan.toml"] = tomli_w.dumps(_remove_nulls(metadata.plan)).encode()
    if metadata.kind == "sweep":
        files["frames.csv"] = encode_csv(SWEEP_COLUMNS, map(vars, store.index.get_pattern_frames()))
    if metadata.kind == "craft" and MAIN_RESULTS in result_sets:
        files |= _render_prints(store, result_sets[MAIN_RESULTS])
    store.write_exports({**files, "report.html": render_session_page(store, result_sets).encode()})


def get_csv_path(result_set_name: str) -> str:
    return (
        "results.csv" if result_set_name == MAIN_RESULTS else f"evaluations/{sanitize_file_name(result_set_name)}.csv"
    )


def sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).strip("-.")[:MAX_FILE_NAME_LENGTH]


def _encode_results(result_set_name: str, results: Sequence[Result]) -> bytes:
    label = {"evaluation": NON_ADAPTIVE} if is_evaluation(result_set_name, results) else {}
    rows = (result.get_columns() | label for result in results)
    return encode_csv([*RESULT_COLUMNS, *label, *get_extra_metric_names(results)], rows)


def _remove_nulls(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML has no null."""
    present = {key: value for key, value in table.items() if value is not None}
    return {key: _remove_nulls(value) if isinstance(value, Mapping) else value for key, value in present.items()}


def _render_prints(store: SessionStore, results: Sequence[Result]) -> dict[str, bytes]:
    """The first victim's results come first, with one for each image."""
    files: dict[str, bytes] = {}
    for number, (name, result) in enumerate(zip(store.metadata.job["names"], results, strict=False), 1):
        image, png, pdf = PIL.Image.fromarray(store.load_image(result.frame)), io.BytesIO(), io.BytesIO()
        image.save(png, "PNG", dpi=(image.width / PRINT_SIZE_INCHES,) * 2)
        # A PDF stores the image as JPEG, which preserves a pixel that fills a whole block.
        enlarged = image.resize((JPEG_BLOCK_SIZE * image.width,) * 2, PIL.Image.Resampling.NEAREST)
        enlarged.save(pdf, "PDF", resolution=enlarged.width / PRINT_SIZE_INCHES, quality=95, subsampling=0)
        stem = f"crafted/{number:03d}-{sanitize_file_name(name)}-{sanitize_file_name(result.target_name)}"
        files |= {f"{stem}.png": png.getvalue(), f"{stem}.pdf": pdf.getvalue()}
    return files
