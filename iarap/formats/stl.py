"""Read, rewrite and encode binary and text STL files."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from iarap.formats.attributes import JacobianFunction
from iarap.formats.errors import MAX_VERTICES, FileFormatError, check_coordinates, check_count
from iarap.formats.output_writer import OutputWriter
from iarap.formats.polygon_mesh import PolygonMesh, Polygons, ShapeFile, concatenate_ranges
from iarap.formats.text.edits import (
    DIRECTION_RESOLUTION,
    ROUND_TRIP_FORMAT,
    ByteChunk,
    apply_edits,
    build_number_edit,
    compute_position_resolution,
    format_rows,
    is_representable,
)
from iarap.formats.text.tokenizer import TokenSpans, tokenize_lines
from iarap.geometry.arrays import iterate_chunks, normalize_rows
from iarap.geometry.mesh.core import compute_area_vectors

_TITLE_BYTES = 80
_HEADER_BYTES = _TITLE_BYTES + 4  # the title and a uint32 facet count
_FACET_DTYPE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_TEXT_SIGNATURE = re.compile(rb"(\xef\xbb\xbf)?\s*solid", re.IGNORECASE)
_TEXT_SNIFF_BYTES = 512


def _is_text_stl(data: bytes) -> bool:
    return bool(_TEXT_SIGNATURE.match(data)) and b"\0" not in data[:_TEXT_SNIFF_BYTES].rstrip(b"\0")


def _find_number_tokens(data: bytes) -> tuple[TokenSpans, TokenSpans]:
    """Return the tokens of the vertices (3 F, 3) and of the normals (F, 3) in the text STL `data`."""
    lines = tokenize_lines(data)
    tokens = lines.tokens
    is_endsolid = lines.first_tokens.match_keyword(b"endsolid")
    # The name of a solid may contain keywords, so its lines are excluded from the search.
    name_lines = lines[lines.first_tokens.match_keyword(b"solid") | is_endsolid]
    is_in_body = np.ones(len(tokens), bool)
    is_in_body[concatenate_ranges(name_lines.start_indices, name_lines.token_counts)] = False
    vertex_keywords = np.flatnonzero(tokens.match_keyword(b"vertex") & is_in_body)
    normal_keywords = np.flatnonzero(tokens.match_keyword(b"normal") & is_in_body)

    is_spaced_endsolid = lines.first_tokens.match_keyword(b"end") & (lines.token_counts > 1)
    end_keywords = lines.start_indices[is_endsolid | is_spaced_endsolid]
    last_number_index = max(vertex_keywords.max(initial=-4), normal_keywords.max(initial=-4)) + 3
    if not len(end_keywords) or last_number_index >= end_keywords[-1]:
        raise FileFormatError("is truncated: it does not end with endsolid")

    corner_counts = np.diff(np.searchsorted(vertex_keywords, normal_keywords), append=len(vertex_keywords))
    tokens[normal_keywords].check_tokens_valid(corner_counts == 3, "a facet does not have three vertices")
    if len(vertex_keywords) != 3 * len(normal_keywords):
        raise tokens[vertex_keywords].build_error(0, "a vertex precedes the first 'facet normal'")
    return tokens.gather_rows(vertex_keywords + 1, 3), tokens.gather_rows(normal_keywords + 1, 3)


def _compute_triangle_normals(corners: np.ndarray) -> np.ndarray:
    return normalize_rows(compute_area_vectors(corners))


class StlFile(ShapeFile):
    """An STL mesh. Vertices are not merged, so triangle i has vertices 3 i, 3 i + 1 and 3 i + 2."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self._data = data
        self._binary_facets: np.ndarray | None = None
        facet_count = int.from_bytes(data[_TITLE_BYTES:_HEADER_BYTES], "little")
        trailing_byte_count = len(data) - _HEADER_BYTES - facet_count * _FACET_DTYPE.itemsize
        # A binary file may also start with "solid", so the size is tested first.
        if 0 <= trailing_byte_count < _FACET_DTYPE.itemsize:
            check_count(3 * facet_count, MAX_VERTICES, "vertices")
            self._binary_facets = np.frombuffer(data, _FACET_DTYPE, facet_count, _HEADER_BYTES)
            self.vertices = self._binary_facets["corners"].astype(np.float64).reshape(-1, 3)
        elif _is_text_stl(data):
            self._position_tokens, self._normal_tokens = _find_number_tokens(data)
            self.vertices = self._position_tokens.parse_floats()
        else:
            raise FileFormatError(
                f"is truncated or is not STL: it is not text STL, and its {len(data):,} bytes "
                f"do not match the {facet_count:,} triangles that a binary header would declare"
            )
        check_coordinates(self.vertices)
        self.faces = np.arange(len(self.vertices), dtype=np.int32).reshape(-1, 3)

    @property
    def _has_colors(self) -> bool:
        """Whether a binary file has a color for each facet, or a default color in its title."""
        if self._binary_facets is None:
            return False
        return b"COLOR=" in self._data[:_TITLE_BYTES] or bool(self._binary_facets["attribute"].any())

    def to_polygon_mesh(self) -> PolygonMesh:
        return PolygonMesh(
            self.vertices,
            Polygons.from_triangles(self.faces),
            omitted_features=["face colors"] if self._has_colors else [],
        )

    def _recompute_normals(self, rest_normals: np.ndarray, posed: np.ndarray) -> np.ndarray:
        """Return the facet normals (F, 3) for the vertices `posed` (3 F, 3).

        A facet keeps its row of `rest_normals` if that is zero, or if the facet is unmoved or degenerate.
        """
        normals = _compute_triangle_normals(posed.reshape(-1, 3, 3))
        is_moved = (posed != self.vertices).reshape(-1, 9).any(axis=1)
        is_replaced = is_moved & rest_normals.any(axis=1) & normals.any(axis=1)
        return np.where(is_replaced[:, None], normals, rest_normals)

    def _rewrite_text(self, posed: np.ndarray) -> Iterable[ByteChunk]:
        rest_normals = self._normal_tokens.parse_floats()
        resolution = compute_position_resolution(posed)
        position_edit = build_number_edit(self._position_tokens, self.vertices, posed, resolution)
        normals = self._recompute_normals(rest_normals, posed)
        normal_edit = build_number_edit(self._normal_tokens, rest_normals, normals, DIRECTION_RESOLUTION)
        return apply_edits(self._data, [position_edit, normal_edit])

    def rewrite_geometry(
        self, posed: np.ndarray, jacobians: JacobianFunction, writer: OutputWriter
    ) -> Iterable[ByteChunk]:
        if self._binary_facets is None:
            return self._rewrite_text(posed)
        if not is_representable(posed, np.float32):
            writer.record_data_loss("face colors", self._has_colors)
            return encode_stl(PolygonMesh(posed, Polygons.from_triangles(self.faces)), writer)
        facets = self._binary_facets.copy()
        facets["normal"] = self._recompute_normals(facets["normal"], posed)
        facets["corners"] = posed.reshape(-1, 3, 3)
        return [self._data[:_HEADER_BYTES], facets, self._data[_HEADER_BYTES + facets.nbytes :]]


