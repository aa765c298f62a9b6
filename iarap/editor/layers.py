"""The arrays that the page renders: the shape with its materials, and an overlay on each item's selection.

The keys of the returned dictionaries are documented in `page/shape.js`.
"""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

from iarap.editor.display_mesh import DisplayMesh
from iarap.editor.handle_set import HandleSetItem
from iarap.formats.attributes import index_unique_pairs
from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, subsample_rows
from iarap.geometry.mesh.core import Mesh, compute_area_vectors, compute_face_areas, compute_vertex_normals
from iarap.handles.constraints import Constraint
from iarap.handles.selections import PointSelection, SelectedRegion, VertexSelection
from iarap.rendering import layout
from iarap.rendering.previews import COLOR_SCALE_LABEL

MIN_SMOOTH_SEAM_COSINE = 0.75  # between the normals of coincident vertices; below it, the edge is sharp
MAX_POINT_MARKERS = 30  # a handle with more points gets an overlay instead of one marker for each point
POINT_SIZE_RATIO = 1.6  # the rendered diameter of a cloud's points, over their spacing
OVERLAY_RADIUS_RATIO = 1.2  # the overlay's radius around a handle's points, over their spacing
MIN_FULL_FACE_COVERAGE = 0.999  # the selected fraction of a face's area at which it counts as fully selected


def _estimate_spacing(tree: KDTree, points: Array, sample_count: int, neighbor_rank: int) -> Any:
    """Return the median distance from `sample_count` of `points` to their neighbor of `neighbor_rank`.

    `tree` indexes `points`, so the neighbor of rank 1 is the point itself.
    """
    distances = tree.query(subsample_rows(points, sample_count), [neighbor_rank])[0]
    return np.median(distances)


def _build_surface_layer(display_mesh: DisplayMesh) -> dict[str, Any]:
    """Return the faces of `display_mesh` sorted by material, with vertices duplicated along UV seams."""
    appearance = display_mesh.appearance
    faces = display_mesh.faces
    point_indices = np.arange(len(display_mesh.points))
    material_indices = appearance.face_material_indices
    if material_indices is None:
        material_indices = np.zeros(len(faces), int)
    used_indices, face_counts = np.unique(material_indices, return_counts=True)
    materials = [appearance.materials[index] for index in used_indices]
    images = list(dict.fromkeys(material.image for material in materials if material.image))

    layer: dict[str, Any] = {}
    if images and appearance.uvs is not None and appearance.face_uv_indices is not None:
        point_indices, uv_indices, corner_indices = index_unique_pairs(
            faces.ravel(), appearance.face_uv_indices.ravel(), len(point_indices)
        )
        faces = corner_indices.reshape(-1, 3)
        layer["uvs"] = appearance.uvs[uv_indices].astype(np.float32)
    layer["pointIndices"] = point_indices.astype(np.uint32)
    layer["faces"] = faces[material_indices.argsort(kind="stable")].astype(np.uint32)
    layer["images"] = [np.frombuffer(image, np.uint8) for image in images]
    layer["materialGroups"] = [
        {"faceCount": face_count, "color": color, "imageIndex": images.index(image) if image else None}
        for (color, image), face_count in zip(materials, face_counts.tolist(), strict=True)
    ]
    return layer


def _build_cloud_layer(display_mesh: DisplayMesh) -> dict[str, Any]:
    end_index = len(display_mesh.points)
    start_index = end_index - display_mesh.cloud_point_count
    points = display_mesh.rest_points[start_index:]
    spacing = _estimate_spacing(KDTree(points), points, sample_count=2000, neighbor_rank=min(5, len(points)))
    return {
        "pointIndices": np.arange(start_index, end_index, dtype=np.uint32),
        "pointSize": POINT_SIZE_RATIO * float(spacing),
    }


def _compute_normal_indices(display_mesh: DisplayMesh) -> Array:
    """Return the index (V,) of the vertex whose normal shades each surface vertex of `display_mesh`.

    Coincident vertices along a seam use one normal, unless the seam is a sharp edge.
    """
    indices = np.arange(len(display_mesh.surface.vertices))
    if not display_mesh.is_full_mesh:
        return indices
    welded_indices = display_mesh.shape.welded_indices
    if np.array_equal(welded_indices, indices):
        return indices
    normals = compute_vertex_normals(display_mesh.surface)
    is_smooth = compute_dot_products(normals, normals[welded_indices]) > MIN_SMOOTH_SEAM_COSINE
    return np.where(is_smooth, welded_indices, indices)


def build_shape_layers(display_mesh: DisplayMesh) -> dict[str, Any]:
    """Return the content of the `shape` message for `display_mesh`. It does not depend on the pose."""
    colors = display_mesh.appearance.colors
    normal_indices = np.append(_compute_normal_indices(display_mesh), display_mesh.cloud_surface_indices)
    layers: dict[str, Any] = {
        "restPoints": display_mesh.rest_points,
        "faces": display_mesh.faces.astype(np.uint32),
        "normalIndices": normal_indices.astype(np.uint32),
        "colors": None if colors is None else colors[:, :3],
        "bounds": display_mesh.normalize_points(display_mesh.shape.bounds).tolist(),
        "colorScale": {"colormap": layout.ERROR_COLORMAP.tolist(), "label": COLOR_SCALE_LABEL},
    }
    if display_mesh.cloud_point_count:
        layers["cloud"] = _build_cloud_layer(display_mesh)
    else:
        layers["surface"] = _build_surface_layer(display_mesh)
    return layers


