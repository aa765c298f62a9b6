"""Conversions between formats, and behavior that all formats have in common."""

import subprocess
import sys

import numpy as np
import pytest
import trimesh
from support.mesh_files import MESH_SUFFIXES, OBJ_WITH_SEAM, QUAD_OBJ
from support.round_trips import (
    ROTATION_Z_90,
    apply_quadratic_bend,
    compute_bent_normals,
    deform_file,
    make_affine_map,
    write_and_deform_file,
    write_file,
)

from iarap.errors import InputError
from iarap.formats import obj
from iarap.formats.shape_io import SHAPE_SUFFIXES, check_shape_output, read_shape, write_mesh
from iarap.formats.text import edits, tokenizer
from iarap.geometry import arrays

SPHERE = trimesh.creation.icosphere(1)


def read_corner_values(path, attribute_name):
    """Return the values (F, 3, k) of `attribute_name` at each triangle corner of the mesh in `path`."""
    mesh = read_shape(path).to_polygon_mesh()
    attribute = getattr(mesh, attribute_name)
    return attribute.values[mesh.polygons.triangulate_faces(mesh.vertices, attribute.corner_indices)]


def load_triangles_with_trimesh(path):
    return trimesh.load(path, force="mesh", process=False).triangles


@pytest.mark.parametrize("suffix", MESH_SUFFIXES)
def test_files_are_interchangeable_with_trimesh(tmp_path, suffix):
    iarap_path = tmp_path / f"iarap{suffix}"
    write_mesh(SPHERE.vertices, SPHERE.faces, iarap_path)
    assert np.allclose(load_triangles_with_trimesh(iarap_path), SPHERE.triangles, atol=1e-6)

    trimesh_path = tmp_path / f"trimesh{suffix}"
    SPHERE.export(trimesh_path)
    result = deform_file(trimesh_path, make_affine_map(ROTATION_Z_90), tmp_path / f"posed{suffix}")
    expected = SPHERE.triangles @ ROTATION_Z_90.T
    assert np.allclose(load_triangles_with_trimesh(result.paths[0]), expected, atol=1e-6)


@pytest.mark.parametrize("suffix", SHAPE_SUFFIXES)
def test_precision_is_preserved_for_small_shape_far_from_origin(tmp_path, suffix):
    vertices = 1e6 + 0.01 * SPHERE.vertices
    shape = read_shape(write_mesh(vertices, SPHERE.faces, tmp_path / f"a{suffix}").paths[0])
    expected = vertices[SPHERE.faces].reshape(-1, 3) if suffix == ".stl" else vertices
    assert np.abs(shape.vertices - expected).max() < 1e-8


@pytest.mark.parametrize("suffix", [".obj", ".ply", ".off", ".glb", ".gltf"])
def test_conversion_preserves_vertex_colors(tmp_path, suffix):
    colors = np.random.default_rng(0).integers(256, size=SPHERE.vertices.shape, dtype=np.uint8)
    write_mesh(SPHERE.vertices, SPHERE.faces, tmp_path / f"a{suffix}", colors)
    deform_file(tmp_path / f"a{suffix}", make_affine_map(), tmp_path / "b.ply")
    converted_mesh = trimesh.load(tmp_path / "b.ply", process=False)
    assert np.array_equal(converted_mesh.visual.vertex_colors[:, :3], colors)


@pytest.mark.parametrize("suffix", [".ply", ".glb"])
@pytest.mark.parametrize("text", [QUAD_OBJ, OBJ_WITH_SEAM, OBJ_WITH_SEAM.replace(" 4/4/1", "")])
def test_conversion_round_trip_preserves_uvs(tmp_path, suffix, text):
    converted_path = write_and_deform_file(tmp_path, ".obj", text, make_affine_map(), suffix)
    deform_file(converted_path, make_affine_map(), tmp_path / "restored.obj")
    expected = read_corner_values(tmp_path / "rest.obj", "uvs")
    assert np.allclose(read_corner_values(tmp_path / "restored.obj", "uvs"), expected)


@pytest.mark.parametrize("suffix", [".ply", ".glb", ".xyz"])
def test_conversion_deforms_normals(tmp_path, suffix):
    converted_path = write_and_deform_file(tmp_path, ".obj", QUAD_OBJ, apply_quadratic_bend, suffix)
    mesh = read_shape(converted_path).to_polygon_mesh()
    assert np.allclose(mesh.normals.values, compute_bent_normals(mesh.vertices))


