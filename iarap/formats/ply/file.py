"""Read, rewrite and encode Stanford PLY files, as text or in either byte order."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from iarap.formats.attributes import JacobianFunction, deform_normals, quantize_colors
from iarap.formats.errors import FileFormatError
from iarap.formats.output_writer import OutputWriter
from iarap.formats.ply.layout import FLOAT_TYPE_CODES, PlyLayout, PlyProperty
from iarap.formats.ply.splats import SH_C0, compute_opacity_mask, deform_splats, find_splat_properties
from iarap.formats.polygon_mesh import (
    Material,
    MaterialAssignment,
    MeshAttribute,
    PolygonMesh,
    Polygons,
    ShapeFile,
    triangulate_strip,
)
from iarap.formats.text.edits import (
    DIRECTION_RESOLUTION,
    ROUND_TRIP_FORMAT,
    ROW_CHUNK_SIZE,
    ByteChunk,
    ByteRangeEdit,
    apply_edits,
    build_number_edit,
    compute_position_resolution,
    format_ragged_rows,
    format_rows,
    is_float32_sufficient,
    is_representable,
)
from iarap.formats.text.tokenizer import TokenSpans
from iarap.geometry.mesh.core import EMPTY_FACES

# Alternative property names, in order of preference. New files use the first.
_NORMAL_NAMES = ("nx ny nz", "normal_x normal_y normal_z")
_COLOR_NAMES = ("red green blue alpha", "red green blue", "r g b", "diffuse_red diffuse_green diffuse_blue")
_UV_NAMES = ("s t", "u v", "texture_u texture_v", "texture_s texture_t")
_CORNER_LIST_NAMES = ("vertex_indices", "vertex_index")

_MAX_COLOR_VALUES = {"B": 255, "H": 65535}  # by type code; the range of other types is inferred
_OUTPUT_DTYPES = {"float": "<f4", "double": "<f8", "uchar": "u1"}
_MAX_UCHAR_CORNERS = 127  # a face's texcoord list is twice as long, and its length must fit in a uchar
_COLOR_COMMENT = re.compile(rb"(?:comment|obj_info)[ \t]+\w*(?:colou?r|rgba?)[ \t:=]+[\d#]", re.IGNORECASE)
_TEXTURE_COMMENT = re.compile(rb"comment[ \t]+TextureFile[ \t]+([^\r\n]*[^\s])", re.IGNORECASE)


class _PropertyUpdate(NamedTuple):
    properties: list[PlyProperty]  # k scalar properties of one element
    values: np.ndarray  # (N, k)
    resolution: float  # the coarsest acceptable spacing of the values in a text file


class _VertexColumn(NamedTuple):
    name: str
    type_name: str
    values: np.ndarray  # (V,)


class PlyFile(ShapeFile):
    """A PLY mesh, point cloud or set of Gaussian splats."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self._layout = PlyLayout(data)
        self._vertex_element = self._layout.get_element("vertex")
        self._face_element = self._layout.get_element("face")
        self._position_properties = self._vertex_element.find_properties("x y z")
        self._splat_properties = find_splat_properties(self._vertex_element)
        if not self._position_properties:
            raise FileFormatError("has no vertex element with x, y and z")
        self._set_vertices(self._layout.read_scalar_properties(self._position_properties))
        self._polygons = self._read_polygons()
        self.faces = self._polygons.triangulate_faces(self.vertices)

    def _read_polygons(self) -> Polygons:
        layout = self._layout
        if self._face_element.count:
            corner_lists = self._face_element.find_properties(*_CORNER_LIST_NAMES, is_list=True)
            if not corner_lists:
                raise FileFormatError("its faces have no vertex_indices list")
            [corner_list] = corner_lists
            return Polygons(layout.read_list_property(corner_list, np.int32), corner_list.list_lengths)
        strip_lists = layout.get_element("tristrips").find_properties(*_CORNER_LIST_NAMES, is_list=True)
        if not strip_lists:
            return Polygons.from_triangles(EMPTY_FACES)
        [strip_list] = strip_lists
        strip_ends = np.cumsum(strip_list.list_lengths)
        joined_strips = np.insert(layout.read_list_property(strip_list, np.int32), strip_ends, -1)
        return Polygons.from_triangles(triangulate_strip(joined_strips))

    def _compute_splat_visibility(self) -> np.ndarray | None:
        """Return a mask (V,) of the visible splats, or None if the file has no splat opacities."""
        opacity_properties = self._vertex_element.find_properties("opacity")
        if not (self._splat_properties and opacity_properties):
            return None
        return compute_opacity_mask(self._layout.read_scalar_properties(opacity_properties)[:, 0])

    @property
    def visible_vertices(self) -> np.ndarray:
        is_visible = self._compute_splat_visibility()
        return self.vertices if is_visible is None else self.vertices[is_visible]

    @property
    def point_colors(self) -> np.ndarray | None:
        dc_properties = self._vertex_element.find_properties("f_dc_0 f_dc_1 f_dc_2")
        if not (self._splat_properties and dc_properties):
            return super().point_colors
        colors = 0.5 + SH_C0 * self._layout.read_scalar_properties(dc_properties)
        is_visible = self._compute_splat_visibility()
        alphas = np.ones(len(colors)) if is_visible is None else is_visible
        return quantize_colors(np.c_[colors, alphas], max_value=1)

    def _find_corner_uv_property(self) -> PlyProperty | None:
        """Return the faces' texcoord list, if it has two values for each corner."""
        found = self._face_element.find_properties("texcoord", is_list=True)
        if not (found and self._face_element.count):
            return None
        [uv_list] = found
        return uv_list if np.array_equal(uv_list.list_lengths, 2 * self._polygons.corner_counts) else None

    def _list_omitted_features(self, converted_properties: list[PlyProperty]) -> list[str]:
        layout = self._layout
        features = [
            f"{element.name} {name}"
            for element in layout.elements
            if element.count
            for name, prop in element.properties.items()
            if name not in _CORNER_LIST_NAMES and not any(prop is other for other in converted_properties)
        ]
        if _COLOR_COMMENT.search(layout.data, 0, layout.body_start):
            features.append("colors in comments")
        return features

    def _build_material_assignment(self, index_properties: list[PlyProperty]) -> MaterialAssignment | None:
        """Create a material for each texture in the header, indexed by texnumber in `index_properties`."""
        layout = self._layout
        names = [os.fsdecode(name) for name in _TEXTURE_COMMENT.findall(layout.data, 0, layout.body_start)]
        if not names:
            return None
        if index_properties:
            material_indices = layout.read_scalar_properties(index_properties)[:, 0].astype(int)
        else:
            material_indices = np.zeros(len(self._polygons), int)
        materials = {
            index: Material(Path(name).stem, textures={"base_color": name})
            for index, name in enumerate(names)
        }
        return MaterialAssignment(material_indices, lambda _writer: materials)

    def to_polygon_mesh(self) -> PolygonMesh:
        layout = self._layout
        normal_properties = self._vertex_element.find_properties(*_NORMAL_NAMES)
        color_properties = self._vertex_element.find_properties(*_COLOR_NAMES)
        uv_properties = self._vertex_element.find_properties(*_UV_NAMES)
        texture_properties = (
            self._face_element.find_properties("texnumber") if self._face_element.count else []
        )
        converted_properties = [
            *self._position_properties,
            *normal_properties,
            *color_properties,
            *uv_properties,
            *texture_properties,
        ]

        uvs = None
        if corner_uv_property := self._find_corner_uv_property():
            corner_uvs = layout.read_list_property(corner_uv_property, np.float64).reshape(-1, 2)
            uvs = MeshAttribute(corner_uvs, np.arange(len(corner_uvs)))
            converted_properties.append(corner_uv_property)
        elif uv_properties:
            uvs = MeshAttribute(layout.read_scalar_properties(uv_properties))

        colors = None
        if color_properties:
            max_value = _MAX_COLOR_VALUES.get(color_properties[0].type_code)
            colors = quantize_colors(layout.read_scalar_properties(color_properties), max_value)

        normals = None
        if normal_properties:
            normals = MeshAttribute(layout.read_scalar_properties(normal_properties))
        return PolygonMesh(
            self.vertices,
            self._polygons,
            normals=normals,
            uvs=uvs,
            vertex_colors=colors,
            omitted_features=self._list_omitted_features(converted_properties),
            materials=self._build_material_assignment(texture_properties),
        )

    def _deform_face_normals(self, properties: list[PlyProperty], jacobians: JacobianFunction) -> np.ndarray:
        """Return the face normals (P, 3) in `properties`, transformed by the Jacobian at each centroid."""
        polygons = self._polygons
        normals = self._layout.read_scalar_properties(properties)
        has_corners = polygons.corner_counts > 0
        corner_sums = np.add.reduceat(self.vertices[polygons.corners], polygons.offsets[has_corners])
        centroids = corner_sums / polygons.corner_counts[has_corners, None]
        normals[has_corners] = deform_normals(normals[has_corners], centroids, jacobians)
        return normals

    def _compute_updates(self, posed: np.ndarray, jacobians: JacobianFunction) -> Iterator[_PropertyUpdate]:
        """Yield an update for each group of properties that `posed` (V, 3) or `jacobians` changes."""
        yield _PropertyUpdate(self._position_properties, posed, compute_position_resolution(posed))
        if properties := self._vertex_element.find_properties(*_NORMAL_NAMES):
            normals = self._layout.read_scalar_properties(properties)
            if normals.any():  # splat files have all-zero normals
                normals = deform_normals(normals, self.vertices, jacobians)
                yield _PropertyUpdate(properties, normals, DIRECTION_RESOLUTION)
        if self._splat_properties:
            groups = deform_splats(self._layout, self._splat_properties, self.vertices, jacobians)
            for properties, values in groups:
                yield _PropertyUpdate(properties, values, DIRECTION_RESOLUTION)
        properties = self._face_element.find_properties(*_NORMAL_NAMES)
        if properties and self._face_element.count:
            normals = self._deform_face_normals(properties, jacobians)
            yield _PropertyUpdate(properties, normals, DIRECTION_RESOLUTION)

    def _is_float64_required(self, update: _PropertyUpdate) -> bool:
        """Return whether `update` changes values that their declared types cannot store accurately."""
        type_codes = {prop.type_code for prop in update.properties}
        is_accurate = type_codes <= FLOAT_TYPE_CODES
        if is_accurate and update.properties is self._position_properties:
            is_accurate = all(is_representable(update.values, np.dtype(code)) for code in type_codes)
        if is_accurate:
            return False
        return not np.array_equal(update.values, self._layout.read_scalar_properties(update.properties))

    def _build_texture_edits(self, writer: OutputWriter) -> Iterator[ByteRangeEdit]:
        """Queue the header's textures in `writer`, and yield edits that reference the copies."""
        for comment in _TEXTURE_COMMENT.finditer(self._layout.data, 0, self._layout.body_start):
            name = writer.copy_referenced_file(os.fsdecode(comment[1]))
            yield ByteRangeEdit.from_text(*comment.span(1), os.fsencode(name))

    def _build_text_edit(self, update: _PropertyUpdate, tokens: TokenSpans) -> ByteRangeEdit:
        old_values = self._layout.read_scalar_properties(update.properties)
        return build_number_edit(tokens, old_values, update.values, update.resolution)

    def _build_widening_edits(self, update: _PropertyUpdate) -> Iterator[ByteRangeEdit]:
        """Yield edits that replace the binary values of the properties of `update` by doubles."""
        layout = self._layout
        for prop, column in zip(update.properties, update.values.T, strict=True):
            starts = prop.get_offset_array() + layout.body_start
            ends = starts + layout.get_storage_dtype(prop.type_code).itemsize
            yield ByteRangeEdit(starts, ends, column.astype(layout.get_storage_dtype("d")), None)

    def _overwrite_values(self, update: _PropertyUpdate, body: np.ndarray) -> None:
        """Store `update`, in the declared types, in `body`, which is a writable copy of the binary body."""
        view = self._layout.get_strided_view(update.properties, body)
        if view is not None:
            view[:] = update.values
            return
        for prop, column in zip(update.properties, update.values.T, strict=True):
            self._layout.get_unaligned_view(prop.type_code, body)[prop.byte_offsets] = column

    def _compute_editable_length(self) -> int:
        """Return the length of the prefix of a binary file that contains every value to overwrite."""
        end_offset = self._vertex_element.end_offset
        if self._face_element.find_properties(*_NORMAL_NAMES):
            end_offset = max(end_offset, self._face_element.end_offset)
        return self._layout.body_start + end_offset

    def rewrite_geometry(
        self, posed: np.ndarray, jacobians: JacobianFunction, writer: OutputWriter
    ) -> Iterable[ByteChunk]:
        layout = self._layout
        edits = list(self._build_texture_edits(writer))
        updates = list(self._compute_updates(posed, jacobians))
        data = np.frombuffer(layout.data, np.uint8)
        # Binary values that keep their type are overwritten in a copy. All other changes are edits.
        prefix = data if layout.tokens is not None else data[: self._compute_editable_length()].copy()
        for update in updates:
            requires_doubles = self._is_float64_required(update)
            if requires_doubles:
                edits += [ByteRangeEdit.from_text(*prop.type_span, b"double") for prop in update.properties]
                names = ", ".join(prop.name for prop in update.properties)
                writer.notes.append(f"{names} are written as doubles: the input's type would lose precision.")
            if layout.tokens is not None:
                tokens = layout.tokens[layout.get_token_indices(update.properties)]
                edits.append(self._build_text_edit(update, tokens))
            elif requires_doubles:
                edits += self._build_widening_edits(update)
            else:
                self._overwrite_values(update, prefix[layout.body_start :])
        return chain(apply_edits(prefix.data, edits), [data[len(prefix) :]])


