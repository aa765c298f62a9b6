"""Read, rewrite and encode Wavefront OBJ files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from iarap.formats.attributes import JacobianFunction, deform_indexed_normals, deform_normals, quantize_colors
from iarap.formats.mtl import copy_material_libraries, read_materials
from iarap.formats.output_writer import OutputWriter
from iarap.formats.polygon_mesh import (
    MaterialAssignment,
    MeshAttribute,
    PolygonMesh,
    Polygons,
    ShapeFile,
    concatenate_ranges,
)
from iarap.formats.text.edits import (
    DIRECTION_RESOLUTION,
    ByteChunk,
    ByteRangeEdit,
    apply_edits,
    build_number_edit,
    compute_position_resolution,
    format_ragged_rows,
    format_rows,
    infer_number_format,
    select_coordinate_format,
)
from iarap.formats.text.tokenizer import (
    COMMENT_PATTERN,
    TokenizedLines,
    TokenSpans,
    detect_newline,
    tokenize_lines,
)
from iarap.runtime.parallel import map_items_on_threads

# A backslash continues a line, unless a new statement follows it, as after a Windows directory path.
_COMMENT_OR_CONTINUATION = re.compile(
    COMMENT_PATTERN.pattern + rb"|\\[ \t]*(?>\r\n|\r|\n)(?![ \t]*(?:v[nt]?|f)\s)"
)
# ZBrush lists each vertex's mask, red, green and blue in hexadecimal.
_POLYPAINT_COMMENT = re.compile(rb"#MRGB[ \t]+((?:[0-9a-fA-F]{8})+)(?!\S)")
# The color comments of other exporters are detected only to report their loss.
_COLOR_COMMENT = re.compile(
    rb"#[ \t]*(?:m?rgba?|vc|(?:v|f|vertex|face)?[ _]?colou?rs?)[ \t:=]+[\da-f.]+\s", re.IGNORECASE
)
_SLASH = ord("/")
_COLORED_VERTEX_TOKEN_COUNT = 7  # v x y z r g b
_FACE_CHUNK_SIZE = 1 << 16


class ObjFile(ShapeFile):
    """An OBJ mesh or point cloud, with the byte ranges of its positions and normals."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self._data = data
        ignored_pattern = _COMMENT_OR_CONTINUATION if b"\\" in data else COMMENT_PATTERN
        lines = tokenize_lines(data, separators=b"/", ignore=ignored_pattern)
        keywords = lines.first_tokens
        is_statement = ~_is_after_slash(keywords)  # some exporters write // comments
        masks = [keywords.match_keyword(keyword) & is_statement for keyword in (b"v", b"vt", b"vn", b"f")]
        vertex_lines, uv_lines, normal_lines, face_lines = (lines[mask] for mask in masks)
        self._other_keywords = keywords[is_statement & ~np.logical_or.reduce(masks)]

        self._position_tokens = vertex_lines.select_columns(1, 3)
        self._normal_tokens = normal_lines.select_columns(1, 3)
        self._set_vertices(self._position_tokens.parse_floats())
        self._normals = self._normal_tokens.parse_floats()
        has_color = vertex_lines.token_counts >= _COLORED_VERTEX_TOKEN_COUNT
        self._color_tokens = vertex_lines.select_columns(4, 3) if has_color.all() else None
        self._has_any_color = bool(has_color.any())
        uv_dimension = 2 if (uv_lines.token_counts >= 3).all() else 1
        self._uv_tokens = uv_lines.select_columns(1, uv_dimension)

        self._read_faces(face_lines, [vertex_lines, uv_lines, normal_lines])
        ends_in_face = len(face_lines) and face_lines.start_indices[-1] == lines.start_indices[-1]
        if ends_in_face and not data[-1:].isspace() and self._polygons.corner_counts[-1] < 3:
            raise face_lines[-1:].first_tokens.build_error(0, "the file is truncated within a face")
        self.faces = self._polygons.triangulate_faces(self.vertices)

    def _read_faces(self, face_lines: TokenizedLines, record_lines: list[TokenizedLines]) -> None:
        """Parse `face_lines` in parallel. `record_lines` are the v, vt and vn lines that they index."""
        self._face_offsets = face_lines.first_tokens.starts
        chunk_starts = range(0, len(face_lines) + 1, _FACE_CHUNK_SIZE)  # at least one, for a point cloud
        chunks = [face_lines[start : start + _FACE_CHUNK_SIZE] for start in chunk_starts]
        record_offsets = [lines.first_tokens.starts for lines in record_lines]
        results = map_items_on_threads(partial(_parse_faces, record_offsets=record_offsets), chunks)
        corner_counts, vertex_indices, uv_indices, normal_indices, starts, ends = map(
            np.concatenate, zip(*results, strict=True)
        )
        self._polygons = Polygons(vertex_indices, corner_counts)
        self._uv_indices = uv_indices
        self._normal_indices = normal_indices
        self._normal_index_tokens = TokenSpans(self._data, starts, ends)

    def _find_statements(self, *keywords: bytes) -> TokenSpans:
        """Return the first token of each statement that has one of `keywords`, other than v, vt, vn or f."""
        masks = [self._other_keywords.match_keyword(keyword) for keyword in keywords]
        return self._other_keywords[np.logical_or.reduce(masks)]

    @cached_property
    def groups(self) -> Mapping[str, np.ndarray]:
        statements = self._find_statements(b"g", b"o")
        triangle_offsets = np.concatenate([[0], np.cumsum(self._polygons.count_triangles())])
        next_faces = np.searchsorted(self._face_offsets, statements.starts)
        boundaries = [*triangle_offsets[next_faces], len(self.faces)]
        ranges = defaultdict(list)
        object_names: set[str] = set()
        group_names: set[str] = set()
        is_group_within_object = False
        for index in range(len(statements)):
            # A # may start a comment or be part of the name, so both readings select the faces.
            arguments = statements.get_rest_of_line(index).decode(errors="replace").strip()
            name = re.split(r"(?:^|\s)#", arguments)[0].strip()
            triangle_count = boundaries[index + 1] - boundaries[index]
            if statements.get_text(index).lower() == b"g":
                group_names = {arguments, name, *name.split()}
                is_group_within_object = bool(object_names) and triangle_count > 0
            else:
                object_names = {arguments, name}
                if is_group_within_object:
                    group_names = set()
            if triangle_count > 0:
                for part_name in sorted((object_names | group_names) - {""}):
                    ranges[part_name].append((boundaries[index], triangle_count))
        return {name: concatenate_ranges(*np.array(pairs).T) for name, pairs in ranges.items()}

    @property
    def _has_implicit_normal_indices(self) -> bool:
        """Whether normal i belongs to vertex i although no face references it, as in a point cloud."""
        return not len(self._normal_index_tokens) and len(self._normals) == len(self.vertices)

    def _build_normal_attribute(self) -> MeshAttribute | None:
        if self._has_implicit_normal_indices:
            return MeshAttribute(self._normals)
        if 0 < len(self._normal_index_tokens) == len(self._polygons.corners):
            return MeshAttribute(self._normals, self._normal_indices)
        return None

    def _parse_uv_attribute(self) -> MeshAttribute | None:
        if not (len(self._uv_tokens) and (self._uv_indices >= 0).any()):
            return None
        uvs = self._uv_tokens.parse_floats()
        # Corners without a vt have index -1, which the modulo maps to an appended row of zeros.
        extra_row_count = int((self._uv_indices < 0).any())
        uvs = np.pad(uvs, ((0, extra_row_count), (0, 2 - uvs.shape[1])))
        return MeshAttribute(uvs, self._uv_indices % len(uvs))

    def _parse_polypaint_colors(self) -> np.ndarray | None:
        """Return the uint8 colors (V, 3) in ZBrush's comments, or None unless every vertex has one."""
        hex_digits = b"".join(_POLYPAINT_COMMENT.findall(self._data)).decode()
        channels = np.frombuffer(bytes.fromhex(hex_digits), np.uint8)
        return channels.reshape(-1, 4)[:, 1:] if len(channels) == 4 * len(self.vertices) else None

    def _build_material_assignment(self) -> MaterialAssignment | None:
        usemtl_statements = self._find_statements(b"usemtl")
        used_names = [arguments.strip() for arguments in _list_arguments(usemtl_statements)]
        mtllib_arguments = _list_arguments(self._find_statements(b"mtllib"))
        if not (used_names or mtllib_arguments):
            return None
        index_by_name = {name: index for index, name in enumerate(dict.fromkeys(used_names))}
        # Faces before the first usemtl have material -1.
        statement_materials = np.array([-1, *(index_by_name[name] for name in used_names)])
        face_materials = statement_materials[np.searchsorted(usemtl_statements.starts, self._face_offsets)]
        read = partial(read_materials, list(dict.fromkeys(mtllib_arguments)), list(index_by_name))
        return MaterialAssignment(face_materials, read)

    def to_polygon_mesh(self) -> PolygonMesh:
        normals = self._build_normal_attribute()
        uvs = self._parse_uv_attribute()
        if self._color_tokens:
            colors = quantize_colors(self._color_tokens.parse_floats())
        else:
            colors = self._parse_polypaint_colors()
        uses_polypaint = colors is not None and not self._color_tokens
        is_omitted = {
            "groups": len(self._find_statements(b"g", b"o")),
            "lines, points and curves": len(self._find_statements(b"l", b"p", b"curv", b"surf")),
            "normals that only some faces have": len(self._normal_index_tokens) and not normals,
            "colors in comments": not uses_polypaint and _COLOR_COMMENT.search(self._data),
            "colors on vc lines": len(self._find_statements(b"vc")),
            "colors that only some vertices have": self._has_any_color and colors is None,
        }
        return PolygonMesh(
            self.vertices,
            self._polygons,
            normals=normals,
            uvs=uvs,
            vertex_colors=colors,
            omitted_features=[feature for feature in is_omitted if is_omitted[feature]],
            materials=self._build_material_assignment(),
        )

    def rewrite_geometry(
        self, posed: np.ndarray, jacobians: JacobianFunction, writer: OutputWriter
    ) -> Iterable[ByteChunk]:
        resolution = compute_position_resolution(posed)
        edits = [build_number_edit(self._position_tokens, self.vertices, posed, resolution)]
        edits += self._build_library_edits(writer)
        edits += self._build_normal_edits(jacobians)
        return apply_edits(self._data, edits)

    def _build_library_edits(self, writer: OutputWriter) -> Iterator[ByteRangeEdit]:
        """Queue the material libraries in `writer`, and yield an edit for each `mtllib` that changes."""
        statements = self._find_statements(b"mtllib")
        new_arguments: dict[bytes, bytes] = {}
        for index, start in enumerate(statements.ends.tolist()):
            arguments = statements.get_rest_of_line(index)
            if arguments not in new_arguments:
                new_arguments[arguments] = copy_material_libraries(arguments, writer)
            if new_arguments[arguments] != arguments:
                yield ByteRangeEdit.from_text(start, start + len(arguments), new_arguments[arguments])

    def _build_normal_edits(self, jacobians: JacobianFunction) -> Iterator[ByteRangeEdit]:
        """Yield the edits that transform the `vn` records by `jacobians`.

        A normal that its vertices transform differently is duplicated on the lines that follow it, and the
        normal indices of the faces are renumbered.
        """
        tokens = self._normal_tokens
        if self._has_implicit_normal_indices:
            normals = deform_normals(self._normals, self.vertices, jacobians)
            yield build_number_edit(tokens, self._normals, normals, DIRECTION_RESOLUTION)
        if not len(self._normal_index_tokens):
            return
        has_normal = self._normal_indices >= 0
        normals, source_indices, normal_indices = deform_indexed_normals(
            self._normals,
            self._normal_indices[has_normal],
            self._polygons.corners[has_normal],
            self.vertices,
            jacobians,
        )
        original_count = len(self._normals)
        yield build_number_edit(tokens, self._normals, normals[:original_count], DIRECTION_RESOLUTION)
        if not len(source_indices):
            return

        duplicates = normals[original_count:]
        insert_offsets = tokens.ends[source_indices, 2]
        number_format = b" " + infer_number_format(tokens.ravel(), duplicates, DIRECTION_RESOLUTION)
        line_format = detect_newline(self._data) + b"vn" + number_format * 3
        yield ByteRangeEdit(insert_offsets, insert_offsets, duplicates, line_format)

        line_order = np.argsort(np.concatenate([np.arange(original_count), source_indices]), kind="stable")
        file_indices = np.empty_like(line_order)
        file_indices[line_order] = np.arange(1, len(normals) + 1)
        index_tokens = self._normal_index_tokens
        yield ByteRangeEdit(index_tokens.starts, index_tokens.ends, file_indices[normal_indices], b"%d")


