"""Images of patches on their shape and of the construction of one patch (Figures 3, 4 and 16)."""

import numpy as np
from PIL import Image, ImageDraw

from iarap.geometry.arrays import Array, compute_norms, normalize_rows
from iarap.geometry.mesh.core import Mesh, compute_area_vectors, remove_unreferenced_vertices
from iarap.rendering.cameras import Camera
from iarap.rendering.layout import compose_panel_grid
from iarap.rendering.rasterizer import LINE_SUPERSAMPLING_FACTOR, PANEL_SIZE, SURFACE_COLOR, render_mesh

PALETTE = np.array(
    [[230, 159, 0], [86, 180, 233], [0, 158, 115], [0, 114, 178], [213, 94, 0], [204, 121, 167]]
)
WIREFRAME_COLOR = (0, 80, 160)
DISK_VIEW_WIDTH = 2.2  # in patch radii
DETAIL_VIEW_WIDTH = 4.0  # in patch radii
DETAIL_VIEW_ANGLE = 1.0  # in radians, between the viewing direction and the patch's normal
DEPTH_BIAS = 0.004  # as a fraction of the view's width; keeps the surface from occluding its patches


def merge_patches(vertices: Array, triangles: Array) -> tuple[Mesh, Array]:
    """Merge patches with `vertices` (P, K, 3) and common `triangles` (T, 3) into one mesh.

    Returns:
        The mesh, and uint8 vertex colors (P K, 3) that are constant on each patch.
    """
    patch_count, vertex_count, _ = vertices.shape
    faces = triangles + vertex_count * np.arange(patch_count)[:, None, None]
    colors = np.resize(PALETTE, (patch_count, 3)).repeat(vertex_count, 0).astype(np.uint8)
    return Mesh(vertices.reshape(-1, 3), faces.reshape(-1, 3)), colors


def _overlay_wireframe(panel: Image.Image, camera: Camera, patch: Mesh) -> Image.Image:
    """Return a copy of `panel` with all edges of `patch` drawn over it, without a depth test."""
    resolution = LINE_SUPERSAMPLING_FACTOR * PANEL_SIZE
    image = panel.resize((resolution, resolution), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    screen_points = camera.project_points(patch.vertices, resolution)[:, :2]
    for polyline in screen_points[patch.faces[:, [0, 1, 2, 0]]]:
        draw.line(polyline.ravel().tolist(), WIREFRAME_COLOR, width=4)
    return image.resize(panel.size, Image.Resampling.LANCZOS)


def _build_patch_camera(patch: Mesh, surface: Mesh, angle: float, width_in_radii: float) -> Camera:
    """Return a camera that views the planar `patch` from outside `surface`, at `angle` to its normal."""
    center = patch.vertices[0]
    offsets = patch.vertices[1:] - center
    normal = normalize_rows(compute_area_vectors(patch.vertices[patch.faces]).sum(0))
    nearest_face = compute_norms(surface.vertices[surface.faces[:, 0]] - center).argmin()
    surface_normal = compute_area_vectors(surface.vertices[surface.faces[[nearest_face]]])[0]
    normal *= np.copysign(1, surface_normal @ normal)
    right = normalize_rows(offsets[0])
    backward = np.cos(angle) * normal + np.sin(angle) * np.cross(right, normal)
    axes = np.stack([right, np.cross(backward, right), backward])
    return Camera(axes, axes @ center, width_in_radii * float(compute_norms(offsets).max()))


def _render_nearby_surface(surface: Mesh, center: Array, camera: Camera) -> Image.Image:
    """Render only the faces of `surface` near `center` (3,), to prevent occlusion by distant faces."""
    distances = compute_norms(surface.vertices - center)[surface.faces].min(1)
    faces = surface.faces[distances <= distances.min() + camera.view_width]
    return render_mesh(remove_unreferenced_vertices(Mesh(surface.vertices, faces))[0], camera)[0]


def _render_all_patches(surface: Mesh, vertices: Array, triangles: Array, camera: Camera) -> Image.Image:
    """Render `surface` with the patches that have `vertices` (P, K, 3) and `triangles` (T, 3)."""
    biased_vertices = vertices + DEPTH_BIAS * camera.view_width * camera.axes[2]
    patches, patch_colors = merge_patches(biased_vertices, triangles)
    scene = Mesh(
        np.vstack([surface.vertices, patches.vertices]),
        np.vstack([surface.faces, patches.faces + len(surface.vertices)]),
    )
    colors = np.vstack([np.broadcast_to(SURFACE_COLOR, surface.vertices.shape), patch_colors / 255])
    return render_mesh(scene, camera, [colors])[0]


def render_patch_panels(
    surface: Mesh, planar_vertices: Array, projected_vertices: Array, triangles: Array, camera: Camera
) -> Image.Image:
    """Render three detail views of the patch with the median projection distance, and then all patches.

    Args:
        surface: The shape.
        planar_vertices: (P, K, 3) the patches on their tangent planes.
        projected_vertices: (P, K, 3) the patches after projection.
        triangles: (T, 3) the triangles of each patch.
        camera: The camera of the panel with all patches.
    """
    projection_distances = compute_norms(projected_vertices - planar_vertices).mean(1)
    median_index = np.argsort(projection_distances)[len(projection_distances) // 2]
    planar = Mesh(planar_vertices[median_index], triangles)
    projected = Mesh(projected_vertices[median_index], triangles)
    disk_camera = _build_patch_camera(planar, surface, 0, DISK_VIEW_WIDTH)
    detail_camera = _build_patch_camera(planar, surface, DETAIL_VIEW_ANGLE, DETAIL_VIEW_WIDTH)
    blank = Image.new("RGB", (PANEL_SIZE, PANEL_SIZE), "white")
    background = _render_nearby_surface(surface, planar.vertices[0], detail_camera)
    panels = [
        ("The disk", _overlay_wireframe(blank, disk_camera, planar)),
        ("On the tangent plane", _overlay_wireframe(background, detail_camera, planar)),
        ("Projected", _overlay_wireframe(background, detail_camera, projected)),
        ("All patches", _render_all_patches(surface, projected_vertices, triangles, camera)),
    ]
    return compose_panel_grid(panels, len(panels))
