"""Reading and rewriting PLY files."""

import numpy as np
import pytest
from support.mesh_files import SQUARE_VERTICES, build_irregular_ply, build_ply, get_byte_order
from support.round_trips import (
    ROTATION_Z_90,
    apply_quadratic_bend,
    compute_bent_normals,
    compute_signed_areas,
    deform_file,
    make_affine_map,
    write_and_deform_file,
    write_file,
)

from iarap.errors import InputError
from iarap.formats.shape_io import read_shape

ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]
FACE_DECLARATIONS = ["element face 1", "property list uchar int vertex_indices"]


def build_square_ply(encoding, declarations=(), records=(), type_name="float", type_code="f"):
    """Return a PLY file with `SQUARE_VERTICES`, then the `records` of the elements in `declarations`."""
    vertex_declarations = ["element vertex 4", *(f"property {type_name} {axis}" for axis in "xyz")]
    vertex_records = [(type_code * 3, vertex) for vertex in SQUARE_VERTICES.tolist()]
    return build_ply(encoding, [*vertex_declarations, *declarations], [*vertex_records, *records])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_rewrite_changes_only_positions_and_normals(tmp_path, encoding):
    normals = np.tile([1, 0, 0], (4, 1))
    content = build_irregular_ply(encoding, SQUARE_VERTICES, normals)
    output = write_and_deform_file(tmp_path, ".ply", content, make_affine_map(ROTATION_Z_90, 2))
    expected = build_irregular_ply(encoding, SQUARE_VERTICES @ ROTATION_Z_90.T + 2, normals @ ROTATION_Z_90.T)
    assert read_shape(output).faces.tolist() == [[0, 1, 2], [0, 1, 2], [0, 2, 3]]
    if encoding == "ascii":
        header, body = output.read_bytes().split(b"end_header")
        expected_header, expected_body = expected.split(b"end_header")
        assert header == expected_header
        assert list(map(float, body.split())) == list(map(float, expected_body.split()))
    else:
        assert output.read_bytes() == expected


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("type_name", "type_code", "translation"), [("short", "h", 0.25), ("float", "f", 1e6 + 0.01)]
)
def test_insufficient_coordinate_type_is_widened(tmp_path, encoding, type_name, type_code, translation):
    content = build_square_ply(encoding, FACE_DECLARATIONS, [("B3i", [3, 0, 1, 3])], type_name, type_code)
    source = write_file(tmp_path / "a.ply", content)
    result = deform_file(source, make_affine_map(translation=translation), tmp_path / "b.ply")
    shape = read_shape(tmp_path / "b.ply")
    assert np.array_equal(shape.vertices, SQUARE_VERTICES + translation)
    assert shape.faces.tolist() == [[0, 1, 3]]
    assert "doubles" in result.notes[0]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_face_normals_use_the_jacobian_at_the_centroid(tmp_path, encoding):
    declarations = [*FACE_DECLARATIONS, "property float nx", "property float ny", "property float nz"]
    content = build_square_ply(encoding, declarations, [("B4i3f", [4, 0, 1, 2, 3, 0, 0, 1])])
    data = write_and_deform_file(tmp_path, ".ply", content, apply_quadratic_bend).read_bytes()
    if encoding == "ascii":
        normal = np.array(data.split()[-3:], float)
    else:
        normal = np.frombuffer(data[-12:], get_byte_order(encoding) + "f4")
    assert np.allclose(normal, compute_bent_normals(np.array([[0.5, 0.5, 0]])))


def test_triangle_strips_are_triangulated_with_consistent_orientation(tmp_path):
    declarations = ["element tristrips 1", "property list int int vertex_indices"]
    content = build_square_ply("ascii", declarations, [("9i", [8, 0, 1, 3, 2, -1, 0, 1, 2])])
    shape = read_shape(write_file(tmp_path / "a.ply", content))
    assert compute_signed_areas(shape).tolist() == [0.5] * 3


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("vertex_count", "message"),
    [(5, "is truncated"), (4 * 10**7, "is truncated"), (10**12, "limit"), (-1, "limit")],
)
def test_incorrect_vertex_count_is_rejected(tmp_path, encoding, vertex_count, message):
    content = build_square_ply(encoding).replace(b"vertex 4", b"vertex %d" % vertex_count)
    with pytest.raises(InputError, match=message):
        read_shape(write_file(tmp_path / "a.ply", content))


def test_undeclared_text_values_are_rejected(tmp_path):
    content = build_square_ply("ascii").replace(b" 0\n", b" 0 255\n")
    with pytest.raises(InputError, match="more values"):
        read_shape(write_file(tmp_path / "a.ply", content))


def test_oversized_header_is_rejected(tmp_path):
    header = "ply\nformat ascii 1.0\n" + "comment padding\n" * 70_000 + "end_header\n"
    with pytest.raises(InputError, match=r"header is too large.*1 MiB"):
        read_shape(write_file(tmp_path / "a.ply", header))