def _list_arguments(statements: TokenSpans) -> list[bytes]:
    return [statements.get_rest_of_line(index) for index in range(len(statements))]


def _is_after_slash(tokens: TokenSpans) -> np.ndarray:
    """Return a mask (N,) of the `tokens` that follow a slash, directly or after one space."""
    previous_bytes = tokens.get_byte_at_offset(-1)
    is_after_space = previous_bytes == ord(" ")
    return (previous_bytes == _SLASH) | (is_after_space & (tokens.get_byte_at_offset(-2) == _SLASH))


def _resolve_indices(
    keyword: str, tokens: TokenSpans, numbers: np.ndarray, mask: np.ndarray, record_offsets: np.ndarray
) -> np.ndarray:
    """Convert the one-based or negative OBJ indices in `numbers` to zero-based ones, and check their range.

    Args:
        keyword: "v", "vt" or "vn", for the error message.
        tokens: (T,) the tokens of face corners.
        numbers: (T,) the integer values of `tokens`.
        mask: (T,) true for the tokens that index `keyword` records.
        record_offsets: The byte offset of each `keyword` record.
    """
    indices = numbers[mask] - 1
    is_relative = indices < -1
    if is_relative.any():
        indices[is_relative] += 1 + np.searchsorted(record_offsets, tokens.starts[mask][is_relative])
    is_valid = (indices >= 0) & (indices < len(record_offsets))
    if not is_valid.all():
        invalid_number = numbers[mask][is_valid.argmin()]
        cause = (
            f"face index {invalid_number} is out of range for the file's "
            f"{len(record_offsets):,} '{keyword}' lines"
        )
        tokens[mask].check_tokens_valid(is_valid, cause)
    return indices


