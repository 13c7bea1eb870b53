"""Each method's options must change its patterns in the documented way. A real network scores the results."""

import shutil

import numpy as np
import pytest

import labrig
from labrig.sessions.reporting.statistics import compute_success_rate
from tests.support import TINY_CLASSIFIER, capture_frames, make_textures, run_tiny_session, write_images

SECOND_CLASSIFIER = "tests.contracts.plugins:LinearVictim"


def get_perturbation(session, method):
    return session.image(next(row.pattern for row in session.results if row.method == method)) - 128.0


def compute_correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def compute_roughness(perturbation):
    return np.abs(np.diff(perturbation, axis=0)).mean() / np.abs(perturbation).mean()


@pytest.fixture(scope="module")
def resnet_session(tmp_path_factory):
    plan = {"methods": "capaa,capaa-no-attention,anypose", "classifiers": "resnet18", "targets": [], "poses": [0]}
    plan |= {"capaa": {"surrogate": "light", "iterations": 20}, "anypose": {"steps": 15, "rounds": 0}}
    with labrig.mock_rig() as rig:
        return labrig.run_session(rig, plan, tmp_path_factory.mktemp("resnet"))


def test_attention_concentrates_the_pattern_on_the_object(resnet_session):
    def get_central_energy_fraction(method):
        energy = get_perturbation(resnet_session, method) ** 2
        return energy[64:192, 64:192].sum() / energy.sum()

    assert get_central_energy_fraction("capaa") > get_central_energy_fraction("capaa-no-attention") + 0.03
    assert compute_success_rate(row for row in resnet_session.results if row.method == "capaa-no-attention") == 1


def test_transfer_makes_a_smoother_pattern_that_still_succeeds(resnet_session, tmp_path):
    plan = labrig.load_plan(resnet_session.metadata.plan, methods="anypose", anypose={"transfer": True})
    with labrig.mock_rig() as rig:
        session = labrig.run_session(rig, plan, tmp_path)
    transfer, default = (get_perturbation(item, "anypose") for item in (session, resnet_session))
    assert compute_roughness(transfer) < 0.95 * compute_roughness(default)
    assert compute_success_rate(row for row in session.results if row.method == "anypose") == 1


def test_capaa_single_makes_one_pattern_for_each_classifier(tmp_path):
    classifiers = [TINY_CLASSIFIER, "tests.contracts.plugins:OtherTiny"]
    session = run_tiny_session(tmp_path, methods="capaa,capaa-single", classifiers=classifiers, targets=[], poses=[0])
    patterns = {(row.method, row.source_names): row.pattern for row in session.results if row.source}
    assert set(patterns) == {("capaa", tuple(classifiers)), *(("capaa-single", (name,)) for name in classifiers)}
    assert len(set(patterns.values())) == 3


def test_helpers_shape_the_pattern_and_score_only_it(tmp_path):
    alone, helped = (
        run_tiny_session(tmp_path / name, methods="anypose", poses=[0], anypose={"steps": 8, "helpers": helpers})
        for name, helpers in {"alone": [], "helped": [SECOND_CLASSIFIER]}.items()
    )
    assert {row.method for row in helped.results if row.classifier == SECOND_CLASSIFIER} == {"anypose"}
    assert compute_correlation(get_perturbation(alone, "anypose"), get_perturbation(helped, "anypose")) < 0.95


def test_start_initialises_from_another_methods_pattern(tmp_path, autoencoder):
    anypose = {"start": "rfcoa", "steps": 1, "rate": 1e-4, "rounds": 0}
    session = run_tiny_session(
        tmp_path, autoencoder=autoencoder, methods="anypose,rfcoa", untargeted=False, poses=[0], anypose=anypose
    )
    assert compute_correlation(get_perturbation(session, "anypose"), get_perturbation(session, "rfcoa")) > 0.9


def test_rfcoa_paper_variant_raises_the_target_within_its_ssim_limit(tmp_path):
    with labrig.mock_rig("soccer") as rig:
        photographs = write_images(tmp_path / "photographs", capture_frames(rig, [np.full((8, 8, 3), 128, np.uint8)]))
    settings = {"variant": "paper", "classifiers": "resnet18", "size": 32, "feature_steps": 2, "fusion_steps": 25}
    (result,) = labrig.craft(photographs, "golf ball", tmp_path / "out", plan={"rfcoa": settings}).results
    assert (result.method, result.variant, result.clean_name, result.success) == ("rfcoa", "paper", "soccer ball", True)
    assert result.ssim >= 0.89


def test_files_are_scored_unchanged_under_their_own_names_and_targets(tmp_path):
    first, second, third = make_textures(3, 99)
    write_images(tmp_path / "mine", [first, second], ["pgd.png", "grey.png"])
    write_images(tmp_path / "mine/Café", [third], ["pgd.png"])
    run_tiny_session(tmp_path / "out", until="check", methods="files", files={"directory": str(tmp_path / "mine")})
    shutil.rmtree(tmp_path / "mine")
    session = labrig.resume(tmp_path / "out", trust=[TINY_CLASSIFIER])
    patterns = {(row.method, row.pattern_name, row.target): row.pattern for row in session.results}
    assert set(patterns) == {
        ("pgd", "pgd.png", None),
        ("pgd", "Café/pgd.png", 3),
        ("grey.png", "grey.png", None),
        ("grey", "", None),
    }
    assert np.array_equal(session.image(patterns["pgd", "Café/pgd.png", 3]), third)
    assert {frame.purpose for frame in session.frames if frame.name} == {"score"}


@pytest.mark.parametrize(
    ("relative_path", "shape", "message"),
    [("a.png", (32, 64, 3), "64x32"), ("cube/a.png", (64, 64, 3), "no class"), ("ball/b/a.png", (64, 64, 3), "nested")],
)
def test_unusable_pattern_files_are_refused(tmp_path, relative_path, shape, message):
    path = tmp_path / "mine" / relative_path
    write_images(path.parent, [np.zeros(shape, np.uint8)], [path.name])
    with pytest.raises(labrig.InputError, match=message):
        run_tiny_session(tmp_path / "out", methods="files", files={"directory": str(tmp_path / "mine")})
    assert not (tmp_path / "out").exists()
