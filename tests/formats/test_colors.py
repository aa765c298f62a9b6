"""Color space conversions, colors in comments, and the visual data of trimesh objects."""

import numpy as np
import pytest
import trimesh
from support.gltf_builder import TRIANGLE, GltfBuilder, open_glb
from support.round_trips import deform_file, make_affine_map, write_file

import iarap
from iarap.formats.attributes import convert_linear_to_srgb, convert_srgb_to_linear
from iarap.formats.shape_io import read_shape, write_mesh

TRIANGLE_OBJ = "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"
TRANSLATION_HANDLES = [{"select": {"box": [[-9] * 3, [9] * 3]}, "translate": [0, 1, 0]}]


def read_vertex_colors(path):
    return read_shape(path).to_polygon_mesh().vertex_colors


def test_srgb_linear_round_trip_preserves_every_level():
    levels = np.arange(256, dtype=np.uint8)[:, None].repeat(4, 1)
    assert np.array_equal(convert_linear_to_srgb(convert_srgb_to_linear(levels)), levels)


def test_gltf_output_linearizes_rgb_but_not_alpha(tmp_path):
    write_mesh(TRIANGLE, [0, 1, 2], tmp_path / "a.glb", np.full((3, 4), [128, 64, 5, 128], np.uint8))
    document, read_accessor = open_glb(tmp_path / "a.glb")
    colors = read_accessor(document["meshes"][0]["primitives"][0]["attributes"]["COLOR_0"])
    assert np.allclose(colors, [0.21586, 0.05127, 0.00152, 0.50196], atol=1e-5)


def test_gltf_input_colors_are_converted_to_srgb(tmp_path):
    model = GltfBuilder()
    attributes = {
        "POSITION": model.add_accessor(TRIANGLE),
        "COLOR_0": model.add_accessor([[0.5, 0.2, 0, 0.2]] * 3),
    }
    path = write_file(tmp_path / "a.glb", model.set_scene([{"attributes": attributes}]).to_glb())
    assert read_vertex_colors(path)[0].tolist() == [188, 124, 0, 51]


def test_zbrush_polypaint_is_converted_to_vertex_colors(tmp_path):
    polypaint = "#MRGB ffc80a0bff000000\r\n#MRGB 00FFFFFF\r\n# End of MRGB block\r\n"
    source = write_file(tmp_path / "a.obj", TRIANGLE_OBJ + polypaint)
    assert not deform_file(source, make_affine_map(), tmp_path / "b.ply").notes
    assert read_vertex_colors(tmp_path / "b.ply").tolist() == [[200, 10, 11], [0, 0, 0], [255, 255, 255]]


@pytest.mark.parametrize("line", ["#MRGB ffc80a0b", "#vcolor 200 10 10", "# color: 0.5 0.5 0.5", "vc 1 0 0"])
def test_unsupported_obj_colors_are_reported_as_lost(tmp_path, line):
    source = write_file(tmp_path / "a.obj", f"{TRIANGLE_OBJ}{line}\n")
    [note] = deform_file(source, make_affine_map(), tmp_path / "b.ply").notes
    assert "colors" in note


def test_stl_header_color_is_reported_as_lost(tmp_path):
    data = write_mesh(TRIANGLE, [0, 1, 2], tmp_path / "a.stl").paths[0].read_bytes()
    source = write_file(tmp_path / "a.stl", b"COLOR=\xff\0\0\xff" + data[10:])
    assert "colors" in deform_file(source, make_affine_map(), tmp_path / "b.ply").notes[0]


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".off", ".glb"])
def test_trimesh_vertex_colors_are_preserved(tmp_path, suffix):
    colors = np.arange(24, dtype=np.uint8).reshape(8, 3) * 10
    mesh = trimesh.creation.box()
    mesh.visual.vertex_colors = colors
    [path] = iarap.deform(mesh, TRANSLATION_HANDLES).save(tmp_path / f"a{suffix}").paths
    assert np.array_equal(read_vertex_colors(path)[:, :3], colors)


def test_linear_colors_of_trimesh_loaded_from_gltf_are_converted_to_srgb(tmp_path):
    box = trimesh.creation.box()
    write_mesh(box.vertices, box.faces, tmp_path / "a.glb", np.full((8, 3), 188, np.uint8))
    iarap.deform(trimesh.load_mesh(tmp_path / "a.glb"), TRANSLATION_HANDLES).save(tmp_path / "b.ply")
    assert (read_vertex_colors(tmp_path / "b.ply")[:, :3] == 188).all()


def test_trimesh_face_colors_are_preserved_in_ply_and_reported_as_lost_in_obj(tmp_path):
    colors = np.arange(48, dtype=np.uint8).reshape(12, 4)
    mesh = trimesh.creation.box()
    mesh.visual.face_colors = colors
    result = iarap.deform(mesh, TRANSLATION_HANDLES)
    assert not result.save(tmp_path / "a.ply").notes
    assert np.array_equal(trimesh.load(tmp_path / "a.ply").visual.face_colors, colors)
    assert "face colors" in result.save(tmp_path / "a.obj").notes[0]


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".glb"])
def test_trimesh_uvs_are_preserved(tmp_path, suffix):
    mesh = trimesh.creation.box()
    mesh.visual = trimesh.visual.TextureVisuals(uv=np.random.default_rng(0).random((8, 2)))
    result = iarap.deform(mesh, TRANSLATION_HANDLES).save(tmp_path / f"a{suffix}")
    saved_mesh = read_shape(result.paths[0]).to_polygon_mesh()
    assert np.allclose(saved_mesh.uvs.to_vertex_values(saved_mesh), mesh.visual.uv, atol=1e-6)
    is_material_lost = "materials and textures" in "".join(result.notes)
    assert is_material_lost == (suffix != ".glb")
