"""The interface that meshes, point clouds and fields share as inputs of a job."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import igl
import numpy as np

from iarap.errors import InputError
from iarap.formats.polygon_mesh import ShapeFile
from iarap.formats.weights import list_model_paths
from iarap.geometry.arrays import Array, compute_norms, subsample_rows
from iarap.geometry.bounds import Normalization, compute_bounds_diagonal, pad_bounds
from iarap.geometry.mesh.core import (
    Armature,
    Mesh,
    compute_face_areas,
    compute_surface_bounds,
    remove_unreferenced_vertices,
    sample_surface,
)
from iarap.geometry.mesh.decimation import compute_decimation_indices
from iarap.geometry.mesh.regions import find_faces_near_bounds
from iarap.geometry.mesh.topology import find_first_coincident_points, mask_boundary_vertices

if TYPE_CHECKING:
    from iarap.shapes.solids import RepairedSolid
    from iarap.shapes.types import DiscreteShape

PROXY_FACE_COUNT = 100_000
NORMALIZATION_SAMPLE_COUNT = 4096
MAX_SEARCHED_FACES = 100_000  # sampled to bound the distance to the closest point


class Shape(ABC):
    """A shape in input coordinates, with the derived data that jobs need, each computed on first use.

    Attributes:
        name: The prefix of error messages, which is the path if there is one.
        path: The file that the shape was read from.
        file: The parsed mesh or point file, which is rewritten with the posed vertices.
    """

    file: ShapeFile | None = None

    def __init__(self, name: str, path: Path | None = None) -> None:
        self.name = name
        self.path = path

    @property
    @abstractmethod
    def mesh(self) -> Mesh:
        """The surface on which handles are selected and a pose is solved and measured."""

    @property
    @abstractmethod
    def fingerprint(self) -> list[Array]:
        """The arrays that are hashed to identify the shape. For a file, they are equal on all machines."""

    @property
    @abstractmethod
    def solid(self) -> RepairedSolid:
        """The interior of the shape. Raises InputError if the shape encloses no volume."""

    @abstractmethod
    def to_discrete_shape(self, resolution: int) -> DiscreteShape:
        """Return the shape as a mesh or a point cloud. A field is extracted at `resolution`."""

    @property
    def vertex_count(self) -> int:
        return len(self.mesh.vertices)

    @property
    def groups(self) -> Mapping[str, Array]:
        """The face indices of each named part."""
        return {}

    @property
    def armature(self) -> Armature | None:
        """The skeleton and skin weights of the input file."""
        return None

    @property
    def deformation_bounds(self) -> Array | None:
        """The box (2, 3) outside which nothing moves, or None if the whole shape is posed."""
        return None

    @property
    def paths(self) -> list[Path]:
        """The input files, which an output must not overwrite."""
        return list_model_paths(self.path) if self.path else []

    @cached_property
    def bounds(self) -> Array:
        """The bounding box (2, 3) of the surface."""
        return compute_surface_bounds(self.mesh)

    @property
    def diagonal(self) -> float:
        """The diagonal of the bounding box."""
        return compute_bounds_diagonal(self.bounds)

    @cached_property
    def welded_indices(self) -> Array:
        """For each vertex (V,), the first vertex at the same position along a seam.

        Only boundary vertices are welded, so closed components that touch stay separate.
        """
        indices = np.arange(len(self.mesh.vertices), dtype=np.int32)
        is_boundary = mask_boundary_vertices(self.mesh)
        first_rows = find_first_coincident_points(self.mesh.vertices[is_boundary])
        indices[is_boundary] = indices[is_boundary][first_rows]
        return indices

    @cached_property
    def proxy_indices_and_faces(self) -> tuple[Array, Array]:
        """The indices of the proxy's vertices among those of `mesh`, and the proxy's faces."""
        indices, faces = compute_decimation_indices(self.mesh, PROXY_FACE_COUNT)
        if not (len(faces) and compute_face_areas(Mesh(self.mesh.vertices[indices], faces)).any()):
            raise InputError(f"{self.name}: its faces have no area. Give a mesh with non-degenerate faces.")
        return indices, faces

    @cached_property
    def _decimated_mesh(self) -> Mesh:
        indices, faces = self.proxy_indices_and_faces
        return Mesh(self.mesh.vertices[indices], faces)

    @cached_property
    def normalization(self) -> Normalization:
        """The map from input coordinates to the normalized coordinates of networks and images."""
        mesh = self._decimated_mesh
        samples = sample_surface(mesh, NORMALIZATION_SAMPLE_COUNT, np.random.default_rng(0))[0]
        return Normalization.from_samples(samples, compute_surface_bounds(mesh))

    @cached_property
    def proxy(self) -> Mesh:
        """A decimated mesh in normalized coordinates, for sampling and rendering."""
        return self._decimated_mesh.transform_vertices(self.normalization.normalize_points)

    def require_surface(self) -> None:
        """Raise InputError unless the shape has a surface with a positive area."""
        _ = self.proxy_indices_and_faces

    def extract_group(self, name: str) -> Mesh:
        """Return the mesh of the face group `name`, or an empty mesh if that group does not exist."""
        faces = self.mesh.faces[self.groups.get(name, [])]
        return remove_unreferenced_vertices(Mesh(self.mesh.vertices, faces))[0]

    def find_closest_point(self, point: Array) -> tuple[int, Array]:
        """Return the index of the face that is closest to `point` (3,), and the closest point (3,) on it."""
        corners = self.mesh.vertices[subsample_rows(self.mesh.faces, MAX_SEARCHED_FACES)[:, 0]]
        max_distance = 1.001 * compute_norms(corners - point).min()
        candidates = find_faces_near_bounds(self.mesh, pad_bounds(point, max_distance))
        local_mesh = remove_unreferenced_vertices(Mesh(self.mesh.vertices, self.mesh.faces[candidates]))[0]
        _, face_indices, offsets = igl.point_mesh_squared_distance(
            np.zeros((1, 3)), local_mesh.vertices - point, local_mesh.faces
        )
        return int(candidates[face_indices[0]]), offsets[0] + point
