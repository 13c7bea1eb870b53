"""Meshes as modelling tools and scanners export them."""

import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import trimesh
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from labrig import InputError
from labrig.drivers.mock.assets import load_asset
from labrig.drivers.mock.scenes import MAX_MESH_ALBEDO, build_scene
from tests.support import DATA_DIRECTORY, needs_data

RED, BLUE = (255, 0, 0), (0, 0, 255)
TRIANGLES = "v 0 0 0\nv 1 0 0\nv 0 0 1\nv 0 1 0\nvt 0.5 0.5\nvt 3.5 2.5\n"
Z_TO_Y_UP = trimesh.transformations.rotation_matrix(-np.pi / 2, [1, 0, 0])


def get_face_albedos(path):
    scene = build_scene(load_asset(str(path)))
    return scene.surface(scene.mesh.triangles_center, np.arange(len(scene.mesh.faces)))[0] / MAX_MESH_ALBEDO


def write_textured_obj(directory, reference, texture_name, library_name="a.mtl"):
    for name in (texture_name, library_name):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.new("RGB", (4, 4), RED).save(directory / texture_name)
    (directory / library_name).write_text(f"newmtl paint\r\nKd 0.4 0.4 0.4\r\nmap_Kd {reference}\r\n")
    library = library_name.replace("/", "\\")
    (directory / "a.obj").write_text(f"mtllib {library}\n{TRIANGLES}usemtl paint\nf 1/1 2/1 3/1\n")
    return directory / "a.obj"


@pytest.mark.parametrize(
    ("reference", "texture_name"),
    [
        (r"maps\red.png", "maps/red.png"),
        (r".\\Maps\\RED.PNG", "maps/red.png"),
        (r"C:\Users\lab\scan\maps\red.png", "maps/red.png"),
        ("/home/lab/red.png", "red.png"),
        (r"..\textures\red.png", "../textures/red.png"),
        ("red.png", "textures/red.png"),
        ('"dark red.png"', "dark red.png"),
        ("-s 1 1 1 -o 0 0 0 -clamp off red.png", "red.png"),
    ],
)
def test_obj_texture_is_found(tmp_path, reference, texture_name):
    (tmp_path / "mesh").mkdir()
    assert np.allclose(get_face_albedos(write_textured_obj(tmp_path / "mesh", reference, texture_name)), [1, 0, 0])


def test_texture_is_relative_to_its_material_library(tmp_path):
    path = write_textured_obj(tmp_path, "red.png", "materials/red.png", "materials/a.mtl")
    assert np.allclose(get_face_albedos(path), [1, 0, 0])


def test_unusable_material_is_refused(tmp_path):
    for reference, message in {"blue.png": "needs the file blue.png", "-s 4 4 1 red.png": "-s 4 4 1"}.items():
        with pytest.raises(InputError, match=message):
            load_asset(str(write_textured_obj(tmp_path, reference, "red.png")))
    path = write_textured_obj(tmp_path, "red.png", "red.png")
    (tmp_path / "red.png").write_bytes(b"torn")
    with pytest.raises(InputError, match=r"red\.png cannot be read"):
        load_asset(str(path))
    (tmp_path / "a.mtl").unlink()
    with pytest.raises(InputError, match=r"needs the file a\.mtl"):
        load_asset(str(path))


