"""The distortion of a pose: the paper's four errors (Eq. 10 to 12), strain, and the extremes of stretch."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from iarap.geometry.arrays import CHUNK_SIZE, Array, iterate_chunks, subsample_rows
from iarap.geometry.bounds import compute_bounds_diagonal
from iarap.geometry.mesh.core import Mesh, compute_face_areas, compute_surface_bounds, estimate_edge_length
from iarap.geometry.mesh.mass_properties import compute_signed_volume
from iarap.geometry.mesh.topology import is_closed, iterate_unique_edges
from iarap.models.fields.base import MAX_RESOLUTION, MIN_RESOLUTION, Field

SHORT_EDGE_RATIO = 0.25  # of the typical edge length; the strain of a shorter edge is relative to this length
SLIVER_AREA_RATIO = 0.005  # of a face's area to the square of its longest edge; below it, a face is a sliver
TORN_EDGE_STRETCH = 3.0  # a face is torn if an edge grows by a larger factor
CRUSHED_AREA_RATIO = 0.2  # a face is crushed if it keeps a smaller fraction of its area
STRAIN_THRESHOLD = 0.05  # a face is strained if an edge has a larger relative change of length
MIN_VOLUME_AREA_RATIO = 1e-6  # at unit diagonal; a closed mesh with a lower ratio is a two-sided sheet
SPACING_SAMPLE_COUNT = 2000  # the number of faces from which the spacing of marching cubes is recovered


class StretchStatistics(NamedTuple):
    """The maximum stretch, the minimum area ratio, and the torn, crushed and strained areas of a pose."""

    max_stretch: float  # the largest ratio of an edge's posed length to its rest length
    max_stretch_face: int
    min_area_ratio: float  # the smallest ratio of a face's posed area to its rest area
    min_area_ratio_face: int
    torn_area: float  # in the pose
    crushed_area: float  # at rest
    strained_area: float  # at rest


class _TriangleMeasures(NamedTuple):
    """The signed volumes, areas, corner angles and edge lengths of F triangles."""

    volumes: Tensor  # (F,) signed, of the tetrahedra that join the triangles to the origin
    areas: Tensor  # (F,)
    angles: Tensor  # (3, F) in radians
    edge_lengths: Tensor  # (3, F)


def _compute_float64_sum(values: Tensor) -> float:
    return float(values.sum(dtype=torch.float64))


class _FaceSums(NamedTuple):
    """Sums over the faces of one chunk."""

    rest_volume: float
    rest_area: float
    posed_volume: float
    posed_area: float
    angle_change: float

    @classmethod
    def from_measures(cls, rest: _TriangleMeasures, posed: _TriangleMeasures) -> Self:
        return cls(
            rest_volume=_compute_float64_sum(rest.volumes),
            rest_area=_compute_float64_sum(rest.areas),
            posed_volume=_compute_float64_sum(posed.volumes),
            posed_area=_compute_float64_sum(posed.areas),
            angle_change=_compute_float64_sum((posed.angles - rest.angles).abs()),
        )


class _EdgeSums(NamedTuple):
    """Sums over the edges of one chunk, and their largest rest length."""

    length_change: float
    rest_length: float
    edge_count: int
    max_rest_length: float

    @classmethod
    def from_lengths(cls, rest_lengths: Tensor, posed_lengths: Tensor) -> Self:
        return cls(
            length_change=_compute_float64_sum((posed_lengths - rest_lengths).abs()),
            rest_length=_compute_float64_sum(rest_lengths),
            edge_count=rest_lengths.numel(),
            max_rest_length=float(rest_lengths.max()),
        )


def _compute_dot_products(first: Tensor, second: Tensor) -> Tensor:
    """Return the dot products (...) of the vectors `first` and `second` (3, ...)."""
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


def _measure_triangles(corners: Tensor) -> _TriangleMeasures:
    """Measure the triangles with `corners` (3, 3, F), indexed by coordinate, corner and face."""
    edges = (corners.roll(-1, 1) - corners).float()
    x, y, z = edges
    normals = torch.stack([y[0] * z[1] - z[0] * y[1], z[0] * x[1] - x[0] * z[1], x[0] * y[1] - y[0] * x[1]])
    double_areas = _compute_dot_products(normals, normals).sqrt()
    corner_dots = -_compute_dot_products(edges, edges.roll(1, 1))
    return _TriangleMeasures(
        volumes=_compute_dot_products(normals, corners[:, 0]) / 6,
        areas=double_areas / 2,
        angles=torch.atan2(double_areas.expand(3, -1).contiguous(), corner_dots),
        edge_lengths=_compute_dot_products(edges, edges).sqrt(),
    )


def _measure_edges(endpoints: Tensor) -> Tensor:
    """Return the lengths (E,) of edges from their `endpoints` (3, 2, E), with the coordinate first."""
    vectors = endpoints[:, 1] - endpoints[:, 0]
    return _compute_dot_products(vectors, vectors).sqrt()


def _compute_stretch_statistics(
    rest: _TriangleMeasures, posed: _TriangleMeasures, typical_length: float, first_face_index: int
) -> StretchStatistics:
    """Return the statistics of a chunk of faces, which are numbered from `first_face_index`.

    Slivers and edges much shorter than `typical_length` do not determine the extremes, because rounding alone
    changes their areas and lengths by large factors.
    """
    rest_lengths = rest.edge_lengths.numpy()
    rest_areas = rest.areas.numpy()
    posed_areas = posed.areas.numpy()
    reference_lengths = np.maximum(rest_lengths, SHORT_EDGE_RATIO * typical_length)
    strains = (posed.edge_lengths.numpy() - rest_lengths) / reference_lengths
    max_strains = strains.max(0)
    is_strained = np.abs(strains).max(0) > STRAIN_THRESHOLD
    is_well_shaped = rest_areas > SLIVER_AREA_RATIO * reference_lengths.max(0) ** 2
    area_ratios = np.divide(posed_areas, rest_areas, out=np.ones_like(max_strains), where=is_well_shaped)
    return StretchStatistics(
        max_stretch=1 + float(max_strains.max()),
        max_stretch_face=first_face_index + int(max_strains.argmax()),
        min_area_ratio=float(area_ratios.min()),
        min_area_ratio_face=first_face_index + int(area_ratios.argmin()),
        torn_area=float(posed_areas[1 + max_strains > TORN_EDGE_STRETCH].sum()),
        crushed_area=float(rest_areas[area_ratios < CRUSHED_AREA_RATIO].sum()),
        strained_area=float(rest_areas[is_strained].sum()),
    )


def _merge_stretch_statistics(chunks: Sequence[StretchStatistics]) -> StretchStatistics:
    most_stretched = max(chunks, key=lambda chunk: chunk.max_stretch)
    most_compressed = min(chunks, key=lambda chunk: chunk.min_area_ratio)
    return StretchStatistics(
        max_stretch=most_stretched.max_stretch,
        max_stretch_face=most_stretched.max_stretch_face,
        min_area_ratio=most_compressed.min_area_ratio,
        min_area_ratio_face=most_compressed.min_area_ratio_face,
        torn_area=sum(chunk.torn_area for chunk in chunks),
        crushed_area=sum(chunk.crushed_area for chunk in chunks),
        strained_area=sum(chunk.strained_area for chunk in chunks),
    )


def _compute_errors(
    face_sums: Sequence[_FaceSums], edge_sums: Sequence[_EdgeSums], corner_count: int, is_closed_mesh: bool
) -> dict[str, float | None]:
    """Combine `face_sums` and `edge_sums` of all chunks into the errors of `compute_distortion`."""
    total = _FaceSums(*(sum(column) for column in zip(*face_sums, strict=True)))
    length_change = sum(chunk.length_change for chunk in edge_sums)
    rest_length = sum(chunk.rest_length for chunk in edge_sums)
    edge_count = sum(chunk.edge_count for chunk in edge_sums)
    max_rest_length = max(chunk.max_rest_length for chunk in edge_sums)
    has_volume = is_closed_mesh and abs(total.rest_volume) > MIN_VOLUME_AREA_RATIO * total.rest_area
    return {
        "volume": 100 * abs(total.posed_volume / total.rest_volume - 1) if has_volume else None,
        "area": 100 * abs(total.posed_area / total.rest_area - 1),
        "edge": 100 * length_change / edge_count / max_rest_length,
        "angle": math.degrees(total.angle_change / corner_count),
        "strain": 100 * length_change / rest_length,
    }


def measure_pose(rest: Mesh, posed: Array) -> tuple[dict[str, float | None], StretchStatistics]:
    """Return `compute_distortion(rest, posed)` and the stretch statistics, from one pass over the faces.

    The areas in the statistics are those of the mesh scaled to a unit diagonal.
    """
    diagonal = compute_bounds_diagonal(compute_surface_bounds(rest))
    typical_length = estimate_edge_length(rest) / diagonal or 1.0
    origin_index = rest.faces[0, 0]
    is_closed_mesh = is_closed(rest)

    def gather_corners(vertices: Array, indices: Array) -> Tensor:
        """Return the positions (3, K, N) of `indices` (N, K), relative to one vertex and the diagonal."""
        corners = torch.from_numpy(vertices.take(indices.T, 0)).permute(2, 0, 1).contiguous().double()
        return corners.sub_(torch.tensor(vertices[origin_index])[:, None, None]).div_(diagonal)

    face_sums = []
    edge_sums = []
    statistics = []
    for chunk_index, faces in enumerate(iterate_chunks(rest.faces)):
        rest_measures = _measure_triangles(gather_corners(rest.vertices, faces))
        posed_measures = _measure_triangles(gather_corners(posed, faces))
        face_sums.append(_FaceSums.from_measures(rest_measures, posed_measures))
        statistics.append(
            _compute_stretch_statistics(
                rest_measures, posed_measures, typical_length, chunk_index * CHUNK_SIZE
            )
        )
        if is_closed_mesh:  # each edge has two half-edges, so means over half-edges equal means over edges
            edge_sums.append(_EdgeSums.from_lengths(rest_measures.edge_lengths, posed_measures.edge_lengths))
    if not is_closed_mesh:
        for edges in filter(len, iterate_unique_edges(rest.faces)):
            rest_lengths = _measure_edges(gather_corners(rest.vertices, edges))
            posed_lengths = _measure_edges(gather_corners(posed, edges))
            edge_sums.append(_EdgeSums.from_lengths(rest_lengths, posed_lengths))
    errors = _compute_errors(face_sums, edge_sums, rest.faces.size, is_closed_mesh)
    return errors, _merge_stretch_statistics(statistics)


def compute_distortion(rest: Mesh, posed: Array) -> dict[str, float | None]:
    """Measure the `posed` vertices (V, 3) against the `rest` mesh, by the paper's errors and by strain.

    Returns:
        A dictionary with these keys. `angle` is in degrees, and the others are in percent.

        - `volume`, `area`: the relative changes (Eq. 10). `volume` is None if `rest` encloses no volume.
        - `edge`: the mean change of edge length, relative to the longest edge (Eq. 11).
        - `angle`: the mean change of the corner angles (Eq. 12).
        - `strain`: the mean change of edge length, relative to the mean edge length.
    """
    return measure_pose(rest, posed)[0]


def compute_field_errors(rest: Mesh, deformed: Field) -> dict[str, float | None]:
    """Return the volume and area errors (Eq. 10) of a deformed field in percent, as in the paper's Table 2.

    `rest` is the marching cubes mesh of the original field, and `deformed` is extracted at the same spacing.
    Both errors are None if the zero set leaves its bounds, where the two meshes would be clipped differently.
    """
    if not is_closed(rest):
        return {"field_volume": None, "field_area": None}
    triangles = rest.vertices[subsample_rows(rest.faces, SPACING_SAMPLE_COUNT)]
    spacing = np.ptp(triangles, axis=1).max()  # each triangle lies within one cell
    resolution = round(np.ptp(deformed.bounds(), axis=0).max() / spacing) + 1
    posed = deformed.extract(int(np.clip(resolution, MIN_RESOLUTION, MAX_RESOLUTION)))
    volume_ratio = compute_signed_volume(posed) / compute_signed_volume(rest)
    area_ratio = float(compute_face_areas(posed).sum() / compute_face_areas(rest).sum())
    return {"field_volume": 100 * abs(volume_ratio - 1), "field_area": 100 * abs(area_ratio - 1)}
