import json
import tempfile

import cv2
import numpy as np
import pytest

import labrig
from labrig.calibration.patterns import make_checkerboards
from labrig.core.images import fit_to_screen, make_flat_image
from labrig.sessions.importers.alignment import create_thumbnail, find_misalignment
from labrig.sessions.importers.trials import get_imported_trials
from tests.support import TINY_CLASSIFIER, capture_frames, create_tiny_plan, make_textures, open_small_rig, write_images

PATTERNS = make_textures(12)
REFERENCES = [make_flat_image(level, 64) for level in (0, 128, 255)]
PAPER_MODEL = "PCNet_l1+ssim_500_24_2000"


@pytest.fixture(scope="module")
def captures():
    with open_small_rig() as rig:
        return capture_frames(rig, PATTERNS)


def import_directory(directory, **options):
    output_directory = tempfile.mkdtemp(dir=directory.parent)
    return labrig.import_folder(directory, output_directory, plan=create_tiny_plan(), **options)


def write_pairs(directory, patterns, captures):
    write_images(directory / "data/projected", patterns)
    write_images(directory / "data/captured", captures)
    return directory / "data"


def load_samples(session, field_name):
    """Return the patterns or the frames, in the order of their files."""
    images = [session.image(getattr(frame, field_name)) for frame in session.frames]
    return np.array([*images[:4], images[-1], *images[4:-1]])


def write_setup(setup, attack_paths=(), pattern_setup=None):
    """Each attack directory has two attacks with identical patterns and different captures."""
    write_images(setup / "cam/raw/ref", REFERENCES)
    for path in attack_paths:
        write_images((pattern_setup or setup) / "prj/adv" / path, PATTERNS[:1] * 2)
        write_images(setup / "cam/raw/adv" / path, PATTERNS[:2])


def test_plain_layout_without_references_gives_predicted_results(tmp_path):
    write_images(tmp_path / "data/Projected", PATTERNS, [f"p{i}.png" for i in range(12)])
    with open_small_rig() as rig:
        write_images(tmp_path / "data/captured", capture_frames(rig, PATTERNS), [f"cam_{i:03d}.PNG" for i in range(12)])
    imported = labrig.import_folder(tmp_path / "data", tmp_path / "out", plan=create_tiny_plan())
    assert len(imported.frames) == 12
    results = labrig.compute(imported.path, trust=[TINY_CLASSIFIER]).results
    assert len(results) == 4 and {(row.evidence, row.success) for row in results} == {("predicted", None)}


def test_authors_layout_trains_and_scores_its_attacks(tmp_path):
    root, attack = tmp_path / "data", "adv/CAPAA_PCNet_l1+ssim_500_24_2000/camdE/2/classifier_all"
    first = root / "setups/ball_original"
    groups = {
        "train": PATTERNS[:9],
        "test": PATTERNS[9:],
        "cb": make_checkerboards(64),
        "ref": REFERENCES,
        attack: PATTERNS[:11],
    }
    for name, directory in {
        "train": root / "prj_share",
        "test": root / "prj_share",
        "cb": first / "prj/raw",
        attack: first / "prj",
    }.items():
        write_images(directory / name, groups[name])
    (first / "setup_info.yml").write_text("classifier_crop_sz: !!python/tuple [72, 72]\nprj_brightness: 0.5\n")
    with open_small_rig() as rig:
        for setup, angle, names in ((first, 0, groups), (root / "setups/ball_3_105", 15, ["ref", attack])):
            rig.move_to(labrig.Pose(angle))
            for name in names:
                write_images(setup / "cam/raw" / name, capture_frames(rig, groups[name]))
    plan = create_tiny_plan(methods="capaa", classifiers=["resnet18"], targets="none", capaa={"iterations": 2})
    session = labrig.import_folder(root, tmp_path / "out", plan=plan)

    scored = labrig.evaluate(session.path, "resnet18")
    assert [row.target for row in scored if row.angle_deg == 15] == [1, 7, 21, 207, 340, 745, 779, 846, 947, 950, None]
    assert {(row.method, row.d_thr, row.evidence, row.pose_seen == (row.angle_deg == 0)) for row in scored} == {
        ("capaa", 2, "captured", True)
    }
    assert {(row.variant, row.resize) for row in scored} == {("imported", "area")}
    assert np.abs(session.image(scored[0].reference).mean() - 70) < 30  # grey, not black or white
    assert [row.evidence for row in labrig.compute(session.path).results] == ["captured"] * 22 + ["predicted"]


