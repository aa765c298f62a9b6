"""Surface reconstruction from surfels, which needs no oriented normals and tolerates holes.

The surfels are voxelized, the enclosed space is filled, and the boundary of the resulting solid is
triangulated and projected onto the points.
"""

from itertools import pairwise, product

import numpy as np
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, subsample_rows
from iarap.geometry.bounds import compute_bbox_diagonal, compute_bounds, pad_bounds
from iarap.geometry.graphs import build_adjacency_matrix, label_components, list_half_edges
from iarap.geometry.isosurface import run_marching_cubes
from iarap.geometry.mesh.core import Mesh, compute_vertex_normals, remove_unreferenced_vertices
from iarap.geometry.point_cloud.outliers import Surfels

BLOCK_SIZE = 3  # in voxels: the edge length of the blocks from which rays are cast
MAX_UNOCCLUDED_RAYS = 3  # of the 26 rays from a block that counts as interior
MIN_SURFEL_RADIUS = 1.2  # in voxels
PAIR_CHUNK_SIZE = 1 << 20  # the number of surfel-voxel pairs that are tested together
SURFACE_OFFSET = 0.25  # in voxels between the points and the surface, so that a sheet has two sides
# At the bottom of a crevice, the concave curvature is high and the mean of the nearby normals is short.
MIN_CREVICE_CURVATURE = 0.35  # in radians per voxel
MAX_MEAN_NORMAL_LENGTH = 0.8
MIN_COMPONENT_VERTICES = 100  # smaller components between crevices are removed with them
# Filling a cavity must leave less than `MAX_INTERIOR_POINT_FRACTION` of the points deep inside the solid.
MAX_POINT_DEPTH = 0.04  # as a fraction of the diagonal
MAX_INTERIOR_POINT_FRACTION = 0.08
DEPTH_SAMPLE_COUNT = 2000


def _pool_blocks(voxels: Array) -> Array:
    """Return a mask of the blocks of `BLOCK_SIZE`^3 voxels that intersect the mask `voxels` (X, Y, Z)."""
    for axis in range(3):
        voxels = np.logical_or.reduceat(voxels, np.arange(0, voxels.shape[axis], BLOCK_SIZE), axis)
    return voxels


def _count_unoccluded_rays(occupancy: Array) -> Array:
    """Count for each cell the rays toward its 26 neighbors that hit no cell of `occupancy` (X, Y, Z)."""
    counts = np.zeros(occupancy.shape, np.uint8)
    for direction in set(product((-1, 0, 1), repeat=3)) - {(0, 0, 0)}:
        # Propagate occlusion layer by layer, along the first axis on which the direction is nonzero.
        axis = int(np.flatnonzero(direction)[0])
        is_occluded = np.pad(occupancy, 1)
        layers = np.moveaxis(is_occluded, axis, 0)[:: direction[axis]]
        rows, columns = (slice(1 + offset, offset - 1 or None) for offset in np.delete(direction, axis))
        for previous_layer, layer in pairwise(layers):
            layer[1:-1, 1:-1] |= previous_layer[rows, columns]
        counts += ~is_occluded[1:-1, 1:-1, 1:-1]
    return counts


def _dilate_voxels(voxels: Array) -> Array:
    """Add the six neighbors of each voxel to the mask `voxels`. SciPy's dilation is several times slower."""
    dilated = voxels.copy()
    for axis in range(3):
        source = np.moveaxis(voxels, axis, 0)
        target = np.moveaxis(dilated, axis, 0)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
    return dilated


def _fill_closed_cavities(occupancy: Array) -> Array:
    """Return a mask of the voxels that `occupancy` (X, Y, Z) contains or separates from voxel (0, 0, 0)."""
    labels = ndimage.label(~occupancy)[0]
    return labels != labels[0, 0, 0]


