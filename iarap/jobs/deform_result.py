"""The result of a deform job: the posed shape with its metrics, defects and preview."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from iarap.errors import DivergedError, InputError, Remedy
from iarap.formats.atomic import check_path_writable
from iarap.formats.grids import check_grid_output, is_grid_path, write_grid
from iarap.formats.output_writer import WriteResult
from iarap.formats.shape_io import check_shape_output, write_mesh
from iarap.formats.weights import check_model_storable, is_weights_path, write_weights
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import compute_bounds, compute_bounds_diagonal
from iarap.geometry.mesh.core import Mesh, compute_surface_bounds
from iarap.handles.constraints import Constraint
from iarap.jobs.animation import Animation
from iarap.metrics.defects import (
    DEFECT_KINDS,
    Defect,
    Location,
    describe_unmet_handle,
    find_defects,
    select_proxy_faces,
)
from iarap.metrics.distortion import compute_field_errors, measure_pose
from iarap.metrics.handle_errors import compute_handle_residuals
from iarap.models.fields.base import Field
from iarap.models.fields.deformed import DeformedField, compute_padded_bounds
from iarap.models.maps.deformation import Deformation
from iarap.rendering.previews import Preview
from iarap.results import Result
from iarap.shapes.base import Shape
from iarap.shapes.types import DiscreteShape, FieldShape, MeshShape
from iarap.solvers.problem import Solution

MARKERS_PER_HANDLE = 250  # the points of each handle that the preview draws
MIN_ANNOTATED_STRETCH = 1.005  # the stretch factor above which the preview annotates the maximum
# A pose has diverged if its diagonal is this many times that of the rest shape together with its targets.
MAX_DIAGONAL_RATIO = 20


def check_posed_output(shape: Shape, is_invertible: bool, path: Path, input_paths: list[Path]) -> None:
    """Raise InputError if a pose of `shape` cannot be saved to `path`.

    Args:
        shape: The input shape. Its files must not be overwritten.
        is_invertible: Whether the map has an inverse, which a deformed field needs.
        path: The output file.
        input_paths: Other files that must not be overwritten.
    """
    protected_paths = [*shape.paths, *input_paths]
    check_path_writable(path, protected_paths)
    if not (is_weights_path(path) or is_grid_path(path)):
        check_shape_output(shape.file, path)
    elif not isinstance(shape, FieldShape):
        raise InputError(f"{path}: a posed mesh is not a field. Use a mesh suffix, or run `iarap fit` first.")
    elif not is_invertible:
        raise InputError(
            f"{path}: a deformed field needs an invertible map.",
            Remedy("Use model=invertible, or a mesh suffix.", setting="model"),
        )
    elif is_grid_path(path):
        check_grid_output(path, protected_paths)
    else:
        check_model_storable(shape.field)


@dataclass(kw_only=True, repr=False)
class DeformationResult(Result):
    """A posed shape, in input coordinates.

    Attributes:
        map: The deformation from rest to the pose.
        field: The deformed field, if the input is a field and `map` is invertible.
        shape: The input shape.
        mapped_vertices: (V, 3) The posed vertices of `shape.mesh`.
        resolution: The grid resolution at which the mesh of a field is extracted.
        locations: The locations of the maximum stretch and of any defects, by caption.
        defects: One defect for each line of `warning`.
        bones: The solver's skeleton as segments (N, 2, 3), at rest and posed. Empty if it has none.
        animation: The animation, if frames or a clip were requested.
    """

    map: Deformation
    field: Field | None
    shape: Shape
    mapped_vertices: Array
    resolution: int
    locations: dict[str, Location]
    defects: list[Defect]
    bones: Sequence[Array] = ()
    animation: Animation | None = None

    @cached_property
    def rest_shape(self) -> DiscreteShape:
        """The mesh or points that are written, at rest."""
        return self.shape.to_discrete_shape(self.resolution)

    @cached_property
    def posed_geometry(self) -> Mesh:
        """The posed geometry of `rest_shape`."""
        if isinstance(self.shape, MeshShape):
            return Mesh(self.mapped_vertices, self.shape.mesh.faces)
        return self.rest_shape.geometry.transform_vertices(self.map.apply_to)

    @cached_property
    def _output_mesh(self) -> Mesh:
        """The zero level set of `field` if set, otherwise `posed_geometry` with missing points restored."""
        if self.field:
            return self.field.extract(self.resolution)
        if self.shape.file:
            return self.posed_geometry.transform_vertices(self.shape.file.restore_missing_points)
        return self.posed_geometry

    @property
    def vertices(self) -> Array:
        """The posed vertices (V, 3). The mesh of a field is extracted on first use."""
        return self._output_mesh.vertices

    @property
    def faces(self) -> Array:
        """The triangles (F, 3) of `vertices`. For a point cloud, F is 0."""
        return self._output_mesh.faces

    @cached_property
    def mesh(self) -> Any:
        """The pose as a `trimesh.Trimesh` or `PointCloud`. An input of either class is copied and posed."""
        import trimesh

        if isinstance(self.shape, DiscreteShape) and self.shape.trimesh is not None:
            mesh = self.shape.trimesh.copy()
            mesh.vertices = self.vertices
            return mesh
        if not len(self.faces):
            return trimesh.PointCloud(self.vertices)
        return trimesh.Trimesh(self.vertices, self.faces, process=False)

    def save(self, path: str | os.PathLike[str]) -> WriteResult:
        """Write the posed shape or the deformed field to `path`, in the format that its suffix selects."""
        path = Path(path)
        check_posed_output(self.shape, self.map.invertible, path, [])
        if self.field and is_weights_path(path):
            write_weights(self.field, path)
            note = "The deformed field has the posed zero set, but is no longer an exact distance."
            return WriteResult([path], [note])
        if self.field and is_grid_path(path):
            return write_grid(self.field, path, self.resolution)
        if isinstance(self.shape, FieldShape):
            return write_mesh(self.vertices, self.faces, path)
        return self.rest_shape.write_posed_file(self.posed_geometry.vertices, self.map.jacobians, path)


def _check_divergence(shape: Shape, constraints: list[Constraint], mapped_vertices: Array) -> None:
    """Raise DivergedError if `mapped_vertices` (V, 3) are not finite, or their diagonal is too large.

    The limit is `MAX_DIAGONAL_RATIO` times the diagonal of `shape` and the targets of `constraints`.
    """
    target_bounds = [compute_bounds(constraint.targets) for constraint in constraints]
    reference_diagonal = compute_bounds_diagonal(compute_bounds(np.vstack([shape.bounds, *target_bounds])))
    posed_diagonal = compute_bounds_diagonal(compute_surface_bounds(Mesh(mapped_vertices, shape.mesh.faces)))
    if not (posed_diagonal < MAX_DIAGONAL_RATIO * reference_diagonal and np.isfinite(mapped_vertices).all()):
        raise DivergedError


def _collect_locations(
    max_stretch: float, stretch_location: Location, defects: list[Defect]
) -> dict[str, Location]:
    """Return the preview's annotations by caption: `stretch_location` and the locations of `defects`."""
    locations = {}
    if max_stretch > MIN_ANNOTATED_STRETCH:
        locations[f"stretched {max_stretch:.2f} times"] = stretch_location
    for defect in defects:
        # These two kinds lie at the maximum stretch, which is already annotated.
        if defect.locations and defect.kind not in ("torn", "overstretched"):
            locations[defect.kind] = defect.locations[0]
    return locations


