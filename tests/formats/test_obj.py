"""Reading and rewriting Wavefront OBJ files."""

import numpy as np
import pytest
from support.round_trips import (
    ROTATION_Z_90,
    apply_quadratic_bend,
    compute_bent_normals,
    compute_signed_areas,
    make_affine_map,
    write_and_deform_file,
    write_file,
)

from iarap.errors import InputError
from iarap.formats.shape_io import read_shape, write_posed_shape

VERTEX_LINES = "v 0 0 0\nv 1 0 0\nv 0 1 0\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VERTEX_LINES + "f 1 2 3",
        (VERTEX_LINES + "f 1 2 3\n").replace("\n", "\r"),
        (VERTEX_LINES + "f 1 2 3\n").replace(" ", "\t").replace("\n", " # note\r\n  "),
        "# from C:\\scans\\\no C:\\scans\\\n" + VERTEX_LINES + "f 1 \\\r\n 2 3\n",
        VERTEX_LINES + "// f is for face\nf -3 -2 -1\n",
        "f 1 2 3\n" + VERTEX_LINES,
        VERTEX_LINES + "f 1/1/1 2/2/2 3/3/3\n",
        VERTEX_LINES + "vt 0 0\nvn -1.#IND00 -1.#IND00 -1.#IND00\nf 1/0/1 2// 3/1\nl 1 2\nf 1 2\n",
    ],
)
def test_syntax_variants_are_read_and_preserved(tmp_path, text):
    shape = read_shape(write_file(tmp_path / "a.OBJ", text))
    assert shape.vertices[shape.faces].tolist() == [[[0, 0, 0], [1, 0, 0], [0, 1, 0]]]
    assert write_and_deform_file(tmp_path, ".obj", text, make_affine_map()).read_bytes() == text.encode()


def test_negative_indices_are_relative_to_the_face_line(tmp_path):
    shape = read_shape(write_file(tmp_path / "a.obj", (VERTEX_LINES + "f -3 -2 -1\n") * 2))
    assert shape.faces.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("last_lines", "message"),
    [
        ("f 1 2 4\n", "line 4: face index 4 is out of range"),
        ("f 0 1 2\n", "line 4: face index 0 is out of range"),
        ("f -4 1 2\n", "line 4: face index -4 is out of range"),
        ("f 1 2 99999999999999999999\n", "line 4: expected an integer"),
        ("f 1 2", "is truncated"),
        ("v 1 2", "line 4: too few"),
        ("v 1,5 2,5 3,5\n", "line 4: '1,5' is not a number"),
        ("v nan 0 0\nf 1 2 4\n", "vertex 3"),
        ("f 1 2 3\n" + "\0" * 99, "corrupt"),
    ],
)
def test_malformed_file_is_rejected(tmp_path, last_lines, message):
    with pytest.raises(InputError, match=message):
        read_shape(write_file(tmp_path / "a.obj", VERTEX_LINES + last_lines))


def test_rewrite_changes_only_coordinates(tmp_path):
    text = b"# caf\xe9\r\nv  1.000000 2.000000 0.000000 0.1 0.2 0.3 # c\r\nv 0.000000 0.000000 5.000000\r\n"
    output = write_and_deform_file(tmp_path, ".obj", text, make_affine_map(translation=[0.5, 0, 0]))
    assert output.read_bytes() == text.replace(b"1.000000", b"1.500000").replace(b"v 0.0", b"v 0.5")


@pytest.mark.parametrize("number_format", ["%d", "%.1f", "%g", "%.2e"])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_low_precision_number_format_is_widened(tmp_path, number_format, offset):
    text = "".join(f"v {number_format} {number_format} {number_format}\n" % tuple(row) for row in np.eye(3))
    output = write_and_deform_file(tmp_path, ".obj", text, make_affine_map(translation=offset + 1 / 3))
    assert np.abs(read_shape(output).vertices - np.eye(3) - offset - 1 / 3).max() < 1e-6


def test_shared_normal_is_duplicated_only_where_jacobians_differ(tmp_path):
    text = VERTEX_LINES + "v 1 1 0\nvn 0 0 1\nvn 0 0 -1\nvt 0 0\nf 1/1/1 2/1/1 3/1/-2\nf 2//2 3//2 4//-1\n"
    rotated_path = write_and_deform_file(tmp_path, ".obj", text, make_affine_map(ROTATION_Z_90))
    assert rotated_path.read_text().count("vn") == 2

    bent_path = write_and_deform_file(tmp_path, ".obj", text, apply_quadratic_bend)
    mesh = read_shape(bent_path).to_polygon_mesh()
    corner_signs = np.repeat([1, -1], 3)[:, None]
    expected = compute_bent_normals(mesh.vertices[mesh.polygons.corners]) * corner_signs
    assert np.allclose(mesh.normals.values[mesh.normals.corner_indices], expected)
    assert len(mesh.normals.values) == 4


def test_point_cloud_normals_are_deformed(tmp_path):
    output = write_and_deform_file(tmp_path, ".obj", "vn 1 0 0\nv 0 0 0\n", make_affine_map(ROTATION_Z_90))
    shape = read_shape(output)
    assert shape.faces.shape == (0, 3)
    assert shape.normals.tolist() == [[0, 1, 0]]


def test_jacobians_are_not_computed_without_normals(tmp_path):
    shape = read_shape(write_file(tmp_path / "a.obj", VERTEX_LINES + "f 1 2 3\n"))
    assert write_posed_shape(shape, shape.vertices + 1, None, tmp_path / "b.obj").notes == []


def test_group_and_object_names_select_triangles(tmp_path):
    statements = "v 1 1 0\no Left arm\ng a b\nf 1 2 4 3\ng b # hand\nf 1 2 3\no right\nf 1 2 3\ng empty\n"
    groups = read_shape(write_file(tmp_path / "a.obj", VERTEX_LINES + statements)).groups
    assert groups["Left arm"].tolist() == [0, 1, 2]
    assert groups["a"].tolist() == [0, 1]
    assert groups["b"].tolist() == [0, 1, 2]
    assert groups["right"].tolist() == [3]
    assert "empty" not in groups


DART = [(0, 0), (2, 1), (0, 2), (1, 1)]
COMB = [(0, 0), (5, 0), (5, 3), (4, 3), (4, 1), (3, 1), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]


@pytest.mark.parametrize(("outline", "expected_area"), [(DART, 1), (COMB, 11)])
@pytest.mark.parametrize("orientation", [1, -1])
def test_concave_polygon_triangulation_has_no_overlap(tmp_path, outline, expected_area, orientation):
    for start in range(len(outline)):
        indices = np.roll(np.arange(1, len(outline) + 1), start)[::orientation]
        text = "".join(f"v {x} {y} 0\n" for x, y in outline) + "f " + " ".join(map(str, indices))
        areas = orientation * compute_signed_areas(read_shape(write_file(tmp_path / "a.obj", text)))
        assert len(areas) == len(outline) - 2
        assert areas.sum() == expected_area
        assert areas.min() >= 0