def fill_enclosed_voxels(occupancy: Array) -> Array:
    """Fill the interior of the voxelized surface `occupancy` (X, Y, Z), even if that surface has holes.

    Returns:
        A mask (X, Y, Z) of the surface, its closed cavities, and the wide cavities where at most
        `MAX_UNOCCLUDED_RAYS` rays are unoccluded.
    """
    solid = _fill_closed_cavities(occupancy)
    is_occluded = _count_unoccluded_rays(_pool_blocks(occupancy)) <= MAX_UNOCCLUDED_RAYS
    is_empty = ~_pool_blocks(solid)
    # The morphological opening excludes the narrow space between two parts.
    is_wide_cavity = ndimage.binary_opening(is_occluded & is_empty, iterations=2)
    if not is_wide_cavity.any():
        return solid
    block_indices = np.ix_(*(np.arange(size) // BLOCK_SIZE for size in occupancy.shape))
    interior = is_wide_cavity[block_indices]
    exterior = (~is_occluded & is_empty)[block_indices]
    for _ in range(3 * BLOCK_SIZE):  # both regions dilate up to the surface, and meet in its holes
        exterior |= _dilate_voxels(exterior) & ~(solid | interior)
        interior |= _dilate_voxels(interior) & ~(solid | exterior)
    return _fill_closed_cavities(solid | interior)


def _build_ball_stencil(radius: float) -> Array:
    """Return the integer offsets (K, 3) whose norm is at most `radius`."""
    max_offset = int(radius)
    offsets = np.indices([2 * max_offset + 1] * 3).reshape(3, -1).T - max_offset
    return offsets[compute_norms(offsets) <= radius]


def _voxelize_surfels(surfels: Surfels, voxel_size: float) -> tuple[Array, Array]:
    """Return the mask (X, Y, Z) of the voxels that `surfels` intersect, and the grid's origin (3,)."""
    radii = np.maximum(surfels.radii / voxel_size, MIN_SURFEL_RADIUS)
    max_heights = 0.5 * np.abs(surfels.normals).sum(1) + surfels.thicknesses / voxel_size
    origin, upper = pad_bounds(compute_bounds(surfels.points), (radii.max() + 4) * voxel_size)
    occupancy = np.zeros(np.ceil((upper - origin) / voxel_size).astype(int) + 1, bool)
    fractional_parts, voxel_indices = np.modf((surfels.points - origin) / voxel_size + 0.5)
    subvoxel_offsets = fractional_parts - 0.5
    flat_indices = voxel_indices.astype(int) @ occupancy.strides

    # Surfels of similar radius are tested against the same stencil of voxels.
    diameters = np.ceil(2 * radii + 1)
    for diameter in np.unique(diameters):
        stencil = _build_ball_stencil(diameter / 2)
        group = np.flatnonzero(diameters == diameter)
        for indices in np.array_split(group, 1 + len(group) * len(stencil) // PAIR_CHUNK_SIZE):
            normals = surfels.normals[indices]
            offsets = subvoxel_offsets[indices]
            plane_offsets = compute_dot_products(normals, offsets)[:, None]
            is_near_plane = np.abs(normals @ stencil.T - plane_offsets) < max_heights[indices, None]
            # This is |stencil - offset|^2 < radius^2, expanded to use a matrix product.
            thresholds = (radii[indices] ** 2 - compute_dot_products(offsets, offsets))[:, None]
            is_within_radius = compute_dot_products(stencil, stencil) - 2 * offsets @ stencil.T < thresholds
            stencil_indices = flat_indices[indices, None] + stencil @ occupancy.strides
            occupancy.ravel()[stencil_indices[is_near_plane & is_within_radius]] = True
    return occupancy, origin


def _smooth_values(averaging_matrix: csr_array, values: Array, iteration_count: int) -> Array:
    """Replace each row of `values` (V, K) by the mean over its neighbors, `iteration_count` times."""
    for _ in range(iteration_count):
        values = averaging_matrix @ values
    return values


def _mask_crevice_vertices(
    vertices: Array, normals: Array, edges: Array, averaging_matrix: csr_array, voxel_size: float
) -> Array:
    """Return a mask (V,) of the `vertices` adjacent to a concave curvature above `MIN_CREVICE_CURVATURE`.

    A crevice also requires that the mean of the nearby `normals` is shorter than `MAX_MEAN_NORMAL_LENGTH`.
    """
    tails, heads = edges.T
    edge_vectors = vertices.take(heads, 0) - vertices.take(tails, 0)
    normal_differences = normals.take(heads, 0) - normals.take(tails, 0)
    thresholds = -MIN_CREVICE_CURVATURE / voxel_size * compute_dot_products(edge_vectors, edge_vectors)
    concave_edges = edges[compute_dot_products(edge_vectors, normal_differences) < thresholds]
    is_concave = np.bincount(concave_edges.ravel(), minlength=len(vertices)) > 0
    mean_normal_lengths = compute_norms(_smooth_values(averaging_matrix, normals, 6))
    return averaging_matrix @ (is_concave & (mean_normal_lengths < MAX_MEAN_NORMAL_LENGTH)) > 0


def _remove_crevice_faces(faces: Array, edges: Array, is_crevice: Array) -> Array:
    """Remove the `faces` (F, 3) at the vertices of `is_crevice` (V,), which connect nearby separate parts.

    A crevice is kept if removing it would disconnect the surface.
    """
    vertex_count = len(is_crevice)
    components = label_components(edges[~is_crevice[edges].any(1)], vertex_count)
    is_crevice = is_crevice | (np.bincount(components) < MIN_COMPONENT_VERTICES)[components]
    crevices = label_components(edges[is_crevice[edges].all(1)], vertex_count)
    boundary_edges = edges[is_crevice[edges[:, 0]] != is_crevice[edges[:, 1]]]
    inner, outer = np.where(is_crevice[boundary_edges[:, :1]], boundary_edges, boundary_edges[:, ::-1]).T
    adjacent_pairs = np.unique(np.c_[crevices[inner], components[outer]], axis=0)
    adjacent_component_counts = np.bincount(adjacent_pairs[:, 0], minlength=vertex_count)
    is_removed = is_crevice & (adjacent_component_counts[crevices] == 1)
    return faces[~is_removed[faces].any(1)]


def _extract_fitted_surface(solid: Array, origin: Array, voxel_size: float, points: Array) -> Mesh:
    """Triangulate the boundary of `solid` (X, Y, Z), and move it along its normals onto `points` (N, 3)."""
    vertices, faces = run_marching_cubes(np.where(solid, np.float32(-1), np.float32(1)), origin, voxel_size)
    edges = list_half_edges(faces)
    edges = edges[edges[:, 0] < edges[:, 1]]  # each edge once, because the surface is closed
    averaging_matrix = build_adjacency_matrix(edges, len(vertices)).astype(float)
    averaging_matrix.data /= averaging_matrix.sum(1).repeat(np.diff(averaging_matrix.indptr))
    vertices = _smooth_values(averaging_matrix, vertices, 4)
    normals = compute_vertex_normals(Mesh(vertices, faces))
    is_crevice = _mask_crevice_vertices(vertices, normals, edges, averaging_matrix, voxel_size)
    faces = _remove_crevice_faces(faces, edges, is_crevice)

    neighbors = KDTree(points, balanced_tree=False).query(vertices, 3, workers=2)[1]
    heights = compute_dot_products(normals, vertices - points[neighbors].mean(1))
    heights = (heights - SURFACE_OFFSET * voxel_size).clip(-voxel_size, 2 * voxel_size)
    vertices = vertices - normals * _smooth_values(averaging_matrix, heights[:, None], 2)
    vertices = _smooth_values(averaging_matrix, vertices, 1)
    return remove_unreferenced_vertices(Mesh(vertices, faces))[0]


def reconstruct_surface(surfels: Surfels, voxel_size: float) -> Mesh:
    """Reconstruct a triangle mesh around `surfels`, on a grid with the spacing `voxel_size`.

    Cavities are filled. The largest cavity stays empty if filling it leaves at least
    `MAX_INTERIOR_POINT_FRACTION` of the points deeper than `MAX_POINT_DEPTH` in the solid, as in a scan of an
    object inside a room.
    """
    occupancy, origin = _voxelize_surfels(surfels, voxel_size)
    solid = fill_enclosed_voxels(occupancy)
    mesh = _extract_fitted_surface(solid, origin, voxel_size, surfels.points)
    samples = subsample_rows(surfels.points, DEPTH_SAMPLE_COUNT)
    max_depth = MAX_POINT_DEPTH * compute_bbox_diagonal(mesh.vertices) + 2 * voxel_size
    depths = KDTree(mesh.vertices, balanced_tree=False).query(samples, distance_upper_bound=max_depth)[0]
    if np.isinf(depths).mean() < MAX_INTERIOR_POINT_FRACTION:
        return mesh
    cavities = ndimage.label(solid & ~occupancy)[0]
    largest_cavity = 1 + np.bincount(cavities.ravel(), minlength=2)[1:].argmax()
    return _extract_fitted_surface(solid & (cavities != largest_cavity), origin, voxel_size, surfels.points)
