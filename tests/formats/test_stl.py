"""Reading and rewriting STL files."""

import numpy as np
import pytest
from support.mesh_files import ASCII_STL, FACET_TEMPLATE, REST_FACET, build_binary_stl
from support.round_trips import ROTATION_Z_90, deform_file, make_affine_map, write_and_deform_file, write_file

from iarap.errors import InputError
from iarap.formats.shape_io import read_shape


def test_binary_rewrite_preserves_header_and_colors(tmp_path):
    content = build_binary_stl([0, -1, 0], [1, 0, 0])
    output = write_and_deform_file(tmp_path, ".stl", content, make_affine_map(ROTATION_Z_90))
    assert output.read_bytes() == build_binary_stl([1, 0, 0], [0, 1, 0])


@pytest.mark.parametrize("convert_case", [str.lower, str.upper])
def test_text_rewrite_deforms_every_solid(tmp_path, convert_case):
    text = convert_case(ASCII_STL * 2)
    output = write_and_deform_file(tmp_path, ".stl", text, make_affine_map(ROTATION_Z_90))
    posed_solid = ASCII_STL.replace(REST_FACET, FACET_TEMPLATE.format(1.0, 0.0, 0.0, 1.0))
    assert output.read_text() == convert_case(posed_solid * 2)


def test_binary_file_far_from_origin_is_written_as_text(tmp_path):
    translation = 1e6 + 0.01
    source = write_file(tmp_path / "a.stl", build_binary_stl([0, -1, 0], [1, 0, 0]))
    result = deform_file(source, make_affine_map(translation=translation), tmp_path / "b.stl")
    assert np.array_equal(read_shape(result.paths[0]).vertices, read_shape(source).vertices + translation)
    assert "text" in result.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ASCII_STL[: ASCII_STL.index("endsolid")], "is truncated"),
        (ASCII_STL.replace("vertex 0 0 1\n", ""), "three vertices"),
        (bytes(80) + b"\xff" * 54, "is truncated"),
    ],
)
def test_malformed_file_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_shape(write_file(tmp_path / "a.stl", content))