def _list_vertex_columns(
    mesh: PolygonMesh, vertex_uvs: np.ndarray | None, writer: OutputWriter
) -> list[_VertexColumn]:
    position_type = "float" if is_float32_sufficient(mesh.vertices) else "double"
    tables = [
        ("x y z", position_type, mesh.vertices),
        (_NORMAL_NAMES[0], "float", mesh.get_vertex_normals(writer)),
        (_UV_NAMES[0], "float", vertex_uvs),
        (_COLOR_NAMES[0], "uchar", mesh.vertex_colors if mesh.face_colors is None else None),
    ]
    return [
        _VertexColumn(name, type_name, values)
        for names, type_name, table in tables
        if table is not None
        for name, values in zip(names.split(), table.T, strict=False)  # colors may have no alpha
    ]


def _declare_face_element(mesh: PolygonMesh, max_corner_count: int, has_corner_uvs: bool) -> list[str]:
    """Return the header lines for the polygons of `mesh`."""
    if not len(mesh.polygons):
        return []
    length_type = "int" if max_corner_count > _MAX_UCHAR_CORNERS else "uchar"
    lines = [f"element face {len(mesh.polygons)}", f"property list {length_type} int vertex_indices"]
    if has_corner_uvs:
        lines.append(f"property list {length_type} float texcoord")
    if mesh.face_colors is not None:
        lines += [f"property uchar {name}" for name in _COLOR_NAMES[0].split()]
    return lines


