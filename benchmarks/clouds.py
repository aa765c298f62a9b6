"""Measure the time and memory of `iarap deform` on generated point clouds and Gaussian splats."""

import argparse
import sys
import tempfile
from pathlib import Path

from common import IARAP_COMMAND, make_worm, measure_command, print_header, print_row

SPLAT_PROPERTY_WIDTHS = {"f_dc": 3, "f_rest": 45, "opacity": 1, "scale": 3, "rot": 4}
MEAN_LOG_SCALE = -6
BACKGROUND_RADIUS = 20  # in diagonals of the mesh
MESH_VERTEX_COUNT = 100_000


def write_cloud(mesh_path: Path, point_count: int, has_splats: bool, output_path: Path) -> None:
    """Write a PLY with 90% of its points on the mesh, 5% outliers and 5% on a distant background sphere."""
    # These imports are local because the memory of the parent process counts towards that of its children.
    import numpy as np

    from iarap.geometry.arrays import normalize_rows
    from iarap.geometry.mesh.core import sample_surface
    from iarap.shapes.loading import load_shape

    rng = np.random.default_rng(0)
    shape = load_shape(mesh_path)
    outlier_count = point_count // 20
    surface_points = sample_surface(shape.mesh, point_count - 2 * outlier_count, rng)[0]
    outliers = rng.uniform(*shape.bounds, (outlier_count, 3))
    background = BACKGROUND_RADIUS * shape.diagonal * normalize_rows(rng.normal(size=(outlier_count, 3)))
    columns = [np.vstack([surface_points, outliers, background])]
    names = ["x", "y", "z"]
    if has_splats:
        for prefix, width in SPLAT_PROPERTY_WIDTHS.items():
            mean = MEAN_LOG_SCALE if prefix == "scale" else 0
            columns.append(rng.standard_normal((point_count, width), np.float32) + mean)
            names += [f"{prefix}_{index}" for index in range(width)] if width > 1 else [prefix]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {point_count}",
        *(f"property float {name}" for name in names),
        "end_header\n",
    ]
    output_path.write_bytes("\n".join(header).encode() + np.hstack(columns, dtype="<f4").tobytes())


def print_table(point_counts: list[int], directory: Path) -> None:
    """Measure the source mesh, and both kinds of cloud for each of `point_counts`, in `directory`."""
    print_header("Input", "Points", "Seconds", "Peak memory (GB)")
    mesh_path, handles_path = make_worm(directory, MESH_VERTEX_COUNT)
    usage = measure_command(*IARAP_COMMAND, "deform", mesh_path, handles_path, "-o", directory / "mesh.ply")
    print_row("The mesh", MESH_VERTEX_COUNT, *usage)
    cloud_path = directory / "in.ply"
    output_path = directory / "out.ply"
    for kind in ("points", "splats"):
        for count in point_counts:
            measure_command(
                sys.executable, __file__, "--points", count, "--write", mesh_path, kind, cloud_path
            )
            usage = measure_command(*IARAP_COMMAND, "deform", cloud_path, handles_path, "-o", output_path)
            print_row(kind, count, *usage)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--write", nargs=3, help=argparse.SUPPRESS)  # runs `write_cloud` in a subprocess
    arguments = parser.parse_args()
    if arguments.write:
        mesh_path, kind, output_path = arguments.write
        write_cloud(Path(mesh_path), arguments.points[0], kind == "splats", Path(output_path))
        return
    with tempfile.TemporaryDirectory() as directory:
        print_table(arguments.points, Path(directory))


if __name__ == "__main__":
    main()
