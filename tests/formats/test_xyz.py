"""The grammar of point files, for handle points and for XYZ point clouds."""

import numpy as np
import pytest
from support.round_trips import ROTATION_Z_90, deform_file, make_affine_map, write_and_deform_file, write_file

from iarap.errors import InputError
from iarap.formats.shape_io import read_shape
from iarap.formats.text.points import read_points


@pytest.mark.parametrize(
    "text",
    [
        "1 -2 .001\n4 5 6",
        "\ufeff1,-2,1e-3\r\n4,5,6\r\n\r\n",
        "1;-2;1E-3;\r4;5;+6;\r;;;\r",
        "X\tY\tZ\n1\t-2\t0.001\n\n4\t5\t6\n",
        "Scan 12 of the left arm\n\nx (mm), y (mm), z (mm)\n1, -2, 0.001\n4,5, 6\n",
        "# made by hand, 2 points\n1 -2 0.001 # nose\n// chin\n4 5 6\n",
        '"x","y","z"\n"1","-2","0.001"\n"4","5","6"\n',
        "[[1, -2, 0.001],\n [4, 5, 6]]\n",
        "(1, \N{MINUS SIGN}2, 0.001)\n(4,\N{NO-BREAK SPACE}5, 6)\n",
        "2\n1 -2 0.001\n4 5 6\n",
        ",x,y,z\n0,1,-2,0.001\n1,4,5,6\n",
        "name,z,y,x,\nnose,0.001,-2,1,\nchin,6,5,4,\n",
        b"H\xf6he Breite Tiefe\n1 -2 0.001\n4 5 6\n",
    ],
)
def test_read_points_accepts_separators_titles_and_comments(tmp_path, text):
    assert read_points(write_file(tmp_path / "points.txt", text)).tolist() == [[1, -2, 0.001], [4, 5, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,5;2,5;3,5\n", "line 1: a comma"),
        ("x y z\n1,5 2,5 3,5\n", "line 2: a comma"),
        ("1,5, 2,5, 3,5\n", "line 1: a comma"),
        ('"1,5","2,5","3,5"\n', "line 1: a comma"),
        ("1,5\t2\n", "line 1: a comma"),
        ("1,2,3\n1,,2,3\n", "line 2: a value is missing"),
        ("1 2 3\r\n\r\n4 5\r\n", "line 3: has 2 values"),
        ("1 2 3 4\n", "line 1: has 4 values"),
        ("1.O 2 3\n4 5 6\n", "line 1: '1.O' is not a number"),
        ("1mm 2mm 3mm\n4 5 6\n", "line 1: '1mm'"),
        ("x,y,z\n#DIV/0!,2,3\n4,5,6\n", "line 2: '#DIV/0!'"),
        ("x,y,z\nNA,NA,NA\n4,5,6\n", "line 2: 'NA'"),
        ("1 2 (3)\n", "line 1: a number in parentheses"),
        ("1 2 3\n4 nan 6\n", "line 2: a value is not finite"),
        ("x y z\n", "no points"),
        ("", "no points"),
        ("1 2 3\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_read_points_rejects_ambiguous_or_invalid_values(tmp_path, text, message):
    with pytest.raises(InputError, match=f"points.txt: .*{message}"):
        read_points(write_file(tmp_path / "points.txt", text))


@pytest.mark.parametrize("column_count", [1, 4])
def test_read_points_supports_other_column_counts(tmp_path, column_count):
    table = np.arange(3 * column_count).reshape(3, column_count) + 2
    np.savetxt(tmp_path / "table", table, "%d")
    assert np.array_equal(read_points(tmp_path / "table", column_count), table)


def test_rewrite_deforms_normals_and_preserves_other_columns(tmp_path):
    text = "id,x,y,z,nx,ny,nz,label\r\n7,1,2,3,2,0,0,nose\r\n"
    output = write_and_deform_file(tmp_path, ".xyz", text, make_affine_map(ROTATION_Z_90))
    assert output.read_bytes() == b"id,x,y,z,nx,ny,nz,label\r\n7,-2.0,1.0,3,0.0,2.0,0,nose\r\n"


def test_unnamed_columns_are_normals_only_if_they_have_unit_length(tmp_path):
    colored_cloud = read_shape(write_file(tmp_path / "a.xyz", "0 0 0 255 128 0 0.6 0.8 0\n"))
    assert colored_cloud.normals.tolist() == [[0.6, 0.8, 0]]
    assert colored_cloud.to_polygon_mesh().vertex_colors.tolist() == [[255, 128, 0]]
    ambiguous_path = write_file(tmp_path / "b.xyz", "0 0 0 2.5 0 0\n")
    assert read_shape(ambiguous_path).normals is None
    assert "nx ny nz" in deform_file(ambiguous_path, make_affine_map(), tmp_path / "c.xyz").notes[0]


def test_rewrite_uses_full_float64_precision(tmp_path):
    output = write_and_deform_file(
        tmp_path, ".xyz", "0.10 0.20 0.30\n1.00 0.00 0.00\n", make_affine_map(translation=np.pi)
    )
    assert np.array_equal(np.loadtxt(output), np.array([[0.1, 0.2, 0.3], [1, 0, 0]]) + np.pi)


INDEXED_ROWS = "7,1,-2,0.001\n8,4,5,6\n"


@pytest.mark.parametrize(
    "text",
    [
        "id,x,y,z\n,mm,mm,mm\n" + INDEXED_ROWS,
        "id,x,y,z\n-,[m],[m],[m]\n" + INDEXED_ROWS,
        "id,x,y,z\n# measured in 2020, twice\n" + INDEXED_ROWS,
        "# id,x,y,z\n# in millimetres\n" + INDEXED_ROWS,
        "Scanner,7\nOrigin,0,0,0\n\nid,x,y,z\n" + INDEXED_ROWS,
        "id,pos_x,pos_y,pos_z\n" + INDEXED_ROWS,
        "id,X_mm,Y_mm,Z_mm\n" + INDEXED_ROWS,
        "Point id,Position X [m],Position Y [m],Position Z [m]\n" + INDEXED_ROWS,
        '"id","Points:0","Points:1","Points:2"\n' + INDEXED_ROWS,
        "rot_x,rot_y,rot_z,tx,ty,tz\n0,0,0,1,-2,0.001\n0,0,0,4,5,6\n",
        "x,y,z,name\n1,-2,0.001,tip of left ear\n4,5,6,nose\n",
        "name,x,y,z\nleft ear 2,1,-2,0.001\n,4,5,6\n",
        'name;x;y;z\n"ear; ""left"" (1)";1;-2;0.001\npin #3;4;5;6\n',
        'name,x,y,z\n"1,2",1,-2,0.001\n"",4,5,6\n',
        "time\tx\ty\tz\tnote\n2020-01-02 10:00\t1\t-2\t0.001\t\nnoon\t4\t5\t6\tleft, low\n",
        "colour,link,x,y,z\nred,file://a,1,-2,0.001\nblue,#0000ff,4,5,6 # last\n",
        "name x y z\nleft ear 1 -2 0.001\nnose 4 5 6\n",
        'name x y z\n"ear 2" 1 -2 0.001\nnose 4 5 6\n',
        "1,-2,0.001,tip of left ear\n4,5,6,nose\n",
        "left ear 1 -2 0.001\nnose 4 5 6\n",
    ],
)
def test_position_columns_are_identified(tmp_path, text):
    path = write_file(tmp_path / "points.xyz", text)
    expected = [[1, -2, 0.001], [4, 5, 6]]
    assert read_points(path).tolist() == expected
    assert read_shape(path).vertices.tolist() == expected
    posed_path = deform_file(path, make_affine_map(translation=1), tmp_path / "posed.xyz").paths[0]
    assert read_points(posed_path).tolist() == [[2, -1, 1.001], [5, 6, 7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,east,north,up\n" + INDEXED_ROWS, "names no x, y and z"),
        ("1,0.5,0.25,0.75\n2,1.5,0.25,0.75\n", "first column may be a point index"),
        ("x,y,z\n" + INDEXED_ROWS, "line 2: has 4 values where the header names 3"),
        ("# id east north up\n7 1 2 3\n", "names no x, y and z"),
        ("# id x y z\n7 1 2 3 9\n", "has 5 values where the header names 4"),
        ("x1,y1,z1,x2,y2,z2\n1,2,3,4,5,6\n", "several positions"),
        ("id,x,y,z\n7,1,2,3\n1,2,3\n", "line 3: has 3 values"),
        ("name,x,y,z\nleft ear,1,2,three\nnose,4,5,6\n", "line 2: 'three'"),
        ("name,x,y,z\nnose,1,2,3\nTotal,1,2,3\n", "line 3: is a summary"),
        ('name,x,y,z\n"left\near",1,2,3\n', "line 2: a quoted cell does not end"),
        ("name;x;y;z\nnose;1,5;2;3\n", "line 2: '1,5'"),
    ],
)
def test_ambiguous_columns_are_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_shape(write_file(tmp_path / "points.xyz", text))


def test_rewrite_preserves_quoted_labels_and_deforms_prefixed_normals(tmp_path):
    header = "name,normal_x,normal_y,normal_z,pos_x,pos_y,pos_z\n,,,,mm,mm,mm\n"
    output = write_and_deform_file(
        tmp_path, ".xyz", header + '"ear, left",1,0,0,1,2,3\n', make_affine_map(ROTATION_Z_90)
    )
    assert output.read_text() == header + '"ear, left",0.0,1.0,0,-2.0,1.0,3\n'
