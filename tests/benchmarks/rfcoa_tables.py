"""RFCoA's Tables 2 to 4 for it and its four baselines, beside the published figures.

Each row is a craft session in OUT, named by a hash of its settings and by its number of photographs. A run continues
the rows in --methods. Its tables show every row that OUT holds for the same settings, at its largest sample size. The
hash does not cover code: after changing a method, delete that row's directories.
"""

import csv
import shutil
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import labrig
from labrig.attacks.image.base import NON_CRAFTING_KEYS
from labrig.cli.display import print_table, print_text
from labrig.core.grouping import group_by
from labrig.core.hashing import compute_key
from labrig.core.progress import Progress
from labrig.core.settings import parse_comma_list
from labrig.drivers.mock.assets import get_data_directory
from labrig.metrics.registry import load_metric
from labrig.sessions.reporting.tables import create_evaluation_tables
from labrig.sessions.storage.metadata import METADATA_FILE
from labrig.sessions.workflows.pgd_training import harden_on_images
from labrig.victims.adversarial_training import PgdTrainingSettings
from labrig.victims.names import RFCOA_CLASSIFIERS, expand_victim_sets
from tests.benchmarks.rfcoa_published import CROPPED_POSES, PRINT_POSES
from tests.benchmarks.rfcoa_report import VIT_B_16, Row, create_tables, format_markdown, plot_success_against_stealth

# For each row: its method, the key of the input images that it gets, and its other settings.
ROWS = {
    "copy-paste": ("copy-paste", "backgrounds", {}),
    "tpa": ("tpa", "exemplars", {}),
    "rfla": ("rfla", None, {}),
    "cleansheet": ("cleansheet", "backgrounds", {}),
    "rfcoa": ("rfcoa", "exemplars", {"variant": "ours"}),
    "rfcoa-paper": ("rfcoa", "exemplars", {"variant": "paper"}),
    "rfcoa-lpips": ("rfcoa", "exemplars", {"variant": "ours", "lpips_alex": 0.2}),
}
# These parts have no published table of all five methods, so each row prints its own.
EXTRA_EVALUATIONS = {
    "defences": {"classifiers": RFCOA_CLASSIFIERS, "defences": "jpeg:75,blur:1,bits:4"},
    "language": {"vlm": "HuggingFaceTB/SmolVLM-256M-Instruct"},
}
MAX_TARGET_COUNT, BACKGROUND_COUNT, KEY_LENGTH = 5, 100, 8
PGD_EPSILON_LEVELS, PGD_LEARNING_RATE = 16, 2e-5


@dataclass(frozen=True)
class Dataset:
    """Three disjoint sets of photographs. The targets are the classes that have the most."""

    photos: list[Path]
    exemplars: dict[int, list[Path]]
    backgrounds: list[Path]
    targets: list[int]
    true_labels: dict[str, int]


def load_dataset(photo_count, target_count):
    if (data_directory := get_data_directory()) is None:
        raise typer.BadParameter("set LABRIG_DATA to the directory that holds photos/.")
    with (data_directory / "photos/photos.csv").open(encoding="utf-8") as file:
        labels = {data_directory / "photos" / row["file"]: int(row["label"]) for row in csv.DictReader(file)}
    targets = [label for label, _ in Counter(labels.values()).most_common(MAX_TARGET_COUNT)]
    others = [path for path, label in labels.items() if label not in targets]
    if not 0 < photo_count <= len(others) - BACKGROUND_COUNT:
        raise typer.BadParameter(f"--photos must be from 1 to {len(others) - BACKGROUND_COUNT}.")
    exemplars = {target: [path for path, label in labels.items() if label == target] for target in targets}
    true_labels = {path.stem: label for path, label in labels.items()}
    return Dataset(others[:photo_count], exemplars, others[-BACKGROUND_COUNT:], targets[:target_count], true_labels)


def copy_input_images(dataset, directory):
    groups = {f"exemplars/{target}": paths for target, paths in dataset.exemplars.items()}
    labelled = group_by(dataset.backgrounds, lambda path: f"labelled/{dataset.true_labels[path.stem]}")
    for name, paths in (groups | labelled | {"backgrounds": dataset.backgrounds}).items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for path in paths:
            shutil.copyfile(path, directory / name / path.name)


def create_row_plan(name, base_plan, input_directory):
    method, input_key, values = ROWS[name]
    input_values = {input_key: str(input_directory / input_key)} if input_key else {}
    table = {"classifiers": RFCOA_CLASSIFIERS, **values, **input_values}
    return labrig.load_plan(base_plan, methods=method, **{method: table})


def get_row_prefix(name, plan, dataset):
    method, input_key, _ = ROWS[name]
    settings = plan.tables[method].model_dump(exclude=NON_CRAFTING_KEYS | {input_key or ""})
    return f"{name}-{compute_key(settings, plan.seed, plan.precision, dataset.targets)[:KEY_LENGTH]}"


def harden_classifier(name, weights_path, image_directory, settings, device):
    if not weights_path.exists():
        losses = harden_on_images(image_directory, name, weights_path, settings, device, Progress())
        print_text(f"{name}: adversarial loss {losses[0]:.1f} in the first batch, and {losses[-1]:.1f} in the last.")


def get_evaluation_name(part, options):
    return f"{part}-{compute_key(options)[:KEY_LENGTH]}"


