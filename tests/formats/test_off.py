"""Reading and rewriting OFF files."""

import numpy as np
import pytest
from support.round_trips import apply_quadratic_bend, compute_bent_normals, write_and_deform_file, write_file

from iarap.errors import InputError
from iarap.formats.shape_io import read_shape


@pytest.mark.parametrize("header", ["OFF\n3 1 0", "# a\nOFF # b\n\n3 1 0", "OFF 3 1 0", "OFF3 1 0", "3 1 0"])
def test_header_variants_are_accepted(tmp_path, header):
    shape = read_shape(write_file(tmp_path / "a.off", header + "\n0 0 0\n1 0 0\n0 1 0\n3 2 0 1 255 0 0\n"))
    assert shape.vertices[shape.faces].tolist() == [[[0, 1, 0], [0, 0, 0], [1, 0, 0]]]


def test_rewrite_deforms_normals_and_preserves_colors_and_uvs(tmp_path):
    rows = "".join(f"{x} {y} 0 0 0 1 1.0 0.2 0.0 1.0 0.25 0.75\n" for x, y in [(0, 0), (1, 0), (0, 1)])
    output = write_and_deform_file(tmp_path, ".off", f"STCNOFF\n3 1 0\n{rows}3 0 1 2\n", apply_quadratic_bend)
    mesh = read_shape(output).to_polygon_mesh()
    assert np.allclose(mesh.normals.values, compute_bent_normals(mesh.vertices))
    assert mesh.vertex_colors[0].tolist() == [255, 51, 0, 255]
    assert mesh.uvs.values[0].tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("OFF\n2000000000 1 0\n0 0 0\n", "limit"),
        ("OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n", "is truncated"),
        ("OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 3\n", "refers to vertices"),
        ("OFF\n3 0 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n", "more faces"),
        ("4OFF\n1 0 0\n0 0 0 1\n", "4OFF is not supported"),
        ("OFF BINARY\n\0\0\0\1", "OFF BINARY is not supported"),
    ],
)
def test_malformed_or_unsupported_file_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_shape(write_file(tmp_path / "a.off", content))