def _has_explicit_points(constraint: Constraint) -> bool:
    return isinstance(constraint.handle.selection, PointSelection | VertexSelection)


def has_point_markers(constraint: Constraint) -> bool:
    """Return whether the page shows `constraint` as one marker for each point, instead of an overlay."""
    return _has_explicit_points(constraint) and len(constraint.sources) <= MAX_POINT_MARKERS


def _compute_proximity_mask(points: Array, display_mesh: DisplayMesh) -> Array:
    """Return a mask (N,) of the points of `display_mesh` that are near the dense surface `points` (M, 3).

    The distance threshold is OVERLAY_RADIUS_RATIO times the spacing of `points`.
    """
    shape = display_mesh.shape
    tree = KDTree(points)
    spacing = _estimate_spacing(tree, points, sample_count=1000, neighbor_rank=4)
    radius = OVERLAY_RADIUS_RATIO * spacing + 1e-9 * shape.diagonal
    vertices = shape.mesh.vertices[display_mesh.source_vertices]
    return np.isfinite(tree.query(vertices, distance_upper_bound=radius)[0])


def _compute_barycentric_weights(triangles: Array, points: Array) -> Array:
    """Return the barycentric weights (N, 3) of each of `points` (N, 3) in its triangle (N, 3, 3)."""
    offsets = triangles - points[:, None]
    area_vectors = compute_area_vectors(offsets)[:, None]
    opposite_cross_products = np.cross(np.roll(offsets, -1, 1), np.roll(offsets, -2, 1))
    projections = compute_dot_products(opposite_cross_products, area_vectors / 2)
    return projections / compute_dot_products(area_vectors, area_vectors)


def _build_exact_overlay(region: SelectedRegion) -> dict[str, Array]:
    """Return the fully selected faces of `region`, and the clipped triangles of partly selected faces."""
    vertices, faces = region.mesh
    triangle_chunks = [np.zeros((0, 3, 3))]
    face_index_chunks = [np.zeros(0, int)]
    for submesh, submesh_face_indices in region.submeshes_with_face_indices:
        if len(submesh_face_indices):
            triangle_chunks.append(submesh.vertices[submesh.faces])
            face_index_chunks.append(submesh_face_indices)
    triangles = np.concatenate(triangle_chunks)
    del triangle_chunks
    face_indices = np.concatenate(face_index_chunks)  # the face of the mesh that contains each triangle

    unique_face_indices, inverse = np.unique(face_indices, return_inverse=True)
    selected_faces = faces[unique_face_indices]
    if not len(selected_faces):
        return {"faces": selected_faces}
    selected_areas = np.bincount(inverse, compute_norms(compute_area_vectors(triangles)))
    is_full = selected_areas >= MIN_FULL_FACE_COVERAGE * compute_face_areas(Mesh(vertices, selected_faces))

    is_clipped = ~is_full[inverse]
    vertex_indices = faces[face_indices[is_clipped]].repeat(3, 0)
    weights = _compute_barycentric_weights(vertices[vertex_indices], triangles[is_clipped].reshape(-1, 3))
    return {"faces": selected_faces[is_full], "clippedIndices": vertex_indices, "clippedWeights": weights}


def _build_mask_overlay(point_mask: Array, display_mesh: DisplayMesh) -> dict[str, Array]:
    """Return the faces with at least two vertices in `point_mask` (N,), and the cloud's points in it."""
    cloud_point_count = display_mesh.cloud_point_count
    if cloud_point_count:
        point_mask[display_mesh.background_indices] = False
    overlay = {"faces": display_mesh.faces[point_mask[display_mesh.faces].sum(1) >= 2]}
    if cloud_point_count:
        start_index = len(point_mask) - cloud_point_count
        overlay["pointIndices"] = start_index + np.flatnonzero(point_mask[start_index:])
    return overlay


def build_selection_overlay(item: HandleSetItem, display_mesh: DisplayMesh) -> dict[str, Array] | None:
    """Return the faces and cloud points of `display_mesh` that `item` selects, or None if it has markers."""
    binding = item.binding
    region = item.selected_region
    if isinstance(binding, Constraint) and _has_explicit_points(binding):
        if has_point_markers(binding):
            return None
        overlay = _build_mask_overlay(_compute_proximity_mask(binding.sources, display_mesh), display_mesh)
    elif not region:
        return None
    elif display_mesh.is_full_mesh:
        overlay = _build_exact_overlay(region)
    else:
        overlay = _build_mask_overlay(region.vertex_mask[display_mesh.source_vertices], display_mesh)
    return {
        name: array.astype(np.float32 if name == "clippedWeights" else np.uint32)
        for name, array in overlay.items()
    }