def encode_stl(mesh: PolygonMesh, writer: OutputWriter) -> Iterator[ByteChunk]:
    """Yield the content of a new STL file for `mesh`, and record the omitted features in `writer`.

    The file is binary, unless the float32 rounding error exceeds the tolerance of `is_representable`.
    """
    writer.record_data_loss("texture coordinates", mesh.uvs is not None)
    writer.record_data_loss("vertex colors", mesh.vertex_colors is not None)
    writer.record_data_loss("polygons (they are triangulated)", not mesh.polygons.has_only_triangles)
    has_shared_vertices = len(mesh.polygons.corners) != len(mesh.vertices)
    writer.record_data_loss("shared vertices (they are duplicated for each triangle)", has_shared_vertices)
    faces = mesh.polygons.triangulate_faces(mesh.vertices)
    corner_chunks = (mesh.vertices.take(chunk, 0) for chunk in iterate_chunks(faces))

    if is_representable(mesh.vertices, np.float32):
        yield b"binary STL".ljust(_TITLE_BYTES) + len(faces).to_bytes(4, "little")
        for corners in corner_chunks:
            facets = np.zeros(len(corners), _FACET_DTYPE)
            facets["normal"] = _compute_triangle_normals(corners)
            facets["corners"] = corners
            yield facets
        return

    writer.notes.append("The STL is written as text, because the float32 of binary STL would lose precision.")
    vertex_format = b"vertex " + b" ".join([ROUND_TRIP_FORMAT] * 3) + b"\n"
    facet_format = b"facet normal %e %e %e\nouter loop\n" + vertex_format * 3 + b"endloop\nendfacet\n"
    yield b"solid shape\n"
    for corners in corner_chunks:
        yield from format_rows(facet_format, _compute_triangle_normals(corners), corners.reshape(-1, 9))
    yield b"endsolid shape\n"
