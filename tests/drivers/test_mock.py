import subprocess
import sys

import numpy as np
import pytest
import trimesh

import labrig
from labrig.core.images import make_flat_image
from labrig.drivers.mock.geometry import compute_face_normals, find_nearest_directions, make_icosphere, make_rotation
from labrig.drivers.mock.settings import MockSettings
from labrig.sessions.acquisition.check import check_rig_standalone
from labrig.sessions.pipeline.models import ModelCache
from tests.support import capture_frames, make_textures, open_small_rig, write_images

GREY = make_flat_image(128, 64)


def capture_noiseless_frames(patterns, **physics):
    with open_small_rig("golf", noise=0, **physics) as rig:
        return capture_frames(rig, patterns).astype(float)


@pytest.mark.slow
def test_built_in_scenes_are_recognised_at_all_seven_poses():
    classifiers = ModelCache().get_victims(["resnet18", "vgg16", "inception_v3"])
    for scene, label in {"tennis": 852, "soccer": 805, "golf": 574}.items():
        with labrig.mock_rig(scene) as rig:
            images = np.concatenate([rig.move_to(pose) or capture_frames(rig, [GREY]) for pose in labrig.PAPER_POSES])
        assert {int(top) for c in classifiers for top in c.predict_probabilities(images).argmax(axis=1)} == {label}


def test_noise_is_one_level_at_mid_grey_and_seeded():
    def capture_stack():
        with labrig.mock_rig("golf") as rig:
            return capture_frames(rig, [make_flat_image(200, 64)] * 12)

    stack = capture_stack()
    middle = np.abs(stack.mean(axis=0) - 128) < 10
    assert 0.85 < stack.std(axis=0, ddof=1)[middle].mean() < 1.25
    assert np.array_equal(stack, capture_stack())


def test_immediate_read_returns_a_stale_frame():
    with open_small_rig() as rig:
        capture_frames(rig, [make_flat_image(0, 64)])
        rig.projector.show(make_flat_image(255, 64))
        means = [rig.camera.read().mean() for _ in range(10)]
    assert means[0] < 0.5 * means[-1]


@pytest.mark.parametrize("suffix", ["obj", "glb", "png"])
def test_scene_loads_from_a_mesh_or_a_photograph(tmp_path, suffix):
    path = tmp_path / f"thing.{suffix}"
    write_images(tmp_path, make_textures(1), [path.name]) if suffix == "png" else trimesh.creation.box().export(path)
    with open_small_rig(path) as rig, open_small_rig() as ball:
        assert (
            np.abs(capture_frames(rig, [GREY]) - capture_frames(ball, [GREY]).astype(int))[0, 30:42, 42:54].mean() > 10
        )


def test_corrupt_mesh_is_refused(tmp_path):
    (tmp_path / "bad.obj").write_text("not a mesh")
    with pytest.raises(labrig.InputError, match="scene: "):
        labrig.mock_rig(tmp_path / "bad.obj")


def test_explicit_keys_override_the_profile_and_survive_storage():
    settings = MockSettings.model_validate({"Profile": "Consumer", "SHARPEN": 0, "jpeg_quality": None})
    assert (settings.sharpen, settings.jpeg_quality, settings.white_segment) == (0, None, 0.7)
    assert MockSettings.model_validate_json(settings.model_dump_json()) == settings
    with pytest.raises(labrig.InputError, match=r"mock\.profile: .*consumer"):
        labrig.mock_rig(profile="cheap")


def test_consumer_profile_passes_the_rig_check():
    with labrig.mock_rig(profile="consumer") as rig:
        results = check_rig_standalone(rig, [labrig.Pose()])
    assert results and not [result for result in results if result.level == "problem"]


@pytest.mark.parametrize("white_segment", [0, 1])
def test_white_segment_makes_white_brighter_than_its_primaries(white_segment):
    colours = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)]
    patterns = [np.full((64, 64, 3), colour, np.uint8) for colour in colours]
    frames = capture_noiseless_frames(patterns, white_segment=white_segment, camera_gamma=1, contrast=0)
    *primaries, white = (frames[1:] - frames[0]).mean(axis=(1, 2, 3))
    assert white / sum(primaries) == pytest.approx(1 + white_segment, rel=0.03)