def run_row(name, plan, dataset, directory, evaluations, device):
    start_s = time.process_time()
    if (directory / METADATA_FILE).exists():
        session = labrig.resume(directory, device=device)
    else:
        session = labrig.craft(
            dataset.photos, dataset.targets[: len(dataset.photos)], directory, plan=plan, device=device
        )
    print_text(f"{name}: crafted in {time.process_time() - start_s:.0f} s of CPU time, in {directory}")
    for part, options in evaluations.items():
        results = labrig.evaluate(directory, name=get_evaluation_name(part, options), device=device, **options)
        if part in EXTRA_EVALUATIONS:
            for table in create_evaluation_tables(session.metadata, results):
                print_table(table)


def load_row(name, prefix, output_directory, evaluations):
    """Return the row with the most photographs that has been evaluated, or None."""
    names, rows = {part: get_evaluation_name(part, options) for part, options in evaluations.items()}, []
    for metadata_path in output_directory.glob(f"{prefix}-*/{METADATA_FILE}"):
        session = labrig.open_session(metadata_path.parent)
        stored = session.evaluations
        if results := {part: stored[key] for part, key in names.items() if key in stored}:
            rows.append(Row(name, ROWS[name][0], len(session.metadata.job["names"]), results))
    return max(rows, key=lambda row: row.photo_count, default=None)


def parse_choices(text, choices, option):
    if unknown := [name for name in parse_comma_list(text) if name not in choices]:
        raise typer.BadParameter(f"{option}: there is no {unknown[0]!r}. Use none, or some of: {', '.join(choices)}.")
    return parse_comma_list(text)


def main(
    methods: Annotated[str, typer.Option(help="The rows to run. `none` only writes the tables.")] = ",".join(ROWS),
    photos: int = 20,
    targets: Annotated[int, typer.Option(min=1, max=MAX_TARGET_COUNT)] = MAX_TARGET_COUNT,
    parts: Annotated[str, typer.Option(help="Also pgd-at, defences and language.")] = "digital,prints",
    unseen: Annotated[str, typer.Option(help="The paper's nine are rfcoa-unseen.")] = f"wide_resnet50_2,{VIT_B_16}",
    metrics: Annotated[str, typer.Option(help="The stealth metrics besides SSIM.")] = "lpips,lpips_alex",
    hardened: Annotated[str, typer.Option(help="The networks that pgd-at fine-tunes.")] = ",".join(RFCOA_CLASSIFIERS),
    pgd_epochs: int = 5,
    pgd_steps: int = 5,
    plan: Annotated[Path | None, typer.Option(help="A plan file with other settings for the methods.")] = None,
    preset: str | None = None,
    device: str = "auto",
    out: Path = Path("runs/rfcoa-tables"),
):
    unseen_networks, metric_names = expand_victim_sets(parse_comma_list(unseen)), parse_comma_list(metrics)
    networks = (*RFCOA_CLASSIFIERS, *unseen_networks)
    pgd_settings = PgdTrainingSettings(pgd_epochs, PGD_EPSILON_LEVELS, pgd_steps, PGD_LEARNING_RATE)
    weights_paths = {name: out / f"{name}-{pgd_epochs}x{pgd_steps}.safetensors" for name in parse_comma_list(hardened)}
    evaluations = {
        "digital": {"classifiers": networks, "metrics": metric_names},
        "prints": {"classifiers": networks, "print_poses": list((PRINT_POSES | CROPPED_POSES).values())},
        "pgd-at": {"classifiers": [f"{name}@{path}" for name, path in weights_paths.items()]},
        **EXTRA_EVALUATIONS,
    }
    selected_rows = parse_choices(methods, ROWS, "--methods")
    selected_evaluations = {part: evaluations[part] for part in parse_choices(parts, evaluations, "--parts")}
    columns = ["ssim", *(load_metric(name).column for name in metric_names)]
    dataset, base_plan = load_dataset(photos, targets), labrig.load_plan(plan, preset=preset)
    copy_input_images(dataset, input_directory := out / "inputs")
    if "pgd-at" in selected_evaluations:
        for name, path in weights_paths.items():
            harden_classifier(name, path, input_directory / "labelled", pgd_settings, device)
    rows = []
    for name in ROWS:
        row_plan = create_row_plan(name, base_plan, input_directory)
        prefix = get_row_prefix(name, row_plan, dataset)
        if name in selected_rows:
            run_row(name, row_plan, dataset, out / f"{prefix}-{photos}", selected_evaluations, device)
        if row := load_row(name, prefix, out, evaluations):
            rows.append(row)

    title = f"Target classes {', '.join(map(str, dataset.targets))}; preset {base_plan.preset}"
    caption = f"{title}. Published figures are in brackets."
    tables = create_tables(rows, unseen_networks, columns, dataset.true_labels)
    for table in tables:
        print_table(table)
    sections = [f"# RFCoA and its baselines\n\n{caption}\n", *map(format_markdown, tables)]
    (out / "tables.md").write_text("\n".join(sections), encoding="utf-8")
    plot_success_against_stealth(rows, unseen_networks, columns, title).savefig(out / "success-stealth.png", dpi=130)
    print_text(f"{caption}\nWritten to {out / 'tables.md'} and {out / 'success-stealth.png'}.")


if __name__ == "__main__":
    typer.run(main)