def _pack_records(fields: list[tuple[np.ndarray, str]]) -> Iterator[ByteChunk]:
    """Yield binary records that interleave `fields`: pairs of values (N,) or (N, k) and their dtype."""
    record_count = len(fields[0][0])
    for start in range(0, record_count, ROW_CHUNK_SIZE):
        rows = slice(start, start + ROW_CHUNK_SIZE)
        blocks = [np.ascontiguousarray(values[rows], dtype) for values, dtype in fields]
        yield np.hstack([block.reshape(len(block), -1).view(np.uint8) for block in blocks])


def _pack_faces(mesh: PolygonMesh, corner_count: int, corner_uvs: np.ndarray | None) -> Iterator[ByteChunk]:
    """Return the binary face records of `mesh`, whose polygons all have `corner_count` corners."""
    polygons = mesh.polygons
    fields = [(polygons.corner_counts, "u1"), (polygons.corners.reshape(len(polygons), corner_count), "<i4")]
    if corner_uvs is not None:
        fields.append((2 * polygons.corner_counts, "u1"))
        fields.append((corner_uvs.reshape(len(polygons), 2 * corner_count), "<f4"))
    if mesh.face_colors is not None:
        fields.append((mesh.face_colors, "u1"))
    return _pack_records(fields)


def _format_faces(polygons: Polygons, corner_uvs: np.ndarray | None) -> Iterator[bytes]:
    """Return the text face records of `polygons`, with a texcoord list unless `corner_uvs` (C, 2) is None."""
    values = polygons.corners
    if corner_uvs is not None:
        # Each polygon's indices are inserted before its UVs, which makes three values for each corner.
        insert_positions = np.repeat(2 * polygons.offsets, polygons.corner_counts)
        values = np.insert(corner_uvs.ravel(), insert_positions, values).reshape(-1, 3)

    def build_row_format(corner_count: int) -> bytes:
        row_format = b"%d" % corner_count + b" %d" * corner_count
        if corner_uvs is not None:
            row_format += b" %d" % (2 * corner_count) + b" %.9g" * (2 * corner_count)
        return row_format + b"\n"

    return format_ragged_rows(build_row_format, polygons.corner_counts, values)


