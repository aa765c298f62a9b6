"""Read, rewrite and encode XYZ point clouds. `iarap.formats.text.points` defines their grammar."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from iarap.formats.attributes import JacobianFunction, deform_normals, quantize_colors
from iarap.formats.output_writer import OutputWriter
from iarap.formats.polygon_mesh import MeshAttribute, PolygonMesh, Polygons, ShapeFile
from iarap.formats.text.edits import ROUND_TRIP_FORMAT, ByteChunk, apply_edits, build_number_edit, format_rows
from iarap.formats.text.points import PointTable, find_normal_columns
from iarap.formats.text.tokenizer import is_number
from iarap.geometry.mesh.core import EMPTY_FACES

_MAX_SAMPLE_ROWS = 1000  # for inferring the meaning of unnamed columns
_UNIT_LENGTH_TOLERANCE = 0.02
_MIN_UNIT_LENGTH_FRACTION = 0.9  # of the nonzero rows, for three columns to be normals


def _is_normal_sample(rows: np.ndarray) -> bool:
    """Return whether over `_MIN_UNIT_LENGTH_FRACTION` of the nonzero `rows` (N, 3) have unit length."""
    lengths = np.linalg.norm(rows, axis=1)
    unit_count = (np.abs(lengths - 1) < _UNIT_LENGTH_TOLERANCE).sum()
    return bool(unit_count > _MIN_UNIT_LENGTH_FRACTION * (lengths > 0).sum())


def _is_color_sample(rows: np.ndarray) -> bool:
    """Return whether `rows` (N, 3) contain only NaN and integers in [0, 255], with a maximum above 1."""
    values = rows[~np.isnan(rows)]
    return bool(np.isin(values, range(256)).all() and values.max(initial=0) > 1)


class XyzFile(ShapeFile):
    """An XYZ point cloud. Rewriting it preserves all columns other than positions and normals."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self._table = table = PointTable(data)
        if table.column_count < 3:
            raise table.build_column_count_error(3)
        self._position_columns = table.select_position_columns()
        self._set_vertices(table.parse_columns(self._position_columns, allow_missing=True))
        self._color_columns = table.find_columns("r g b", "red green blue")
        named_normal_columns = find_normal_columns(table.column_names)
        self._normal_columns = named_normal_columns or self._infer_columns(_is_normal_sample)
        self._color_columns = self._color_columns or self._infer_columns(_is_color_sample)
        self._normals = None
        if self._normal_columns:
            self._normals = table.parse_columns(self._normal_columns, allow_missing=True)

    def _infer_columns(self, predicate: Callable[[np.ndarray], bool]) -> list[int] | None:
        """Return three column indices whose sample (N, 3) satisfies `predicate`, or None.

        Columns 3 to 5 are tested first, and then the last three columns.
        """
        column_count = self._table.column_count
        if column_count < 6:
            return None
        assigned_columns = {*self._position_columns, *(self._color_columns or ())}
        row_step = len(self.vertices) // _MAX_SAMPLE_ROWS + 1
        for start in (3, column_count - 3):
            columns = [start, start + 1, start + 2]
            if not assigned_columns.isdisjoint(columns):
                continue
            sample = self._table.cells[::row_step, columns].ravel()
            is_numeric = all(is_number(sample.get_text(index)) for index in range(len(sample)))
            if is_numeric and predicate(sample.parse_floats().reshape(-1, 3)):
                return columns
        return None

    def to_polygon_mesh(self) -> PolygonMesh:
        colors = None
        if self._color_columns:
            colors = quantize_colors(self._table.parse_columns(self._color_columns, allow_missing=True))
        used_columns = [*self._position_columns, *(self._color_columns or ()), *(self._normal_columns or ())]
        return PolygonMesh(
            self.vertices,
            Polygons.from_triangles(EMPTY_FACES),
            normals=None if self._normals is None else MeshAttribute(self._normals),
            vertex_colors=colors,
            omitted_features=["extra columns"] if self._table.column_count > len(used_columns) else [],
        )

    def rewrite_geometry(
        self, posed: np.ndarray, jacobians: JacobianFunction, writer: OutputWriter
    ) -> Iterable[ByteChunk]:
        cells = self._table.cells
        edits = [build_number_edit(cells[:, self._position_columns], self.vertices, posed, resolution=0)]
        if self._normals is not None:
            normals = deform_normals(self._normals, self.vertices, jacobians)
            normal_cells = cells[:, self._normal_columns]
            edits.append(build_number_edit(normal_cells, self._normals, normals, resolution=0))
        elif self._table.column_count >= 6 and not (self._table.column_names or self._color_columns):
            writer.notes.append(
                "Columns after the third are unchanged. If three are normals, name them nx ny nz in a header."
            )
        return apply_edits(cells.data, edits)


def encode_xyz(mesh: PolygonMesh, writer: OutputWriter) -> Iterable[ByteChunk]:
    """Return the content of a new XYZ file with the positions of `mesh`, followed by any vertex normals.

    All other data in `mesh` is recorded in `writer` as omitted.
    """
    writer.record_data_loss("faces", len(mesh.polygons) > 0)
    writer.record_data_loss("texture coordinates", mesh.uvs is not None)
    writer.record_data_loss("vertex colors", mesh.vertex_colors is not None)
    normals = mesh.get_vertex_normals(writer)
    tables = [mesh.vertices] if normals is None else [mesh.vertices, normals]
    row_format = b" ".join([ROUND_TRIP_FORMAT] * 3 * len(tables)) + b"\n"
    return format_rows(row_format, *tables)
