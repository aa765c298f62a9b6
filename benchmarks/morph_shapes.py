"""Generate the shapes for tuning the morphing baselines and for the supplement's studies.

python benchmarks/morph_shapes.py OUTPUT_DIRECTORY
"""

import argparse
from collections.abc import Callable
from itertools import pairwise, product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from iarap.formats.shape_io import write_mesh
from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.isosurface import RegularGrid
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.mass_properties import extract_closed_zero_set, sample_boundary

BAR_HALF_EXTENTS = np.array([0.9, 0.3, 0.12])
TWIST_ANGLE = np.pi  # in radians, between the two ends of the bar
LANDMARK_COUNT = 128
COARSE_SPACING = 0.035  # of the grid, for the tuning pairs
FINE_SPACING = 0.02  # for the supplement's shapes
IMAGE_RECTANGLES = {"square": [136, 136, 375, 375], "rectangle": [16, 196, 495, 315]}  # corners, in pixels


def extract_solid(sdf: Callable[[Array], Array], spacing: float = COARSE_SPACING) -> Mesh:
    """Extract the closed zero set of `sdf` within [-1, 1]^3, on a grid with the given `spacing`."""
    grid = RegularGrid.from_bounds(np.array([[-1.01] * 3, [1.0] * 3]), spacing)
    return extract_closed_zero_set(grid.sample_function(sdf), grid.origin, grid.spacing)


def compute_segment_distances(points: Array, start: Array, end: Array) -> Array:
    direction = end - start
    fractions = ((points - start) @ direction / np.square(direction).sum()).clip(0, 1)
    return compute_norms(points - start - fractions[:, None] * direction)


def build_capsule_union(segments: Array, radius: float) -> Mesh:
    """Return the surface of all points within `radius` of `segments` (S, 2, 3)."""

    def compute_distances(points: Array) -> Array:
        return np.min([compute_segment_distances(points, *segment) for segment in segments], 0) - radius

    return extract_solid(compute_distances)


def compute_box_distances(points: Array, half_extents: Array | float) -> Array:
    return (np.abs(points) - half_extents).max(1)


def subtract_axis_cylinders(points: Array, distances: Array, radius: float) -> Array:
    """Subtract a cylinder of `radius` along each axis from the signed `distances`, which gives genus 5."""
    axis_distances = np.sqrt(np.square(points).sum(1) - np.square(points).max(1))
    return np.maximum(distances, radius - axis_distances)


def compute_hollow_cube_distances(points: Array) -> Array:
    return subtract_axis_cylinders(points, compute_box_distances(points, 0.6), 0.42)


def compute_hollow_sphere_distances(points: Array) -> Array:
    shell_distances = abs(compute_norms(points) - 0.7) - 0.1
    return subtract_axis_cylinders(points, shell_distances, 0.3)


def twist_points(points: Array) -> Array:
    """Rotate `points` (N, 3) about the x axis by an angle proportional to x, which preserves volume."""
    rotations = np.exp(0.5j * TWIST_ANGLE * points[:, 0] / BAR_HALF_EXTENTS[0])
    rotated_yz = (points[:, 1] + 1j * points[:, 2]) * rotations
    return np.c_[points[:, 0], rotated_yz.real, rotated_yz.imag]


def build_tuning_pairs() -> dict[str, tuple[Mesh, Mesh]]:
    """Return two (source, target) pairs: thick components that merge, and thin rods that form a loop."""
    angles = np.linspace(0, 1.3 * np.pi, 12)
    arc = 0.6 * np.c_[np.cos(angles), np.sin(angles), 0.2 * angles - 0.4]
    square = 0.6 * np.array([[1, 1, 0], [-1, 1, 0], [-1, -1, 0], [1, -1, 0], [1, 1, 0]])
    balls = extract_solid(lambda points: compute_norms(np.abs(points) - [0.5, 0, 0]) - 0.35)
    hook = build_capsule_union(np.array(list(pairwise(arc))), 0.2)
    jack = build_capsule_union(0.75 * np.stack([np.eye(3), -np.eye(3)], 1), 0.11)
    frame = build_capsule_union(np.array(list(pairwise(square))), 0.11)
    return {"balls to hook": (balls, hook), "jack to frame": (jack, frame)}


def write_shapes(output_directory: Path) -> None:
    """Write the supplement's meshes, the landmarks of the twisted bar, and two images."""
    output_directory.mkdir(parents=True, exist_ok=True)
    bar = extract_solid(lambda points: compute_box_distances(points, BAR_HALF_EXTENTS), FINE_SPACING)
    meshes = {
        "bar": bar,
        "twisted": bar.transform_vertices(twist_points),
        "hollow_cube": extract_solid(compute_hollow_cube_distances, FINE_SPACING),
        "hollow_sphere": extract_solid(compute_hollow_sphere_distances, FINE_SPACING),
    }
    for name, mesh in meshes.items():
        write_mesh(*mesh, output_directory / f"{name}.ply")

    corners = BAR_HALF_EXTENTS * list(product((-1, 1), repeat=3))
    samples = sample_boundary(bar, LANDMARK_COUNT - len(corners), np.random.default_rng(0))
    landmarks = np.vstack([corners, samples])
    np.savetxt(output_directory / "twist.txt", np.c_[landmarks, twist_points(landmarks)], "%.6f")

    for name, rectangle in IMAGE_RECTANGLES.items():
        image = Image.new("L", (512, 512), "white")
        ImageDraw.Draw(image).rectangle(rectangle, "black")
        image.save(output_directory / f"{name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    write_shapes(parser.parse_args().output_directory)


if __name__ == "__main__":
    main()
