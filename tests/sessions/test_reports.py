"""Scoring, the CSV files, headlines and evaluation."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import labrig
from labrig.core.grouping import group_by
from labrig.core.progress import Progress
from labrig.runtime.tensors import crop_center, to_images, to_tensor
from labrig.sessions.pipeline.models import ModelCache
from labrig.sessions.reporting.curves import compute_cumulative_success
from labrig.sessions.reporting.headlines import create_headlines
from labrig.sessions.reporting.tables import create_notes, format_success
from labrig.sessions.scoring.scoring import score_trials
from labrig.sessions.scoring.vlm import evaluate_vlm
from labrig.sessions.storage.directory import create_session, reopen_session
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.records import Trial
from labrig.sessions.storage.results import save_results
from labrig.sessions.workflows.pgd_training import harden_on_images
from labrig.victims.adversarial_training import PgdTrainingSettings
from labrig.victims.defences.registry import load_defence
from labrig.victims.vlm import VisionLanguageModel, mentions_class
from tests.support import TINY_CLASSIFIER, capture_frames, make_textures, open_small_rig, read_csv, write_images


def predict_label(victim, image):
    return victim.predict_images(image[None])[0].label


def test_results_csv_has_the_documented_columns_and_no_formulas(session_copy):
    with reopen_session(session_copy) as store:
        save_results(
            store,
            [replace(row, predicted_name="=1+1", angle_deg=-15) for row in labrig.open_session(session_copy).results],
        )
    labrig.evaluate(session_copy, TINY_CLASSIFIER)
    rows = read_csv(session_copy / "results.csv")
    expected_columns = (
        "method source d_thr target angle_deg zoom_mm pose_seen evidence classifier true_label clean_label predicted"
    )
    assert set(rows[0]) >= {
        *expected_columns.split(),
        "confidence",
        "success",
        "delta_e",
        "l2",
        "linf",
        "ssim",
        "pattern",
        "frame",
        "reference",
        *("delta_e_denoised", "delta_e_p99", "condition", "measured_angle_deg", "gradients"),
    }
    assert {(row["predicted_name"], row["angle_deg"]) for row in rows} == {("'=1+1", "-15.0")}
    assert {row["success"] for row in rows} <= {"true", "false"} and rows[0]["target"] == ""


def test_cells_that_were_already_wrong_are_excluded(session_copy):
    (classifier,) = ModelCache().get_victims([TINY_CLASSIFIER])
    with reopen_session(session_copy) as store:
        by_label = {
            predict_label(classifier, image): store.save_image("pictures/", image) for image in make_textures(30)
        }
        (clean, reference), (other, frame) = list(by_label.items())[:2]
        trial = Trial(method="m", pattern=frame, frame=frame, reference=reference)
        changes = [
            {},
            {"target": other},
            {"true_label": other},
            {"target": clean, "frame": reference},
            {"target": 9, "target_name": "yak"},
        ]
        results = score_trials(store, [replace(trial, **change) for change in changes], classifier)
    assert [(r.success, r.excluded) for r in results] == [
        *((True, ""), (True, ""), (False, "misread"), (False, "already_target"), (False, "unknown_target"))
    ]
    assert format_success(results) == "100% of 2" and len(create_notes(results)) == 3


def test_cumulative_success(complete_session):
    cells = [
        replace(complete_session.results[0], success=success, delta_e=d)
        for success, d in ((True, 2), (True, 4), (False, 1), (True, 2.5))
    ]
    assert compute_cumulative_success(cells, np.array([1, 2, 3, 9])).tolist() == [0, 0.25, 0.5, 0.75]


def test_headlines_never_call_a_failed_attack_robustness(complete_session):
    cell = replace(complete_session.results[0], success=False, excluded="")
    failed_cell = replace(cell, excluded="attack_failed")
    assert create_headlines([failed_cell]) == [
        "Untargeted: the attack failed, so this says nothing about the model's robustness."
    ]
    assert "does not show that the model is robust" in create_headlines([cell, failed_cell])[0]
    assert format_success([failed_cell]) == "attack failed"
    assert format_success([cell, failed_cell]) == "0% of 1 (attack failed in 1 more)"


def test_area_resize_is_scored_and_cached_apart(session_copy):
    (victim,) = ModelCache().get_victims([TINY_CLASSIFIER])
    trial = labrig.open_session(session_copy).results[0].get_trial()
    with reopen_session(session_copy) as store:
        own, area = score_trials(store, [trial, replace(trial, resize="area")], victim)
        square = crop_center(to_tensor(store.load_image(trial.frame)))
    (expected,) = victim.predict_images(to_images(torch.nn.functional.adaptive_avg_pool2d(square, victim.input_size)))
    assert area.confidence == pytest.approx(expected.confidence, abs=1e-4) and area.confidence != own.confidence


def test_evaluated_sweep_keeps_names_and_targets_and_is_pooled(tmp_path):
    names = ["pgd.png", "Café/pgd.png", "untargeted/eps0.5", "yak/pgd.png", "grey"]
    with open_small_rig() as rig:
        directory = labrig.sweep(rig, dict(zip(names, make_textures(5), strict=True)), [0], tmp_path / "sweep").path
    with pytest.raises(labrig.InputError, match="labrig evaluate"):
        labrig.report([directory], tmp_path / "pooled")
    results = labrig.evaluate(directory, TINY_CLASSIFIER, name="tiny")
    assert {row.pattern_name: (row.method, row.target_name, row.excluded == "unknown_target") for row in results} == {
        "pgd.png": ("pgd", "", False),
        "Café/pgd.png": ("pgd", "café", False),
        "untargeted/eps0.5": ("eps0.5", "", False),
        "yak/pgd.png": ("pgd", "yak", True),
        "grey": ("sweep grey", "", False),
    }
    assert {row["evaluation"] for row in read_csv(directory / "evaluations/tiny.csv")} == {"non-adaptive"}
    assert "By classifier (non-adaptive" in (directory / "report.html").read_text()
    labrig.evaluate(directory, TINY_CLASSIFIER, name="again")
    rows = read_csv(labrig.report([directory], tmp_path / "pooled")[0] / "table.csv")
    assert {(row["evaluation"], row["sessions"]) for row in rows if row["success"]} == {("non-adaptive", "1")}
    assert ("targeted", "pgd") in {(row["goal"], row["method"]) for row in rows}


def test_evaluate_reproduces_and_preserves_the_results(complete_session, session_copy):
    assert labrig.evaluate(session_copy, TINY_CLASSIFIER, name="again") == complete_session.results
    defended = labrig.evaluate(session_copy, TINY_CLASSIFIER, defences="jpeg:10,blur,bits:2", name="../defended")
    session = labrig.open_session(session_copy)
    assert session.results == complete_session.results and not session.verify()
    assert len(read_csv(session_copy / "evaluations/defended.csv")) == 3 * len(complete_session.results)
    confidences = group_by(defended, lambda row: row.defence).values()
    assert len({tuple(row.confidence for row in rows) for rows in [complete_session.results, *confidences]}) == 4


def test_diffpure_changes_more_at_higher_strength(tmp_path, backend):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    DDPMPipeline(UNet2DModel(16, norm_num_groups=4, **blocks), DDPMScheduler()).save_pretrained(tmp_path)
    (image,) = make_textures(1, 16)
    light, heavy = (
        np.abs(load_defence(f"diffpure:{time}@{tmp_path}", backend).apply(image[None])[0] - image.astype(int)).mean()
        for time in (0.01, 0.4)
    )
    assert light < 5 < heavy


def test_pgd_training_lowers_the_loss_and_its_weights_load(tmp_path):
    write_images(tmp_path / "data/ball", [image // 2 for image in make_textures(8)])
    write_images(tmp_path / "data/3", [image // 2 + 127 for image in make_textures(8)])
    losses = harden_on_images(
        tmp_path / "data",
        TINY_CLASSIFIER,
        tmp_path / "hard.safetensors",
        PgdTrainingSettings(25, 8, 2, 1e-2),
        "cpu",
        Progress(),
    )
    (hardened,) = ModelCache().get_victims([f"{TINY_CLASSIFIER}@{tmp_path / 'hard.safetensors'}"])
    (image,) = make_textures(1)
    assert losses[-1] < losses[0] / 3 and [
        predict_label(hardened, image // 2),
        predict_label(hardened, image // 2 + 127),
    ] == [0, 3]


def test_synonyms_match_as_whole_words():
    assert mentions_class("Two Golden-Retrievers.", "golden retriever") and mentions_class(
        "a coffee cup", "mug, coffee cup"
    )
    assert not mentions_class("a cockpit", "cock")


@pytest.mark.slow
def test_vision_language_model_is_scored(tmp_path):

    with create_session(tmp_path, SessionMetadata(kind="craft", name="vlm"), lambda _: None) as store:
        paths = []
        for scene in ("soccer", "tennis"):
            with labrig.mock_rig(scene) as rig:
                paths.append(store.save_image("pictures/", capture_frames(rig, [np.full((8, 8, 3), 200, np.uint8)])[0]))
        trial = Trial(
            method="swap", true_label=852, true_name="tennis ball", pattern=paths[0], frame=paths[0], reference=paths[1]
        )
        model = VisionLanguageModel("HuggingFaceTB/SmolVLM-256M-Instruct", ModelCache().backend)
        results = evaluate_vlm(store, [trial], model, None, lambda _: None)
    assert [result.classifier for result in results] == [f"{model.name} question", f"{model.name} description"]
    assert results[0].success and "tennis ball" in results[0].clean_name.lower()
