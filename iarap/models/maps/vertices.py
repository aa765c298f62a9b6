"""A map that is defined by a mesh's posed vertices, so that classical solvers are evaluated like networks."""

from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.queries import TriangleTree
from iarap.models.maps.base import Map


def _build_triangle_bases(corners: Tensor) -> Tensor:
    """Return bases (N, 3, 3) for triangles with `corners` (N, 3, 3): two edges and the normal, as columns."""
    first_edges, second_edges = (corners[:, 1:] - corners[:, :1]).unbind(1)
    normals = normalize(torch.linalg.cross(first_edges, second_edges), dim=1, eps=1e-30)
    return torch.stack([first_edges, second_edges, normals], 2)


class VertexMap(Map, kind="vertex_map"):
    """Moves each point by the affine transform of its closest triangle. No triangle may be degenerate."""

    rest: Tensor  # (V, 3) the vertices at rest
    posed: Tensor  # (V, 3) the posed vertices
    faces: Tensor  # (F, 3)

    def __init__(self, vertex_count: int, face_count: int) -> None:
        super().__init__()
        self.register_buffer("rest", torch.empty(vertex_count, 3, dtype=torch.float64))
        self.register_buffer("posed", torch.empty(vertex_count, 3, dtype=torch.float64))
        self.register_buffer("faces", torch.empty(face_count, 3, dtype=torch.int64))

    @classmethod
    def of(cls, rest: Mesh, posed: Array) -> Self:
        """Create the map from the vertices of the mesh `rest` to the positions `posed` (V, 3)."""
        vertex_map = cls(len(rest.vertices), len(rest.faces))
        arrays = {"rest": rest.vertices, "posed": posed, "faces": rest.faces}
        vertex_map.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        return vertex_map

    @cached_property
    def _triangle_tree(self) -> TriangleTree:
        return TriangleTree(Mesh(self.rest.cpu().numpy(), self.faces.cpu().numpy()))

    def forward(self, points: Tensor) -> Tensor:
        queries = points.double().contiguous()
        _, face_indices, _ = self._triangle_tree.find_closest_points(queries.detach().cpu().numpy())
        closest_faces = self.faces[torch.from_numpy(face_indices)]
        rest_corners = self.rest[closest_faces]
        posed_corners = self.posed[closest_faces]
        coordinates = torch.linalg.solve(_build_triangle_bases(rest_corners), queries - rest_corners[:, 0])
        posed_offsets = (_build_triangle_bases(posed_corners) @ coordinates[..., None])[..., 0]
        return (posed_corners[:, 0] + posed_offsets).to(points.dtype)