def test_conversion_to_gltf_preserves_hard_edges(tmp_path):
    converted_path = write_and_deform_file(tmp_path, ".obj", OBJ_WITH_SEAM, make_affine_map(), ".glb")
    expected = read_corner_values(tmp_path / "rest.obj", "normals")
    assert np.allclose(read_corner_values(converted_path, "normals"), expected)


@pytest.mark.parametrize("suffix", [".ply", ".off"])
def test_conversion_preserves_polygons(tmp_path, suffix):
    converted_path = write_and_deform_file(tmp_path, ".obj", OBJ_WITH_SEAM, make_affine_map(), suffix)
    polygons = read_shape(converted_path).to_polygon_mesh().polygons
    assert polygons.corner_counts.tolist() == [4, 3]
    assert polygons.corners.tolist() == [0, 1, 2, 3, 0, 2, 1]


@pytest.mark.parametrize(
    ("suffix", "lost_feature"),
    [(".ply", "hard edges"), (".stl", "texture coordinates"), (".glb", "polygons"), (".xyz", "faces")],
)
def test_conversion_reports_lost_features(tmp_path, suffix, lost_feature):
    source = write_file(tmp_path / "a.obj", "usemtl skin\n" + OBJ_WITH_SEAM)
    note = deform_file(source, make_affine_map(), tmp_path / f"b{suffix}").notes[-1]
    assert "materials" in note
    assert lost_feature in note


@pytest.mark.parametrize(
    ("name", "message"),
    [("b.fbx", "not a supported"), ("a.xyz", "overwrite an input"), ("b.stl", "only triangles")],
)
def test_invalid_output_path_is_rejected(tmp_path, name, message):
    shape = read_shape(write_file(tmp_path / "a.xyz", "0 0 0\n"))
    with pytest.raises(InputError, match=message):
        check_shape_output(shape, tmp_path / name)


def test_non_finite_result_is_not_written(tmp_path):
    with pytest.raises(InputError, match="finite"):
        write_and_deform_file(tmp_path, ".obj", QUAD_OBJ, make_affine_map(translation=np.nan))
    assert [path.name for path in tmp_path.iterdir()] == ["rest.obj"]


def test_output_is_independent_of_chunk_sizes(tmp_path, monkeypatch):
    text = OBJ_WITH_SEAM * 3
    expected = write_and_deform_file(tmp_path, ".obj", text, apply_quadratic_bend).read_bytes()
    monkeypatch.setattr(tokenizer, "_BLOCK_BYTES", 2)
    monkeypatch.setattr(tokenizer, "_TOKEN_CHUNK_SIZE", 2)
    monkeypatch.setattr(edits, "ROW_CHUNK_SIZE", 2)
    monkeypatch.setattr(obj, "_FACE_CHUNK_SIZE", 2)
    monkeypatch.setattr(arrays, "CHUNK_SIZE", 2)
    assert write_and_deform_file(tmp_path, ".obj", text, apply_quadratic_bend).read_bytes() == expected


def test_reading_a_shape_does_not_import_torch_scipy_or_trimesh(tmp_path):
    path = write_file(tmp_path / "a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    script = f"""
import pathlib, sys
from iarap.formats.shape_io import read_shape
read_shape(pathlib.Path({str(path)!r}))
print(sorted(sys.modules.keys() & ['torch', 'scipy', 'trimesh']))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("block_bytes", [1, 7, 1 << 20])
def test_tokenized_lines_are_independent_of_block_size(monkeypatch, newline, block_bytes):
    monkeypatch.setattr(tokenizer, "_BLOCK_BYTES", block_bytes)
    text = b"v 1 2 # a note\n\nf 1/2 \\\n  3 \\\n 4\n# all of it\nlast".replace(b"\n", newline)
    lines = tokenizer.tokenize_lines(text, separators=b"/", ignore=obj._COMMENT_OR_CONTINUATION)
    line_texts = [b" ".join(lines.get_token_texts(index)) for index in range(len(lines))]
    assert line_texts == [b"v 1 2", b"f 1 2 3 4", b"last"]