@pytest.mark.parametrize(
    ("pattern_names", "capture_names", "message"),
    [
        (["p1", "p2", "p3"], ["cam_01", "cam_03"], r"p2\.png has no capture in \S+captured\. Give"),
        (["a", "c"], ["a", "b", "c"], r"b\.png has no pattern in \S+projected\. Give"),
        (["p1", "p2", "grey"], ["c1", "c2"], r"grey\.png has no capture"),
        (["p0", "p1"], ["c1", "c2"], "patterns are numbered from 0, and the captures from 1"),
        (["p1", "p2"], ["c1", "c2", "retake2"], r"c2\.png and retake2\.png have the same"),
    ],
)
def test_pairing_error_names_the_unpaired_file(tmp_path, pattern_names, capture_names, message):
    for directory, names in {"projected": pattern_names, "captured": capture_names}.items():
        write_images(tmp_path / directory, PATTERNS[: len(names)], [f"{name}.png" for name in names])
    with pytest.raises(labrig.InputError, match=message):
        labrig.import_folder(tmp_path, tmp_path / "out")


def test_nested_images_are_not_skipped(tmp_path, captures):
    directory = write_pairs(tmp_path, PATTERNS, captures)
    write_images(directory / "captured/day 2", captures[:1])
    with pytest.raises(labrig.InputError, match="day 2 holds images"):
        import_directory(directory)


def test_pairs_that_are_off_by_one_are_refused(tmp_path, captures):
    directory = write_pairs(tmp_path, PATTERNS[1:], captures[:-1])
    with pytest.raises(labrig.InputError, match=r"captured.img_0007\.png shows img_0006\.png, not img_0007\.png"):
        labrig.import_folder(directory, tmp_path / "out", plan=create_tiny_plan())
    assert not (tmp_path / "out").exists()


def test_dropped_and_repeated_frames_are_located():
    images = make_textures(40)
    with open_small_rig("soccer", auto_gain=True, noise=3) as rig:
        patterns, frames = (np.array([*map(create_thumbnail, x)]) for x in (images, capture_frames(rig, images)))
    for seed in range(10):
        order = np.random.default_rng(seed).permutation(40)
        assert find_misalignment(patterns[order], frames[order]) is None
    dropped = find_misalignment(patterns[:-1], np.delete(frames, 20, axis=0))
    assert dropped.offset == 1 and 20 <= dropped.index < 30
    assert find_misalignment(patterns[2:], frames[:-2]).offset == -2
    frames[20] = frames[19]
    assert vars(find_misalignment(patterns, frames)) == {"index": 20, "offset": -1}


def test_patterns_that_are_not_square_need_stretch(tmp_path, captures):
    directory = write_pairs(tmp_path, [pattern.repeat(2, axis=1) for pattern in PATTERNS], captures)
    with pytest.raises(labrig.InputError, match=r"is 128x64.*--stretch"):
        import_directory(directory)
    session = import_directory(directory, stretch=True)
    assert np.array_equal(load_samples(session, "pattern")[:, ::2, ::2], PATTERNS)
    assert "128x64" in session.events[-1]["text"]
    write_images(directory / "projected", PATTERNS[:1])
    with pytest.raises(labrig.InputError, match="one shape"):
        import_directory(directory, stretch=True)


def test_black_borders_around_a_square_are_removed(tmp_path, captures):
    directory = write_pairs(tmp_path, [fit_to_screen(pattern, 113, 64) for pattern in PATTERNS], captures)
    assert np.array_equal(load_samples(import_directory(directory), "pattern")[:, ::2, ::2], PATTERNS)


def test_12_bit_tiff_stack_gives_the_8_bit_frames(tmp_path, captures):
    directory = write_pairs(tmp_path, PATTERNS, [])
    cv2.imwritemulti(directory / "captured/stack.tif", list((captures[..., ::-1] * (4095 / 255)).round().astype("u2")))
    session = import_directory(directory)
    assert np.array_equal(load_samples(session, "path"), captures) and "12-bit" in session.events[-1]["text"]
    assert np.abs(load_samples(import_directory(directory, bit_depth=14), "path") - captures / 4).max() < 1


def test_capaa_supplement_layout(tmp_path):
    supplement = tmp_path / "data/setups/supplementary_results_for_vit_b_16"
    attacks = [
        f"CAPAA (without attention)_{PAPER_MODEL}/camdE_caml2/2/classifier_all",
        f"SPAA_{PAPER_MODEL}/camdE_caml2/3/vit_b_16",
    ]
    for suffix in ("original", "15", "30", "105", "120"):
        write_setup(supplement / f"teddy1_{suffix}", attacks, supplement / "teddy1_original")
    write_setup(tmp_path / "data/setups/teddy_original")
    with pytest.raises(labrig.InputError, match="vit_b_16/teddy1, teddy"):
        import_directory(tmp_path / "data")
    trials = get_imported_trials(import_directory(tmp_path / "data", setup="teddy1").store)
    assert len(trials) == 20 and {trial.angle_deg for trial in trials} == {0, -15, 15, -30, 30}
    assert {(trial.method, trial.d_thr, len(trial.source_names), trial.source_names[-1]) for trial in trials} == {
        ("capaa-no-attention", 2, 4, "hf:google/vit-base-patch16-224"),
        ("spaa", 3, 1, "hf:google/vit-base-patch16-224"),
    }
    assert get_imported_trials(import_directory(supplement / "teddy1_105").store) == trials


