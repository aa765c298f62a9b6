"""Reading and writing depth scans that contain points with non-finite coordinates."""

import numpy as np
import pytest
from support.round_trips import deform_file, make_affine_map, write_and_deform_file, write_file

from iarap.errors import InputError
from iarap.formats.shape_io import read_shape

ROWS = ["nan nan nan", "1.5 2.5 3.5", "0 0 inf", "4.5 5.5 7.5"]
POINTS = np.array([row.split() for row in ROWS], float)
PLY_HEADER = """\
ply
format {} 1.0
element vertex 4
property float x
property float y
property float z
end_header
"""
SCAN_FILES = {
    "a.xyz": "\n".join(ROWS),
    "a.obj": "".join(f"v {row}\n" for row in ROWS),
    "a.off": "OFF\n4 0 0\n" + "\n".join(ROWS),
    "text.ply": PLY_HEADER.format("ascii") + "\n".join(ROWS),
    "binary.ply": PLY_HEADER.format("binary_little_endian").encode() + POINTS.astype("<f4").tobytes(),
}


@pytest.mark.parametrize("name", SCAN_FILES)
@pytest.mark.parametrize("suffix", [".xyz", ".obj", ".off", ".ply"])
def test_rewrite_preserves_rows_and_values_of_missing_points(tmp_path, name, suffix):
    source = write_file(tmp_path / name, SCAN_FILES[name])
    result = deform_file(source, make_affine_map(translation=1), tmp_path / f"b{suffix}")
    assert not result.notes
    shape = read_shape(result.paths[0])
    assert shape.missing_indices.tolist() == [0, 2]
    assert np.isfinite(shape.vertices).all()
    expected = POINTS.copy()
    expected[[1, 3]] += 1
    assert np.array_equal(shape.restore_missing_points(shape.vertices), expected, equal_nan=True)


def test_conversion_to_gltf_omits_and_reports_missing_points(tmp_path):
    source = write_file(tmp_path / "a.obj", SCAN_FILES["a.obj"] + "v 0 0 0\nf 2 4 5\n")
    assert "missing points" in deform_file(source, make_affine_map(), tmp_path / "b.glb").notes[0]
    shape = read_shape(tmp_path / "b.glb")
    assert shape.vertices[shape.faces].tolist() == [[[1.5, 2.5, 3.5], [4.5, 5.5, 7.5], [0, 0, 0]]]


def test_empty_and_na_cells_are_missing_points(tmp_path):
    text = "id,x,y,z\n0,,,\n1,1.5,2,3\n2,NA,NA,NA\n3,,,"
    output = write_and_deform_file(tmp_path, ".xyz", text, make_affine_map(translation=1))
    assert output.read_text() == "id,x,y,z\n0,,,\n1,2.5,3.0,4.0\n2,NA,NA,NA\n3,,,"


def test_scan_without_finite_points_is_rejected(tmp_path):
    with pytest.raises(InputError, match="finite"):
        read_shape(write_file(tmp_path / "a.xyz", "nan nan nan\n"))
