"""Copying sidecar files (material libraries, textures and buffers) to the output directory."""

import json

import numpy as np
import pytest
from support.gltf_builder import TRIANGLE, GltfBuilder, open_glb
from support.round_trips import deform_file, make_affine_map, write_file

from iarap.formats.shape_io import read_shape

OBJ_TRIANGLE = "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"


def read_directory_tree(directory):
    """Return the content of every file under `directory`, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_materials_and_textures_are_copied_once(tmp_path):
    files = {
        "a.obj": "mtllib my set.mtl\nmtllib b.mtl lib/c.mtl # two\n" + OBJ_TRIANGLE,
        "my set.mtl": "map_Kd -s 1 1 1 -clamp on .\\maps\\old wood.png\r\n",
        "b.mtl": 'bump -bm 0.5 "2 bumps.jpg"\n',
        "lib/c.mtl": "map_Ks specular.png\n",
        "maps/old wood.png": "wood",
        "2 bumps.jpg": "bumps",
        "lib/specular.png": "specular",
    }
    for name, content in files.items():
        write_file(tmp_path / "in" / name, content)
    source = tmp_path / "in" / "a.obj"
    first_result = deform_file(source, make_affine_map(), tmp_path / "out" / "a.obj")
    assert read_directory_tree(tmp_path / "out") == read_directory_tree(tmp_path / "in")
    assert len(first_result.paths) == len(files)
    assert first_result.notes == []
    second_result = deform_file(source, make_affine_map(), tmp_path / "out" / "b.obj")
    assert len(second_result.paths) == 1


def test_conflicting_sidecar_file_is_renamed_with_numeric_suffix(tmp_path):
    source = write_file(tmp_path / "in" / "a.obj", "mtllib a.mtl\n" + OBJ_TRIANGLE)
    for directory_name in ("in", "out"):
        write_file(tmp_path / directory_name / "a.mtl", "map_Kd a.png\n")
        write_file(tmp_path / directory_name / "a.png", directory_name)
    deform_file(source, make_affine_map(), tmp_path / "out" / "a.obj")
    assert read_directory_tree(tmp_path / "out") == {
        "a.obj": f"mtllib a-2.mtl\n{OBJ_TRIANGLE}".encode(),
        "a.mtl": b"map_Kd a.png\n",
        "a.png": b"out",
        "a-2.mtl": b"map_Kd a-2.png\n",
        "a-2.png": b"in",
    }


@pytest.mark.parametrize("reference", ["../private.png", "{root}/private.png", "link.png", "notes.txt"])
def test_external_or_non_image_file_is_referenced_but_not_copied(tmp_path, reference):
    source = write_file(tmp_path / "in" / "a.obj", "mtllib a.mtl\n" + OBJ_TRIANGLE)
    write_file(tmp_path / "in" / "a.mtl", f"map_Kd {reference.format(root=tmp_path)}\n")
    write_file(tmp_path / "in" / "notes.txt", "private")
    (tmp_path / "in" / "link.png").symlink_to(write_file(tmp_path / "private.png", "private"))
    output_directory = tmp_path / "nested" / "out"
    result = deform_file(source, make_affine_map(), output_directory / "a.obj")
    assert set(read_directory_tree(tmp_path / "nested")) == {"out/a.obj", "out/a.mtl"}
    output_reference = (output_directory / "a.mtl").read_text().split()[1]
    assert (output_directory / output_reference).read_text() == "private"
    assert "not copied" in result.notes[0]


def test_missing_sidecar_file_is_reported_in_notes(tmp_path):
    source = write_file(tmp_path / "in" / "a.obj", "mtllib missing.mtl\n" + OBJ_TRIANGLE)
    result = deform_file(source, make_affine_map(), tmp_path / "a.obj")
    assert "missing.mtl was not copied" in result.notes[0]


def test_ply_texture_is_copied(tmp_path):
    header = "ply\nformat ascii 1.0\ncomment TextureFile a.png\nelement vertex 1\n"
    text = header + "property float x\nproperty float y\nproperty float z\nend_header\n0 0 0\n"
    write_file(tmp_path / "in" / "a.png", "image")
    source = write_file(tmp_path / "in" / "a.ply", text)
    deform_file(source, make_affine_map(), tmp_path / "out" / "a.ply")
    assert read_directory_tree(tmp_path / "out") == read_directory_tree(tmp_path / "in")


@pytest.fixture
def textured_gltf(tmp_path):
    model = GltfBuilder().set_scene(images=[{"uri": "maps/old%20wood.png"}])
    write_file(tmp_path / "in" / "a.bin", model.binary)
    write_file(tmp_path / "in" / "maps" / "old wood.png", "wood")
    return write_file(tmp_path / "in" / "rest.gltf", model.to_gltf("a.bin"))


@pytest.mark.parametrize("directory_name", ["in", "out"])
def test_gltf_output_references_separate_buffer_file(tmp_path, textured_gltf, directory_name):
    output_path = tmp_path / directory_name / "a.gltf"
    deform_file(textured_gltf, make_affine_map(translation=1), output_path)
    assert np.array_equal(read_shape(output_path).vertices, TRIANGLE + 1)
    assert np.array_equal(read_shape(textured_gltf).vertices, TRIANGLE)
    assert json.loads(output_path.read_text())["images"] == [{"uri": "maps/old%20wood.png"}]
    assert (output_path.parent / "maps" / "old wood.png").read_text() == "wood"


def test_conversion_to_glb_embeds_buffers_and_images(tmp_path, textured_gltf):
    [output_path] = deform_file(textured_gltf, make_affine_map(translation=1), tmp_path / "a.glb").paths
    document, read_floats = open_glb(output_path)
    assert document["images"] == [{"bufferView": 1, "mimeType": "image/png"}]
    assert output_path.read_bytes().endswith(b"wood")
    assert np.array_equal(read_floats(0), TRIANGLE + 1)