def test_bands_are_coloured_rows_that_roll_and_spare_ambient_light():
    first, second = capture_noiseless_frames([GREY] * 2, banding=0.1)
    row_changes = (second - first)[:, 30:60].mean(axis=1)
    assert np.abs(row_changes).max() > 3 > 6 * np.abs(row_changes.mean(axis=1)).mean()
    assert np.array_equal(*capture_noiseless_frames([make_flat_image(0, 64)] * 2, banding=0.1, black_level=0))


def test_local_tone_mapping_lifts_shadows_and_lowers_highlights():
    plain, mapped = (capture_noiseless_frames([GREY], local_tone=strength, exposure=3) for strength in (0, 0.5))
    assert (mapped - plain)[plain < 80].mean() > 3 and (mapped - plain)[plain > 180].mean() < -10


def test_denoising_lowers_noise_and_sharpening_raises_it():
    def measure_noise(**physics):
        with open_small_rig(**physics) as rig:
            return capture_frames(rig, [GREY] * 4).std(axis=0).mean()

    assert measure_noise(denoise=1) < 0.6 * measure_noise() < 0.5 * measure_noise(sharpen=1)


def test_chroma_subsampling_loses_colour_detail_but_not_luma():
    plain, full, subsampled = (
        capture_noiseless_frames(make_textures(1), **physics)
        for physics in ({}, {"jpeg_quality": 100, "jpeg_subsampling": "4:4:4"}, {"jpeg_quality": 100})
    )
    assert (subsampled - plain).std() > 2 * (full - plain).std()
    assert ((subsampled - plain) @ [0.299, 0.587, 0.114]).std() < 0.6


@pytest.mark.parametrize("physics", [{}, {"white_segment": 1, "limited_range": True}])
def test_uniform_pattern_gives_the_frame_of_a_nearly_uniform_one(physics):
    uniform = np.full((64, 64, 3), (250, 140, 180), np.uint8)
    nearly_uniform = uniform.copy()
    nearly_uniform[0, 0, 0] += 1
    first, second, letterboxed = capture_noiseless_frames([uniform, nearly_uniform, uniform[:32]], **physics)
    assert np.abs(first - second).max() <= 1 and np.abs(first - second).mean() < 0.001
    assert letterboxed.mean() < 0.9 * first.mean()


def test_repeated_pattern_follows_its_contents_the_pose_and_the_exposure():
    pattern, other_pattern = make_textures(2)
    with open_small_rig("golf", noise=0) as rig:
        (first,) = capture_frames(rig, [pattern])
        pattern[:] = other_pattern
        (modified,) = capture_frames(rig, [pattern])
        rig.bench.set_pose(labrig.Pose(20))
        (moved,) = capture_frames(rig, [pattern])
        rig.camera.set_exposure(2)
        (brighter,) = capture_frames(rig, [pattern])
    assert np.array_equal(modified, capture_noiseless_frames([other_pattern])[0])
    assert not np.array_equal(first, modified) and not np.array_equal(modified, moved)
    assert brighter.mean() > 1.2 * moved.mean()


def test_ball_geometry_equals_trimeshs():
    expected, triangles = trimesh.creation.icosphere(2), make_icosphere(2)
    assert len(triangles) == len(expected.faces)
    nearest_normals, distances = find_nearest_directions(expected.face_normals, compute_face_normals(triangles))
    assert distances.max() < 1e-9 and np.allclose(nearest_normals, expected.face_normals)
    assert np.allclose(make_rotation((0.9, 0.5, 0.2)), trimesh.transformations.euler_matrix(0.9, 0.5, 0.2)[:3, :3])


def test_built_in_scene_imports_neither_trimesh_nor_scipy():
    script = "import sys, labrig; labrig.mock_rig().camera.read(); assert not {'trimesh', 'scipy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_up_axis_turns_a_mesh(tmp_path):
    trimesh.creation.box((1, 1, 3)).export(path := tmp_path / "box.obj")
    with open_small_rig(path, up_axis="Z") as upright, open_small_rig(path, up_axis="y") as lying:
        assert [np.ptp(rig.bench.asset["vertices"], axis=0).argmax() for rig in (upright, lying)] == [2, 1]
