"""Write a ribbed, curved, closed tube, on which no default was tuned, and the handle file worm.yaml."""

import argparse
from pathlib import Path

import numpy as np

from iarap.formats.polygon_mesh import MeshAttribute, PolygonMesh, Polygons
from iarap.formats.shape_io import write_polygon_mesh
from iarap.geometry.mesh.core import Mesh, compute_vertex_normals

WORM_HANDLES_YAML = """\
handles:
  - select: {box: [[-11, -5, -5], [-8, 5, 5]]}
  - select: {box: [[8, -5, -5], [11, 5, 5]]}
    rotate: {axis: [0, 0, 1], degrees: 50}
    translate: [-2.5, 8, 1]
"""


def build_worm_mesh(vertex_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return about `vertex_count` vertices (V, 3), in rings along x between two poles, and faces (F, 3)."""
    ring_size = round((vertex_count / 3) ** 0.5)
    ring_count = vertex_count // ring_size
    u = np.linspace(-1, 1, ring_count + 2)[1:-1, None]  # the axial coordinate of each ring
    angles = np.arange(ring_size) * 2 * np.pi / ring_size
    radii = 1.3 * np.sqrt(1 - u**8) * (1 + 0.1 * np.sin(40 * u) + 0.08 * np.cos(5 * angles))
    x = np.broadcast_to(10 * u, radii.shape)
    y = np.sin(np.pi * u) + radii * np.cos(angles)
    z = radii * np.sin(angles)
    poles = [[-10, 0, 0], [10, 0, 0]]
    vertices = np.vstack([np.stack([x, y, z], -1).reshape(-1, 3), poles])

    indices = np.arange(ring_count * ring_size, dtype=np.int32).reshape(ring_count, ring_size)
    next_indices = np.roll(indices, -1, 1)  # within the ring
    first_pole = np.full(ring_size, indices.size, np.int32)
    last_pole = first_pole + 1
    triangles = [
        (indices[:-1], next_indices[:-1], next_indices[1:]),
        (indices[:-1], next_indices[1:], indices[1:]),
        (first_pole, next_indices[0], indices[0]),
        (last_pole, indices[-1], next_indices[-1]),
    ]
    return vertices, np.vstack([np.stack(corners, -1).reshape(-1, 3) for corners in triangles])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vertex_count", type=int)
    parser.add_argument("output", type=Path, help="the mesh file; worm.yaml is written to its directory")
    parser.add_argument("--normals", action="store_true", help="include vertex normals")
    arguments = parser.parse_args()
    mesh = Mesh(*build_worm_mesh(arguments.vertex_count))
    normals = MeshAttribute(compute_vertex_normals(mesh)) if arguments.normals else None
    polygons = Polygons.from_triangles(mesh.faces)
    write_polygon_mesh(PolygonMesh(mesh.vertices, polygons, normals), arguments.output)
    arguments.output.with_name("worm.yaml").write_text(WORM_HANDLES_YAML)


if __name__ == "__main__":
    main()