def test_texture_is_not_read_from_a_distant_directory(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    for reference in ("../../private.png", tmp_path / "private.png"):
        with pytest.raises(InputError, match="missing"):
            load_asset(str(write_textured_obj(tmp_path / "a/b", reference, "../../private.png")))


def test_each_material_keeps_its_texture_or_colour(tmp_path):
    for name, colour in {"red": RED, "blue": BLUE}.items():
        PIL.Image.new("RGB", (4, 4), colour).save(tmp_path / f"{name}.png")
    (tmp_path / "a.mtl").write_text("newmtl r\nmap_Kd red.png\nnewmtl b\nmap_Kd blue.png\nnewmtl g\nKd 0 1 0\n")
    faces = "usemtl r\nf 1/1 2/1 3/1\nusemtl b\nf 1/2 2/2 4/2\nusemtl g\nf 1 3 4\n"
    (tmp_path / "a.obj").write_text(f"mtllib a.mtl\n{TRIANGLES}{faces}")
    assert np.allclose(sorted(get_face_albedos(tmp_path / "a.obj").round(3).tolist(), reverse=True), np.eye(3))


@pytest.mark.parametrize("suffix", ["glb", "gltf"])
@pytest.mark.parametrize("has_texture", [True, False])
def test_gltf_colour_factor_is_linear_and_multiplies_the_texture(tmp_path, suffix, has_texture):
    mesh, texture = trimesh.creation.box(), PIL.Image.new("RGB", (4, 4), (255, 255, 0)) if has_texture else None
    material = PBRMaterial(baseColorFactor=[0.8, 0.2, 0.4, 1.0], baseColorTexture=texture)
    mesh.visual = TextureVisuals(np.full((8, 2), 0.5), material)
    files = {"a.glb": mesh.export(file_type="glb")} if suffix == "glb" else mesh.export(file_type="gltf")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert np.allclose(get_face_albedos(tmp_path), [0.8, 0.2, 0 if has_texture else 0.4], atol=0.005)


def test_gltf_vertex_colours_multiply_the_material(tmp_path):
    mesh = trimesh.creation.box()
    mesh.visual = TextureVisuals(material=PBRMaterial(baseColorFactor=[0.8, 0.8, 0.8, 1.0]))
    mesh.visual.vertex_attributes["color"] = np.tile(np.array([255, 51, 0, 255], np.uint8), (8, 1))
    mesh.export(tmp_path / "a.glb")
    assert np.allclose(get_face_albedos(tmp_path / "a.glb"), [0.8, 0.16, 0], atol=0.005)


def test_ply_keeps_vertex_and_face_colours(tmp_path):
    trimesh.creation.box(vertex_colors=BLUE).export(tmp_path / "vertices.ply")
    assert np.allclose(get_face_albedos(tmp_path / "vertices.ply"), [0, 0, 1])
    trimesh.creation.box(face_colors=[RED, BLUE] * 6).export(tmp_path / "faces.ply")
    assert np.allclose(get_face_albedos(tmp_path / "faces.ply"), [[1, 0, 0], [0, 0, 1]] * 6)


def test_stl_keeps_its_edges(tmp_path):
    trimesh.creation.box().export(tmp_path / "a.STL", "stl")
    scene = build_scene(load_asset(str(tmp_path)))
    assert np.allclose(scene.surface(scene.mesh.triangles_center, np.arange(12))[1], scene.mesh.face_normals)


def test_point_cloud_and_other_formats_are_refused(tmp_path):
    trimesh.PointCloud(np.eye(3)).export(tmp_path / "a.ply")
    (tmp_path / "a.fbx").touch()
    for name, message in {"a.ply": "0 triangles", "a.fbx": "unsupported mesh format"}.items():
        with pytest.raises(InputError, match=message):
            load_asset(str(tmp_path / name))


@pytest.mark.parametrize("is_y_up", [False, True])
@pytest.mark.parametrize("suffix", ["obj", "ply", "stl"])
@pytest.mark.parametrize("evidence", ["ground plane", "flat base"])
def test_up_axis_is_inferred(tmp_path, evidence, suffix, is_y_up):
    if evidence == "ground plane":
        mesh = trimesh.creation.capsule(height=3, radius=0.5).apply_translation([0, 0, 2])
    else:
        mesh = trimesh.creation.cone(radius=0.5, height=4).apply_translation([0, 0, -2])
    mesh.apply_transform(Z_TO_Y_UP if is_y_up else np.eye(4)).export(tmp_path / f"a.{suffix}")
    vertices = load_asset(str(tmp_path))["vertices"]
    assert np.allclose(np.ptp(vertices, axis=0), [1, 1, 4], atol=0.02)
    assert evidence == "ground plane" or vertices[:, 2].mean() < 0  # The apex is at the top.


def test_exporter_and_setting_decide_the_up_axis(tmp_path):
    def get_height(header, up_axis="auto"):
        trimesh.creation.box([1, 2, 3]).export(tmp_path / "a.obj", header=header)
        return np.ptp(load_asset(str(tmp_path), up_axis)["vertices"][:, 2])

    assert [get_height("scan"), get_height("scan", "y")] == [3, 2]
    assert [get_height("Blender 4.2.0"), get_height("Blender 4.2.0", "z")] == [2, 3]


@needs_data
@pytest.mark.parametrize("name", ["coffee_mug", "teapot", "hammer"])
def test_scans_are_inferred_to_be_z_up(name):
    assert np.array_equal(load_asset(str(DATA_DIRECTORY / "objects" / name))["vertices"], load_asset(name)["vertices"])


def test_built_in_asset_needs_no_slow_imports():
    program = (
        "import sys; from labrig.drivers.mock import assets, scenes; scenes.get_framing(assets.load_asset('tennis'));"
        "sys.exit('trimesh' in sys.modules or 'scipy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