def test_spaa_layout_keeps_baselines_losses_and_l2_thresholds_apart(tmp_path):
    attacks = ["One-pixel_DE/-/-/vgg16", "PerC-AL+CompenNet++_l1+ssim_500_24_2000/camdE/11/vgg16"]
    attacks += [f"SPAA_{PAPER_MODEL}/{path}/vgg16" for path in ("camdE/5", "camdE/7", "caml2/5")]
    write_setup(tmp_path / "data/setups/backpack", attacks)
    session = import_directory(tmp_path / "data")
    trials = get_imported_trials(session.store)
    assert [(trial.method, trial.variant, trial.d_thr) for trial in trials[::2]] == [
        ("one-pixel_de", "imported", None),
        ("perc-al+compennet++", "imported L2 11", None),
        *(("spaa", f"imported {details}", None) for details in ("camdE L2 5", "camdE L2 7", "caml2 L2 5")),
    ]
    assert np.array_equal([session.image(trial.frame) for trial in trials[:2]], PATTERNS[:2])
    assert np.array_equal(session.image(trials[0].pattern), PATTERNS[0])


def test_compennest_layout(tmp_path, captures):
    root = tmp_path / "data"
    for group, indices in {"train": slice(9), "test": slice(9, 12)}.items():
        write_images(root / group, PATTERNS[indices])
        for light in ("light1", "light2"):
            write_images(root / light / "pos1/cloud_np/cam/raw" / group, captures[indices])
    setup = root / "light2/pos1/cloud_np"
    references = [np.full_like(captures[0], level) for level in (0, 30, 255, 128)]
    write_images(setup / "cam/raw/ref", references, [f"img_{number:04d}.png" for number in (1, 2, 125, 126)])
    with pytest.raises(labrig.InputError, match="light1/pos1/cloud_np, light2/pos1/cloud_np"):
        import_directory(root, setup="cloud_np")
    for session in (import_directory(root, setup="light2/pos1/cloud_np"), import_directory(setup)):
        assert (session.metadata.subject, len(session.frames)) == ("light2/pos1/cloud_np", 13)
        assert (session.image(session.frames[-1].references[0]) == 128).all()


def test_incomplete_setups_are_refused(tmp_path):
    setup = tmp_path / "data/setups/ball"
    write_setup(setup, ["SPAA/camdE/5/vgg16"])
    for text, message in {"prj_brightness: 0.4": "0.4", "classifier_crop_sz: [64, 48]": "square"}.items():
        (setup.parent / "setup_info_default.yml").write_text(text)
        with pytest.raises(labrig.InputError, match=message):
            import_directory(tmp_path / "data")
    (setup / "setup_info.yml").write_text("prj_brightness: 0.5")
    (setup / "cam/raw/ref/img_0002.png").unlink()
    with pytest.raises(labrig.InputError, match=r"no grey frame, img_0002\.png"):
        import_directory(tmp_path / "data")
    write_images(setup / "cam/raw/adv/SPAA", PATTERNS[:1])
    with pytest.raises(labrig.InputError, match="is not in adv/METHOD_MODEL"):
        import_directory(tmp_path / "data")


def test_attacks_that_format_1_imported_are_resized_by_area(tmp_path):
    write_setup(tmp_path / "data/setups/ball", ["SPAA/camdE/5/vgg16"])
    session = import_directory(tmp_path / "data")
    log, records = session.path / "events.jsonl", session.metadata.job["attacks"]
    for record in records:  # Format 1 names each frame by its pattern's path.
        del record["resize"]
        log.write_text(log.read_text().replace(json.dumps(record.pop("pattern_name")), json.dumps(record["pattern"])))
    session.store.reload_index()
    assert [trial.resize for trial in get_imported_trials(session.store)] == ["area"] * 2


def test_import_with_an_emptied_log_is_not_resumed(tmp_path, captures):
    session = import_directory(write_pairs(tmp_path, PATTERNS, captures))
    (session.path / "events.jsonl").write_text("")
    assert labrig.open_session(session.path).verify() == {"events.jsonl": "truncated"}
    with pytest.raises(labrig.InputError, match="import the data again"):
        labrig.compute(session.path)