def encode_ply(mesh: PolygonMesh, writer: OutputWriter) -> Iterator[ByteChunk]:
    """Yield the content of a new PLY file for `mesh`, and record the omitted features in `writer`.

    Coordinates are doubles if floats would lose precision. The file is binary, unless the corner counts
    vary or exceed `_MAX_UCHAR_CORNERS`, which some readers accept only as text.
    """
    vertex_uvs = mesh.uvs.to_vertex_values(mesh) if mesh.uvs else None
    corner_uvs = mesh.uvs.values[mesh.uvs.corner_indices] if mesh.uvs and vertex_uvs is None else None
    corner_counts = mesh.polygons.corner_counts
    max_corner_count = int(corner_counts.max(initial=0))
    is_text = max_corner_count > _MAX_UCHAR_CORNERS or bool((corner_counts != max_corner_count).any())
    columns = _list_vertex_columns(mesh, vertex_uvs, writer)
    header = [
        "ply",
        f"format {'ascii' if is_text else 'binary_little_endian'} 1.0",
        f"element vertex {len(mesh.vertices)}",
        *(f"property {column.type_name} {column.name}" for column in columns),
        *_declare_face_element(mesh, max_corner_count, corner_uvs is not None),
        "end_header\n",
    ]
    yield "\n".join(header).encode()

    if is_text:
        formats = [ROUND_TRIP_FORMAT if column.type_name == "double" else b"%.9g" for column in columns]
        yield from format_rows(b" ".join(formats) + b"\n", *(column.values for column in columns))
        yield from _format_faces(mesh.polygons, corner_uvs)
    else:
        yield from _pack_records([(column.values, _OUTPUT_DTYPES[column.type_name]) for column in columns])
        yield from _pack_faces(mesh, max_corner_count, corner_uvs)
