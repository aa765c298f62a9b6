"""Read, rewrite and encode Geomview OFF text files, including the ST, C and N variants."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from iarap.formats.attributes import JacobianFunction, deform_normals, quantize_colors
from iarap.formats.errors import MAX_FACES, MAX_VERTICES, FileFormatError, check_count
from iarap.formats.output_writer import OutputWriter
from iarap.formats.polygon_mesh import MeshAttribute, PolygonMesh, Polygons, ShapeFile, concatenate_ranges
from iarap.formats.text.edits import (
    DIRECTION_RESOLUTION,
    ByteChunk,
    apply_edits,
    build_number_edit,
    compute_position_resolution,
    format_ragged_rows,
    format_rows,
    select_coordinate_format,
)
from iarap.formats.text.tokenizer import COMMENT_PATTERN, TokenizedLines, tokenize_lines

# The keyword is optional, and some data sets omit the whitespace between it and the vertex count.
_KEYWORD = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|#[^\r\n]*)*+(?P<variant>[A-Za-z4]*)(?:OFF|off)(?P<binary>[ \t]+BINARY)?"
)
_SUPPORTED_VARIANT = re.compile(rb"(ST)?[CN]{0,2}")
_MAX_VERTEX_COLUMNS = 12  # position, normal, RGBA and texture coordinates


def _parse_keyword(data: bytes) -> tuple[bytes, int]:
    """Return the prefix of the OFF keyword in `data`, such as b"CN", and the keyword's end offset."""
    keyword = _KEYWORD.match(data)
    if not keyword:
        return b"", 0
    variant = keyword["variant"]
    if keyword["binary"] or not _SUPPORTED_VARIANT.fullmatch(variant):
        name = variant[:20].decode() + ("OFF BINARY" if keyword["binary"] else "OFF")
        raise FileFormatError(
            f"the variant {name} is not supported", "Save it as three-dimensional text OFF, or PLY"
        )
    return variant, keyword.end()


def _split_sections(lines: TokenizedLines) -> tuple[TokenizedLines, TokenizedLines]:
    """Split `lines` into vertex lines and face lines, checked against the counts on the first line."""
    if not len(lines):
        raise FileFormatError("is truncated: it has no vertex and face counts")
    vertex_count, face_count = lines[:1].select_columns(0, 2).parse_integers()[0].tolist()
    check_count(vertex_count, MAX_VERTICES, "vertices")
    check_count(face_count, MAX_FACES, "faces")
    vertex_lines = lines[1 : 1 + vertex_count]
    remaining_lines = lines[1 + vertex_count :]
    if len(vertex_lines) < vertex_count or len(remaining_lines) < face_count:
        raise FileFormatError(
            f"is truncated: it declares {vertex_count:,} vertices and {face_count:,} faces, "
            f"but only {len(lines) - 1:,} lines follow"
        )
    trailing_lines = remaining_lines[face_count:]  # these may list edges
    trailing_lines.first_tokens.check_tokens_valid(
        trailing_lines.token_counts <= 2, f"there are more faces than the {face_count:,} declared"
    )
    return vertex_lines, remaining_lines[:face_count]


class OffFile(ShapeFile):
    """An OFF mesh or point cloud, with the byte ranges of its vertex columns."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self._variant, body_start = _parse_keyword(data)
        lines = tokenize_lines(data, start=body_start, ignore=COMMENT_PATTERN)
        vertex_lines, face_lines = _split_sections(lines)

        has_normals = b"N" in self._variant
        self._geometry_column_count = 6 if has_normals else 3
        common_column_count = int(vertex_lines.token_counts.min(initial=_MAX_VERTEX_COLUMNS))
        column_count = max(common_column_count, self._geometry_column_count)
        self._vertex_tokens = vertex_lines.select_columns(0, column_count)
        self._set_vertices(self._vertex_tokens[:, :3].parse_floats())
        self._normals = self._vertex_tokens[:, 3:6].parse_floats() if has_normals else None

        corner_counts = face_lines.first_tokens.parse_integers()
        is_complete = (corner_counts >= 0) & (corner_counts < face_lines.token_counts)
        face_lines.first_tokens.check_tokens_valid(is_complete, "a face has fewer corners than it declares")
        self._has_face_colors = bool((face_lines.token_counts > corner_counts + 1).any())
        corner_tokens = lines.tokens[concatenate_ranges(face_lines.start_indices + 1, corner_counts)]
        self._polygons = Polygons(corner_tokens.parse_integers(), corner_counts)
        del corner_tokens  # lowers the peak memory of the triangulation
        self.faces = self._polygons.triangulate_faces(self.vertices)

    def to_polygon_mesh(self) -> PolygonMesh:
        extra_columns = self._vertex_tokens[:, self._geometry_column_count :].parse_floats()
        uvs = None
        if b"ST" in self._variant and extra_columns.shape[1] >= 2:
            uvs = MeshAttribute(extra_columns[:, -2:])
            extra_columns = extra_columns[:, :-2]
        has_colors = b"C" in self._variant and extra_columns.shape[1] in (3, 4)
        omitted_features = []
        if self._has_face_colors:
            omitted_features.append("face colors")
        if extra_columns.size and not has_colors:
            omitted_features.append("extra columns")
        return PolygonMesh(
            self.vertices,
            self._polygons,
            normals=None if self._normals is None else MeshAttribute(self._normals),
            uvs=uvs,
            vertex_colors=quantize_colors(extra_columns) if has_colors else None,
            omitted_features=omitted_features,
        )

    def rewrite_geometry(
        self, posed: np.ndarray, jacobians: JacobianFunction, writer: OutputWriter
    ) -> Iterable[ByteChunk]:
        tokens = self._vertex_tokens
        edits = [build_number_edit(tokens[:, :3], self.vertices, posed, compute_position_resolution(posed))]
        if self._normals is not None:
            normals = deform_normals(self._normals, self.vertices, jacobians)
            edits.append(build_number_edit(tokens[:, 3:6], self._normals, normals, DIRECTION_RESOLUTION))
        return apply_edits(tokens.data, edits)


def encode_off(mesh: PolygonMesh, writer: OutputWriter) -> Iterator[ByteChunk]:
    """Yield the content of a new OFF or COFF file for `mesh`, and record omitted features in `writer`.

    Normals and texture coordinates are omitted, because few programs read those variants.
    """
    writer.record_data_loss("texture coordinates", mesh.uvs is not None)
    keyword = b"OFF"
    tables = [mesh.vertices]
    vertex_format = b" ".join([select_coordinate_format(mesh.vertices)] * 3)
    if mesh.vertex_colors is not None:
        keyword = b"COFF"
        missing_channel_count = 4 - mesh.vertex_colors.shape[1]
        tables.append(np.pad(mesh.vertex_colors, ((0, 0), (0, missing_channel_count)), constant_values=255))
        vertex_format += b" %d" * 4
    yield keyword + b"\n%d %d 0\n" % (len(mesh.vertices), len(mesh.polygons))
    yield from format_rows(vertex_format + b"\n", *tables)
    yield from format_ragged_rows(
        lambda corner_count: b"%d" % corner_count + b" %d" * corner_count + b"\n",
        mesh.polygons.corner_counts,
        mesh.polygons.corners,
    )
