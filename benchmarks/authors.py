"""Compare trained maps with a pose that the paper's authors released, by distortion and by distance."""

import argparse
from pathlib import Path

import igl
import numpy as np
from common import print_header, print_row

import iarap
from iarap.evaluation.labels import METRIC_LABELS
from iarap.formats.images import write_png
from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.mesh.core import Mesh
from iarap.metrics.distortion import compute_distortion
from iarap.rendering import layout, rasterizer
from iarap.rendering.cameras import Camera
from iarap.shapes.loading import load_shape

DISTORTION_METRICS = ("volume", "area", "edge", "angle")
DISTANCE_LABELS = (
    "Mean vertex distance (%)",
    "Largest vertex distance (%)",
    "Mean surface distance (%)",
    "Largest surface distance (%)",
)


def compute_surface_distances(first: Mesh, second: Mesh) -> Array:
    """Return the distances from the vertices of each mesh to the surface of the other, concatenated."""
    forward = igl.point_mesh_squared_distance(first.vertices, *second)[0]
    backward = igl.point_mesh_squared_distance(second.vertices, *first)[0]
    return np.sqrt(np.hstack([forward, backward]))


def print_table(rest: Mesh, reference: Mesh, poses: dict[str, Mesh], diagonal: float) -> None:
    """Print each pose's distortion from `rest`, and its distance from `reference` in % of `diagonal`."""
    print_header("Map", *(METRIC_LABELS[metric] for metric in DISTORTION_METRICS), *DISTANCE_LABELS)
    for name, pose in {"At rest": rest, "Theirs": reference, **poses}.items():
        distortion = compute_distortion(rest, pose.vertices)
        vertex_distances = compute_norms(pose.vertices - reference.vertices)
        surface_distances = compute_surface_distances(pose, reference)
        statistics = [
            vertex_distances.mean(),
            vertex_distances.max(),
            surface_distances.mean(),
            surface_distances.max(),
        ]
        percentages = [100 * float(statistic) / diagonal for statistic in statistics]
        print_row(name, *map(distortion.get, DISTORTION_METRICS), *percentages)


def render_comparison(
    rest: Mesh, reference: Mesh, poses: dict[str, Mesh], diagonal: float, path: Path
) -> None:
    """Write a PNG of all meshes, in which `poses` are also colored by their distance from `reference`."""
    distances = {
        name: 100 * compute_norms(pose.vertices - reference.vertices) / diagonal
        for name, pose in poses.items()
    }
    color_scale_max = max(map(layout.compute_color_scale_max, distances.values()))
    camera = Camera.from_best_view([rest.vertices, reference.vertices], reference.vertices - rest.vertices)
    panels = [
        ("At rest", rasterizer.render_mesh(rest, camera)[0]),
        ("Theirs", rasterizer.render_mesh(reference, camera)[0]),
    ]
    for name, pose in poses.items():
        distance_colors = layout.apply_colormap(distances[name], color_scale_max)
        image, distance_image = rasterizer.render_mesh(
            pose, camera, [rasterizer.SURFACE_COLOR, distance_colors]
        )
        panels += [(name, image), ("Its distance from theirs", distance_image)]
    write_png(layout.compose_panel_grid(panels, 4, ("% of the diagonal", color_scale_max)), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rest", type=Path, help="the rest mesh")
    parser.add_argument("reference", type=Path, help="the same mesh, posed by the authors' map")
    parser.add_argument("runs", type=Path, nargs="+", help="the run directories of the maps to compare")
    parser.add_argument("--picture", type=Path, help="render the poses and their distances to this PNG")
    arguments = parser.parse_args()
    shape = load_shape(arguments.rest)
    reference = load_shape(arguments.reference).mesh
    poses = {run.name: shape.mesh.transform_vertices(iarap.load(run).apply_to) for run in arguments.runs}
    print_table(shape.mesh, reference, poses, shape.diagonal)
    if arguments.picture:
        render_comparison(shape.mesh, reference, poses, shape.diagonal, arguments.picture)


if __name__ == "__main__":
    main()
