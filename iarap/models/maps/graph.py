"""The map of an embedded deformation graph: a blend of the affine transforms of nodes on a surface."""

from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.queries import TriangleTree
from iarap.models.maps.base import Map, compute_autograd_jacobians
from iarap.settings import Range

BufferLength = Annotated[int, Range(0, 20_000_000)]

# On the surface, the kernel weights sum to more than this. Below it, the far field is blended in.
MIN_SURFACE_KERNEL_SUM = 0.04
PADDING_KERNEL = (1e9, 1e9, 1e9, 1e9)  # its support contains no point; it pads the cells' node lists
MAX_FAR_FIELD_NODES = 768  # the nodes are subsampled to this number for the far field


class _CellLookup(NamedTuple):
    """The search structures and NumPy buffers with which a point's cell is found on the CPU."""

    center_tree: KDTree
    triangle_tree: TriangleTree
    is_ambiguous: Array  # (C,)
    vertex_cells: Array  # (V,)


def _compute_kernel_falloffs(points: Tensor, kernels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the offsets (N, 3, K) from `points` to the kernel centers, and max(1 - d^2 / r^2, 0) (N, K).

    Args:
        points: (N, 3).
        kernels: (N, 4, K) the center and 1 / r^2 of each of a point's K kernels.
    """
    offsets = kernels[:, :3] - points[..., None]
    x, y, z = offsets.unbind(1)
    falloffs = (1 - (x * x).addcmul(y, y).addcmul(z, z) * kernels[:, 3]).clamp(min=0)
    return offsets, falloffs


def _compute_kernel_weights(points: Tensor, kernels: Tensor) -> Tensor:
    """Return the weights max(1 - d^2 / r^2, 0)^3 (N, K) of `kernels` (N, 4, K) at `points` (N, 3)."""
    return _compute_kernel_falloffs(points, kernels)[1].pow(3)


class GraphMap(Map, kind="graph_map"):
    """A blend of per-node affine displacements, weighted by compactly supported kernels.

    The surface is partitioned into cells, and each cell lists the nearby nodes that it is connected to. A
    point blends only the nodes of its cell, so parts that are close in space can move independently. In the
    far field, away from the surface, all nodes blend by inverse distance, and the displacement decays to 0.

    Args:
        nodes: The number J of nodes.
        cells: The number C of cells.
        listed: The number K of nodes in each cell's list.
        corners: The number V of vertices of the mesh that resolves ambiguous cells.
        triangles: The number F of faces of that mesh.
    """

    balls: Tensor  # (J + 1, 4) each node's kernel, as its center and 1 / radius^2; the last is the padding
    centres: Tensor  # (C, 3) the cell centers
    lists: Tensor  # (C, K) each cell's node indices
    contested: Tensor  # (C,) whether a cell is ambiguous: its center can be nearest to another part's points
    corners: Tensor  # (V, 3) the vertices of the surface around the ambiguous cells
    triangles: Tensor  # (F, 3) the faces of that surface
    labels: Tensor  # (V,) the cell index of each vertex
    cell_kernels: Tensor  # (C, 4, K) `balls` gathered by `lists`; not stored

    def __init__(
        self,
        nodes: BufferLength,
        cells: BufferLength,
        listed: Annotated[int, Range(1, 64)],
        corners: BufferLength,
        triangles: BufferLength,
    ) -> None:
        super().__init__()
        # A node displaces a point x by [x, 1] @ its matrix.
        self.matrices = nn.Parameter(torch.zeros(nodes + 1, 4, 3))
        self.register_buffer("balls", torch.zeros(nodes + 1, 4))
        self.register_buffer("centres", torch.zeros(cells, 3))
        self.register_buffer("lists", torch.zeros(cells, listed, dtype=torch.int32))
        self.register_buffer("contested", torch.zeros(cells, dtype=torch.bool))
        self.register_buffer("corners", torch.zeros(corners, 3))
        self.register_buffer("triangles", torch.zeros(triangles, 3, dtype=torch.int32))
        self.register_buffer("labels", torch.zeros(corners, dtype=torch.int32))
        self.register_buffer("cell_kernels", torch.zeros(0), persistent=False)
        self.register_load_state_dict_post_hook(GraphMap._gather_cell_kernels)

    @classmethod
    def from_arrays(cls, **arrays: Array) -> Self:
        """Create a map from `arrays`, which are `matrices` and each stored buffer, by name."""
        cell_count, list_length = arrays["lists"].shape
        graph_map = cls(
            nodes=len(arrays["balls"]) - 1,
            cells=cell_count,
            listed=list_length,
            corners=len(arrays["corners"]),
            triangles=len(arrays["triangles"]),
        )
        graph_map.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        return graph_map

    @classmethod
    def create_identity(cls) -> Self:
        """Create the identity map, as a single node with a kernel radius of 1e6."""
        graph_map = cls(nodes=1, cells=1, listed=1, corners=0, triangles=0)
        kernels = torch.tensor([(0, 0, 0, 1e-12), PADDING_KERNEL])
        graph_map.load_state_dict(graph_map.state_dict() | {"balls": kernels})
        return graph_map

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cell_lookup"}

    def _gather_cell_kernels(self, _incompatible_keys: object) -> None:
        self.cell_kernels = self.balls[self.lists].mT.contiguous()

    @cached_property
    def _cell_lookup(self) -> _CellLookup:
        mesh = Mesh(self.corners.double().cpu().numpy(), self.triangles.long().cpu().numpy())
        return _CellLookup(
            center_tree=KDTree(self.centres.cpu().numpy()),
            triangle_tree=TriangleTree(mesh),
            is_ambiguous=self.contested.cpu().numpy(),
            vertex_cells=self.labels.cpu().numpy(),
        )

    def find_nearest_cells(self, points: Array) -> Array:
        """Return the index (N,) of the surface cell that is nearest to each of `points` (N, 3)."""
        lookup = self._cell_lookup
        points = np.nan_to_num(points.astype(np.float64), posinf=0, neginf=0)
        cells = lookup.center_tree.query(points)[1]
        ambiguous_indices = np.flatnonzero(lookup.is_ambiguous[cells])
        if len(ambiguous_indices):
            closest_vertices = lookup.triangle_tree.find_closest_vertices(points[ambiguous_indices])
            cells[ambiguous_indices] = lookup.vertex_cells[closest_vertices]
        return cells

    def _find_cells(self, points: Tensor) -> Tensor:
        return torch.from_numpy(self.find_nearest_cells(points.detach().cpu().numpy())).to(points.device)

    def _blend_far_field_matrices(self, points: Tensor) -> Tensor:
        """Return the flattened far-field matrices (N, 12) at `points` (N, 3).

        The nodes are weighted by distance^-8. The result decays to zero over about the diagonal of the
        nodes' bounding box.
        """
        stride = 1 + len(self.balls) // MAX_FAR_FIELD_NODES
        kernels = self.balls[:-1:stride]
        matrices = self.matrices[:-1:stride]
        centers = kernels[:, :3]
        inverse_squared_radii = kernels[:, 3]
        squared_size = (centers.amax(0) - centers.amin(0)).square().sum() + 1 / inverse_squared_radii.min()
        squared_distances = torch.cdist(points, centers, compute_mode="donot_use_mm_for_euclid_dist").square()
        squared_distances = (squared_distances + 0.1 / inverse_squared_radii).clamp(min=1e-6 * squared_size)
        weights = (squared_size / squared_distances).pow(4)
        return weights @ matrices.flatten(1) / (weights.sum(1, keepdim=True) + len(kernels))

    def compute_displacements(self, points: Tensor, cells: Tensor) -> Tensor:
        """Return the displacements (N, 3) of `points` (N, 3), which belong to `cells` (N,)."""
        weights = _compute_kernel_weights(points, self.cell_kernels.index_select(0, cells))
        flat_matrices = self.matrices.flatten(1)
        weight_sums = weights.sum(1, keepdim=True)
        node_indices = self.lists.index_select(0, cells)
        matrix_sums = embedding_bag(node_indices, flat_matrices, mode="sum", per_sample_weights=weights)
        far_indices = (weight_sums[:, 0] < MIN_SURFACE_KERNEL_SUM).nonzero()[:, 0]
        if len(far_indices):
            deficits = 1 - weight_sums[far_indices] / MIN_SURFACE_KERNEL_SUM
            far_weights = MIN_SURFACE_KERNEL_SUM * deficits.pow(3)
            far_matrices = self._blend_far_field_matrices(points[far_indices])
            matrix_sums = matrix_sums.index_add(0, far_indices, far_weights * far_matrices)
            weight_sums = weight_sums.index_add(0, far_indices, far_weights)
        x_row, y_row, z_row, translation = matrix_sums.view(-1, 4, 3).unbind(1)
        linear_part = x_row * points[:, :1] + y_row * points[:, 1:2] + z_row * points[:, 2:]
        return (linear_part + translation) / weight_sums

    def forward(self, points: Tensor) -> Tensor:
        return points + self.compute_displacements(points, self._find_cells(points))

    @torch.no_grad()
    def compute_jacobians(self, points: Tensor) -> Tensor:
        """Return the Jacobians (N, 3, 3) at `points` (N, 3), in closed form except in the far field.

        For node transforms A with weights w, and the blended displacement d, the Jacobian is
        I + sum(w A + (A x - d) grad w) / sum(w).
        """
        cells = self._find_cells(points)
        flat_matrices = self.matrices.flatten(1)
        kernels = self.cell_kernels.index_select(0, cells)
        node_indices = self.lists.index_select(0, cells)
        offsets, falloffs = _compute_kernel_falloffs(points, kernels)
        squared_falloffs = falloffs * falloffs
        gradient_factors = 6 * squared_falloffs * kernels[:, 3]

        # The first axis of the following sums runs over w and its three partial derivatives.
        weights = [squared_falloffs * falloffs, *(gradient_factors * offset for offset in offsets.unbind(1))]
        sum_matrices = partial(embedding_bag, node_indices, flat_matrices, mode="sum")
        matrix_sums = torch.stack([sum_matrices(per_sample_weights=weight).T for weight in weights])
        matrix_sums = matrix_sums.view(4, 4, 3, len(points))
        weight_sums = torch.stack([weight.sum(1) for weight in weights])[:, None]  # (4, 1, N)
        displacement_sums = (matrix_sums[:, :3] * points.T.contiguous()[:, None]).sum(1) + matrix_sums[:, 3]

        numerator_gradients = matrix_sums[0, :3] + displacement_sums[1:]
        normalization_terms = weight_sums[1:] * displacement_sums[0] / weight_sums[0]
        displacement_jacobians = ((numerator_gradients - normalization_terms) / weight_sums[0]).permute(
            2, 1, 0
        )
        far_indices = (weight_sums[0, 0] < MIN_SURFACE_KERNEL_SUM).nonzero()[:, 0]
        if len(far_indices):
            displace_points = partial(self.compute_displacements, cells=cells[far_indices])
            displacement_jacobians[far_indices] = compute_autograd_jacobians(
                displace_points, points[far_indices]
            )
        return displacement_jacobians + torch.eye(3, device=points.device)
