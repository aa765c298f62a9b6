"""Small mesh files with the irregularities of real exporters."""

import struct

import numpy as np

from iarap.formats.shape_io import SHAPE_SUFFIXES

MESH_SUFFIXES = [suffix for suffix in SHAPE_SUFFIXES if suffix != ".xyz"]
QUAD_OBJ = """\
v 0 0 0
v 1 0 0
v 1 1 0
v 0 1 0
vt 0 0
vt 1 0
vt 1 0.25
vt 0.5 0.5
vn 0 0 1
vn 1 0 0
f 1/1/1 2/2/1 3/3/1 4/4/1
"""
OBJ_WITH_SEAM = QUAD_OBJ + "f 1/4/2 3/3/2 2/2/2\n"


SQUARE_VERTICES = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])


def get_byte_order(encoding):
    return ">" if encoding == "binary_big_endian" else "<"


def encode_record(encoding, struct_format, values):
    if encoding == "ascii":
        return " ".join(map(str, values)).encode() + b"\n"
    return struct.pack(get_byte_order(encoding) + struct_format, *values)


def build_ply(encoding, declarations, records):
    """Return the bytes of a PLY file in `encoding`, with the header lines `declarations`.

    Each of `records` is a pair of a `struct` format and its values.
    """
    header = "\n".join(["ply", f"format {encoding} 1.0", *declarations, "end_header\n"])
    return header.encode() + b"".join(encode_record(encoding, *record) for record in records)


def build_irregular_ply(encoding, points, normals):
    """Return the bytes of a PLY file in `encoding`, with the vertices `points` and `normals` (4, 3).

    A triangle and a quad precede the vertices, which have a list property. A `camera` element follows them.
    """
    declarations = [
        "comment units mm",
        "element face 2",
        "property short tag",
        "property list uchar uint vertex_index",
        "element vertex 4",
        "property double z",
        "property list int uchar views",
        *(f"property double {name}" for name in ("x", "y", "nx", "ny", "nz")),
        "element camera 1",
        "property float focal",
    ]
    records = [("hB3I", [-7, 3, 0, 1, 2]), ("hB4I", [9, 4, 0, 1, 2, 3])]
    for index, (x, y, z, *normal) in enumerate(np.hstack([points, normals], dtype=float).tolist()):
        views = range(index)
        records.append((f"di{len(views)}B5d", [z, len(views), *views, x, y, *normal]))
    records.append(("f", [35.5]))
    return build_ply(encoding, declarations, records)


FACET_TEMPLATE = """\
facet normal {} {} 0
 outer loop
vertex 0 0 0
vertex {} {} 0
vertex 0 0 1
endloop
endfacet
"""
REST_FACET = FACET_TEMPLATE.format(0, -1, 1, 0)
ASCII_STL = "solid vertex normal\n" + REST_FACET + "endsolid vertex normal\n"  # its name consists of keywords


def build_binary_stl(normal, second_corner):
    """Return the bytes of a binary STL with one colored facet, which has `normal` and `second_corner`.

    The header starts with "solid", as an ASCII STL does.
    """
    title = b"solid, yet binary".ljust(80)
    facet = struct.pack("<12fH", *normal, 0, 0, 0, *second_corner, 0, 0, 1, 0x7C00)
    return title + struct.pack("<I", 1) + facet