def build_deformation_result(
    shape: Shape,
    constraints: list[Constraint],
    solution: Solution,
    resolution: int,
    device: torch.device | str = "cpu",
    subdivision_count: int = 0,
) -> DeformationResult:
    """Compute the metrics and the defects of the pose in `solution`.

    Args:
        shape: The shape that was posed.
        constraints: Its handles.
        solution: The output of the solver.
        resolution: The grid resolution at which the mesh of a field is extracted.
        device: The device on which the map is evaluated.
        subdivision_count: The number of subdivisions that produced `shape` from the user's mesh.

    Raises:
        DivergedError: If the pose is not finite, or its diagonal exceeds the limit of `_check_divergence`.
    """
    deformation = solution.deformation.eval().requires_grad_(False).to(device)
    if shape.deformation_bounds is not None:
        deformation = deformation.restrict_scope(shape.deformation_bounds)
    mapped_vertices = (
        deformation.apply_to(shape.mesh.vertices) if solution.mapped is None else solution.mapped
    )
    _check_divergence(shape, constraints, mapped_vertices)

    with ThreadPoolExecutor(1) as executor:
        measurement = executor.submit(measure_pose, shape.mesh, mapped_vertices)
        residuals = compute_handle_residuals(shape, constraints, deformation, mapped_vertices)
    distortion, stretch = measurement.result()
    worst_residual = max(residuals, key=lambda residual: residual.distance / residual.tolerance)
    handle_errors = np.hstack([residual.errors for residual in residuals])
    defects = find_defects(shape, constraints, mapped_vertices, stretch, solution.articulation)
    if worst_residual.is_unmet:
        defects.insert(0, describe_unmet_handle(worst_residual, deformation.invertible, subdivision_count))
    stretched_face = shape.mesh.faces[stretch.max_stretch_face]
    stretch_location = Location.from_vertices(shape, mapped_vertices, stretched_face)

    metrics = distortion | {
        "stretch_max": stretch.max_stretch,
        "stretch_at": stretch_location.round_rest_position(shape.diagonal),
        "handle_mean": float(handle_errors.mean()),
        "handle_max": float(handle_errors.max()),
        "worst_handle": worst_residual.name,
        "unmet": worst_residual.is_unmet,
        **{kind: any(defect.kind == kind for defect in defects) for kind in DEFECT_KINDS},
        "warning": "\n".join(defect.format_message(shape.diagonal) for defect in defects) or None,
        "diagonal": shape.diagonal,
        "vertices": shape.vertex_count,
    }
    field = None
    if isinstance(shape, FieldShape) and deformation.invertible:
        posed_bounds = compute_padded_bounds(mapped_vertices)
        field = DeformedField(shape.field.to(deformation.device), deformation, posed_bounds)
        metrics |= compute_field_errors(shape.mesh, field)
    return DeformationResult(
        metrics=metrics,
        map=deformation,
        field=field,
        shape=shape,
        mapped_vertices=mapped_vertices,
        resolution=resolution,
        locations=_collect_locations(stretch.max_stretch, stretch_location, defects),
        defects=defects,
        bones=solution.articulation.compute_bone_segments() if solution.articulation else (),
    )


def build_result_preview(result: DeformationResult, constraints: list[Constraint]) -> Preview:
    """Return the preview of `result`: its proxy mesh and samples of `constraints`, all normalized."""
    shape = result.shape
    normalize_points = shape.normalization.normalize_points
    proxy_indices = shape.proxy_indices_and_faces[0]
    marker_pairs = [constraint.subsample_pairs(MARKERS_PER_HANDLE) for constraint in constraints]
    marker_sources = np.vstack([sources for sources, _ in marker_pairs])
    marker_targets = np.vstack([targets for _, targets in marker_pairs])
    annotations = [
        (caption, normalize_points(location.posed_position)) for caption, location in result.locations.items()
    ]
    return Preview(
        shape.proxy.vertices,
        normalize_points(result.mapped_vertices[proxy_indices]),
        select_proxy_faces(shape, result.mapped_vertices, result.metrics["stretch_max"]),
        normalize_points(marker_sources),
        normalize_points(marker_targets),
        annotations,
        bones=[normalize_points(segments) for segments in result.bones],
    )