def _parse_faces(lines: TokenizedLines, record_offsets: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Parse the `f` statements in `lines`, whose corners have the forms v, v/vt, v//vn and v/vt/vn.

    Args:
        lines: P `f` lines, with C corners in total.
        record_offsets: The byte offsets of the file's v, vt and vn records.

    Returns:
        Six arrays. First the corner counts (P,). Then the v, vt and vn indices (C,), which are -1 at a corner
        that has none, and empty if the file has no such records. Last, the start and end offsets of the
        tokens that are vn indices.
    """
    token_counts = lines.token_counts - 1
    tokens = lines.tokens[concatenate_ranges(lines.start_indices + 1, token_counts)]
    numbers = tokens.parse_integers()
    is_vertex = tokens.get_byte_at_offset(-1) != _SLASH
    is_uv = ~is_vertex & np.roll(is_vertex, 1) & (tokens.get_byte_at_offset(-2) != _SLASH)
    is_normal = ~is_vertex & ~is_uv
    preceding_corner_counts = np.concatenate([[0], np.cumsum(is_vertex, dtype=np.int32)])
    total_corner_count = preceding_corner_counts[-1]
    line_starts = np.cumsum(token_counts) - token_counts
    has_tokens = token_counts > 0
    lines.first_tokens[has_tokens].check_tokens_valid(
        is_vertex[line_starts[has_tokens]], "a face corner has no vertex index"
    )
    corner_counts = np.diff(preceding_corner_counts[line_starts], append=total_corner_count).astype(np.int32)

    # Exporters write placeholders such as 1/0/0, or 1/1/1 in a file with no vt or vn.
    _, uv_offsets, normal_offsets = record_offsets
    is_uv &= (numbers != 0) & (len(uv_offsets) > 0)
    is_normal &= (numbers != 0) & (len(normal_offsets) > 0)

    index_arrays = []
    masks = {"v": is_vertex, "vt": is_uv, "vn": is_normal}
    for (keyword, mask), offsets in zip(masks.items(), record_offsets, strict=True):
        indices = _resolve_indices(keyword, tokens, numbers, mask, offsets)
        corner_indices = np.full(total_corner_count if len(offsets) else 0, -1, np.int32)
        corner_indices[preceding_corner_counts[1:][mask] - 1] = indices
        if (corner_indices >= 0).sum() != len(indices):
            cause = "a face on or after this line has a corner with too many slashes"
            raise tokens[mask].build_error(0, cause)
        index_arrays.append(corner_indices)
    return corner_counts, *index_arrays, tokens.starts[is_normal], tokens.ends[is_normal]


def _get_corner_format(mesh: PolygonMesh) -> bytes:
    if mesh.normals:
        return b" %d/%d/%d" if mesh.uvs else b" %d//%d"
    return b" %d/%d" if mesh.uvs else b" %d"


def encode_obj(mesh: PolygonMesh, writer: OutputWriter) -> Iterator[ByteChunk]:
    """Yield the content of a new OBJ file for `mesh`, and record the omitted features in `writer`."""
    vertex_format = b"v" + (b" " + select_coordinate_format(mesh.vertices)) * 3
    colors = mesh.vertex_colors
    if colors is None:
        yield from format_rows(vertex_format + b"\n", mesh.vertices)
    else:
        writer.record_data_loss("vertex opacity", bool((colors[:, 3:] < 255).any()))
        yield from format_rows(vertex_format + b" %.6f %.6f %.6f\n", mesh.vertices, colors[:, :3] / 255)

    polygons = mesh.polygons
    index_columns = [polygons.corners]
    for attribute, line_format in ((mesh.uvs, b"vt %.9g %.9g\n"), (mesh.normals, b"vn %.7g %.7g %.7g\n")):
        if attribute:
            yield from format_rows(line_format, attribute.values)
            indices = attribute.corner_indices
            index_columns.append(polygons.corners if indices is None else indices)
    corner_format = _get_corner_format(mesh)
    yield from format_ragged_rows(
        lambda corner_count: b"f" + corner_format * corner_count + b"\n",
        polygons.corner_counts,
        np.column_stack(index_columns) + 1,
    )
