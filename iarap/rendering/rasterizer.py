"""A z-buffer rasterizer in NumPy, with overlays for markers, bones and annotations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from iarap.geometry.arrays import Array, expand_counts, normalize_rows
from iarap.geometry.mesh.core import Mesh, compute_area_vectors, compute_vertex_normals
from iarap.rendering.cameras import Camera

PANEL_SIZE = 480  # the width and height of a panel in pixels
SUPERSAMPLING_FACTOR = 1.5
LINE_SUPERSAMPLING_FACTOR = 3  # Pillow draws lines without antialiasing
DEPTH_STEPS_PER_PIXEL = 256  # the precision of the z-buffer
EMPTY_PIXEL_KEY = np.iinfo(np.int64).min

SURFACE_COLOR = np.array([0.80, 0.78, 0.74])
# Directional lights, each an intensity and a unit vector toward the light in camera coordinates.
LIGHTS = ((0.55, normalize_rows(np.array([-0.4, 0.6, 0.7]))), (0.25, np.array([0.0, 0.0, 1.0])))
AMBIENT_INTENSITY = 0.3
# A face that covers at least this many pixels keeps its hard edges: it is shaded flat wherever the cosine
# between its normal and the interpolated vertex normal is at most `MIN_SMOOTH_COSINE`.
LARGE_FACE_PIXEL_COUNT = 60
MIN_SMOOTH_COSINE = 0.98

MARKER_DEPTH_TOLERANCE = 0.02  # as a fraction of the image width; a marker deeper than this is occluded
BONE_COLOR = (200, 70, 20)
ANNOTATION_RADIUS = 11  # in pixels
CAPTION_LINE_HEIGHT = 20  # in pixels

Markers = Sequence[tuple[Array, tuple[int, int, int]]]  # points (N, 3) with their 8-bit RGB color


class Fragments(NamedTuple):
    """The nearest surface point at each of N covered pixels."""

    pixel_indices: Array  # (N,) in row-major order
    face_indices: Array  # (N,)
    barycentrics: Array  # (N, 3)


def _expand_intervals(starts: Array, ends: Array, resolution: int) -> tuple[Array, Array]:
    """List the integers from 0 to `resolution` - 1 in each closed interval from `starts` to `ends`.

    Returns:
        The integers (N,), and the index (N,) of the interval of each.
    """
    first = np.ceil(starts.clip(0, resolution)).astype(int)
    last = np.floor(ends.clip(-1, resolution - 1)).astype(int)
    interval_indices, offsets = expand_counts(np.maximum(last - first + 1, 0))
    return first[interval_indices] + offsets, interval_indices


def _compute_barycentric_coefficients(x: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    """Express the barycentric coordinates of triangles with corners `x`, `y` (3, F) as a x + b y + c.

    Returns:
        a, b and c, each (3, F), and a mask (F,) of the triangles with a nonzero area.
    """
    x1 = np.roll(x, -1, 0)
    x2 = np.roll(x, -2, 0)
    y1 = np.roll(y, -1, 0)
    y2 = np.roll(y, -2, 0)
    constants = x1 * y2 - x2 * y1
    double_areas = constants.sum(0)
    has_area = np.abs(double_areas) > 1e-9
    divisors = np.where(has_area, double_areas, 1)
    return (y1 - y2) / divisors, (x2 - x1) / divisors, constants / divisors, has_area


def rasterize_triangles(corners: Array, resolution: int) -> Fragments:
    """Rasterize triangles by scanlines, into an image of `resolution` x `resolution` pixels.

    `corners` (F, 3, 3) holds the column, row and depth of each corner, as from `Camera.project_points`.
    """
    x, y, corner_depths = np.ascontiguousarray(corners.transpose(2, 1, 0))
    x_coefficients, y_coefficients, constants, has_area = _compute_barycentric_coefficients(x, y)

    # A span is one row of one triangle. On it, the barycentric coordinates are slopes * column + intercepts.
    span_rows, span_faces = _expand_intervals(y.min(0), np.where(has_area, y.max(0), -1), resolution)
    slopes = x_coefficients.take(span_faces, 1)
    intercepts = y_coefficients.take(span_faces, 1) * span_rows + constants.take(span_faces, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        zero_columns = -(intercepts + 1e-7) / slopes
    span_starts = np.where(slopes > 0, zero_columns, 0).max(0)
    span_ends = np.where(slopes < 0, zero_columns, resolution).min(0)
    columns, spans = _expand_intervals(span_starts, span_ends, resolution)

    # A key has the depth in its high 32 bits and the span index in its low 32, so the largest is the nearest.
    span_depths = corner_depths.take(span_faces, 1)
    depths = (slopes * span_depths).sum(0)[spans] * columns + (intercepts * span_depths).sum(0)[spans]
    keys = (depths * DEPTH_STEPS_PER_PIXEL).astype(np.int64) << 32 | spans
    z_buffer = np.full(resolution * resolution, EMPTY_PIXEL_KEY)
    np.maximum.at(z_buffer, span_rows[spans] * resolution + columns, keys)

    pixel_indices = np.flatnonzero(z_buffer > EMPTY_PIXEL_KEY)
    spans = z_buffer[pixel_indices] & 0xFFFFFFFF
    barycentrics = slopes.take(spans, 1) * (pixel_indices % resolution) + intercepts.take(spans, 1)
    return Fragments(pixel_indices, span_faces[spans], barycentrics.T)


def _interpolate_attributes(fragments: Fragments, faces: Array, attributes: Array) -> Array:
    """Interpolate the vertex `attributes` (V, C) over `faces` (F, 3), and return (N, C) at `fragments`."""
    corners = faces.take(fragments.face_indices, 0)
    return (fragments.barycentrics[:, None] @ attributes.take(corners, 0))[:, 0]


def _shade_fragments(fragments: Fragments, mesh: Mesh) -> Array:
    """Return the two-sided Lambertian intensity (N, 1) of `fragments`, for a `mesh` in camera coordinates."""
    face_indices = fragments.face_indices
    face_normals = normalize_rows(compute_area_vectors(mesh.vertices.take(mesh.faces, 0)))
    flat_normals = face_normals.take(face_indices, 0)
    vertex_normals = compute_vertex_normals(mesh)
    smooth_normals = normalize_rows(_interpolate_attributes(fragments, mesh.faces, vertex_normals))
    is_smooth = np.bincount(face_indices)[face_indices] < LARGE_FACE_PIXEL_COUNT
    is_smooth |= np.einsum("ni,ni->n", flat_normals, smooth_normals) > MIN_SMOOTH_COSINE
    normals = np.where(is_smooth[:, None], smooth_normals, flat_normals)
    normals *= np.where(normals[:, 2:] < 0, -1, 1)
    return AMBIENT_INTENSITY + sum(
        intensity * np.einsum("ni,i->n", normals, direction).clip(0)[:, None]
        for intensity, direction in LIGHTS
    )


def _draw_markers(image: Image.Image, camera: Camera, markers: Markers, depth_map: Array) -> None:
    """Draw `markers` as dots on `image`. Markers occluded in `depth_map` (H, W) are smaller and lighter."""
    draw = ImageDraw.Draw(image)
    resolution = image.width
    for points, color in markers:
        visible_radius = 6 if len(points) < 12 else 3
        occluded_color = tuple((channel + 200) // 2 for channel in color)
        for x, y, depth in camera.project_points(points, resolution):
            row, column = np.clip([y, x], 0, resolution - 1).astype(int)
            is_occluded = depth < depth_map[row, column] - MARKER_DEPTH_TOLERANCE * resolution
            radius = visible_radius / 2 if is_occluded else visible_radius
            fill = occluded_color if is_occluded else color
            draw.ellipse([x - radius, y - radius, x + radius, y + radius], fill)


def render_mesh(
    mesh: Mesh, camera: Camera, color_sets: Sequence[Array] = (SURFACE_COLOR,), markers: Markers = ()
) -> list[Image.Image]:
    """Render `mesh` from `camera` to one panel for each of `color_sets`.

    A color set is RGB from 0 to 1, either uniform (3,) or per vertex (V, 3). `markers` are drawn on the first
    panel only.
    """
    resolution = int(PANEL_SIZE * SUPERSAMPLING_FACTOR)
    screen_vertices = camera.project_points(mesh.vertices, resolution)
    fragments = rasterize_triangles(screen_vertices.take(mesh.faces, 0), resolution)
    intensities = _shade_fragments(fragments, Mesh(screen_vertices * [1, -1, 1], mesh.faces))
    images = []
    for colors in color_sets:
        albedos = colors if colors.ndim == 1 else _interpolate_attributes(fragments, mesh.faces, colors)
        pixels = np.full((resolution * resolution, 3), 255, np.uint8)
        pixels[fragments.pixel_indices] = (255 * intensities * albedos).clip(0, 255)
        images.append(Image.fromarray(pixels.reshape(resolution, resolution, 3)))
    if markers:
        depth_map = np.full((resolution, resolution), -np.inf)
        depths = _interpolate_attributes(fragments, mesh.faces, screen_vertices)[:, 2]
        depth_map.ravel()[fragments.pixel_indices] = depths
        _draw_markers(images[0], camera, markers, depth_map)
    return [image.resize((PANEL_SIZE, PANEL_SIZE), Image.Resampling.LANCZOS) for image in images]


def draw_bones(panel: Image.Image, camera: Camera, segments: Array) -> None:
    """Draw the bone `segments` (N, 2, 3) on `panel` without a depth test, with a dot at each joint."""
    scale = LINE_SUPERSAMPLING_FACTOR
    resolution = scale * PANEL_SIZE
    joint_radius = 2 * scale
    mask = Image.new("L", (resolution, resolution))
    draw = ImageDraw.Draw(mask)
    screen_points = camera.project_points(segments.reshape(-1, 3), resolution)[:, :2]
    for head, tail in screen_points.reshape(-1, 2, 2):
        draw.line([*head, *tail], fill=255, width=scale)
        draw.ellipse([*(head - joint_radius), *(head + joint_radius)], fill=255)
    panel.paste(BONE_COLOR, mask=mask.reduce(scale))


def draw_annotations(panel: Image.Image, camera: Camera, annotations: Sequence[tuple[str, Array]]) -> None:
    """Circle the point (3,) of each of `annotations`, and connect it to its caption at the lower left."""
    draw = ImageDraw.Draw(panel)
    font = ImageFont.load_default(15)
    for line_number, (caption, point) in enumerate(annotations, 1):
        center = camera.project_points(point[None], PANEL_SIZE)[0, :2]
        caption_y = PANEL_SIZE + 8 - CAPTION_LINE_HEIGHT * line_number
        line_start = np.array([12 + draw.textlength(caption, font), caption_y])
        line_end = center + ANNOTATION_RADIUS * normalize_rows(line_start - center)
        draw.line([*line_start, *line_end], "gray")
        draw.ellipse([*(center - ANNOTATION_RADIUS), *(center + ANNOTATION_RADIUS)], outline="black", width=2)
        draw.text((8, caption_y), caption, "black", font, anchor="lm", stroke_width=2, stroke_fill="white")
