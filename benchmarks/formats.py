"""Compare each format's read and write times with trimesh's, and check that they scale linearly.

    python benchmarks/formats.py compare [--vertices 250000]
    python benchmarks/formats.py scale [--suffix .ply] [--vertices 1000000 3000000 10000000]

Times are CPU seconds. Each size is measured in a new process, to isolate its peak memory.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from iarap.formats.shape_io import read_shape, write_mesh, write_posed_shape

DEFORMATION_MATRIX = np.array([[1, 0.1, 0.2], [0.3, 1, 0.1], [0.2, 0.3, 1]])
COMPARISON_REPEATS = 3


def build_grid_mesh(vertex_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a height field with about `vertex_count` vertices (V, 3), and twice as many faces (F, 3)."""
    resolution = round(vertex_count**0.5)
    coordinates = np.linspace(-1, 1, resolution)
    x, y = np.meshgrid(coordinates, coordinates)
    vertices = np.stack([x, y, 0.1 * np.sin(9 * x) * np.cos(7 * y)], axis=-1).reshape(-1, 3)
    indices = np.arange(len(vertices), dtype=np.int32).reshape(resolution, resolution)
    cell_origins = indices[:-1, :-1].reshape(-1, 1)
    corner_offsets = np.array([0, 1, resolution + 1, 0, resolution + 1, resolution], np.int32)
    return vertices, (cell_origins + corner_offsets).reshape(-1, 3)


def compute_jacobians(points: np.ndarray) -> np.ndarray:
    return np.broadcast_to(DEFORMATION_MATRIX, (len(points), 3, 3))


def time_call(function: Callable[[], Any], repeats: int) -> tuple[Any, float]:
    """Call `function` `repeats` times, and return its result and its minimum CPU time in seconds."""
    durations = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        durations.append(time.process_time() - start)
    return result, min(durations)


def time_round_trip(path: Path, repeats: int = 1) -> tuple[float, float]:
    """Return the CPU seconds that iarap takes to read `path`, and to write it posed."""
    shape, read_seconds = time_call(partial(read_shape, path), repeats)
    posed = shape.vertices @ DEFORMATION_MATRIX.T
    write = partial(write_posed_shape, shape, posed, compute_jacobians, path.with_stem("posed"))
    _, write_seconds = time_call(write, repeats)
    return read_seconds, write_seconds


def compare_with_trimesh(vertex_count: int, directory: Path) -> None:
    """Print iarap's times divided by trimesh's for each format, with files in `directory`."""
    import trimesh

    vertices, faces = build_grid_mesh(vertex_count)
    print(f"{len(vertices):,} vertices; iarap's time divided by trimesh's, on files that trimesh wrote")
    print("file          read  write back  write new")
    for name in ("grid.obj", "normals.obj", "grid.off", "grid.ply", "grid.stl", "grid.glb"):
        path = directory / name
        has_normals = name == "normals.obj"
        normals = np.tile([0.6, 0, 0.8], (len(vertices), 1)) if has_normals else None
        mesh = trimesh.Trimesh(vertices, faces, vertex_normals=normals, process=False)
        _, export_seconds = time_call(partial(mesh.export, path), COMPARISON_REPEATS)
        load = partial(trimesh.load, path, force="mesh", process=False)
        load_seconds = time_call(load, COMPARISON_REPEATS)[1]
        read_seconds, rewrite_seconds = time_round_trip(path, COMPARISON_REPEATS)
        write = partial(write_mesh, vertices, faces, path.with_stem("new"))
        _, write_seconds = time_call(write, COMPARISON_REPEATS)
        write_ratio = "" if has_normals else f"{write_seconds / export_seconds:10.2f}"
        read_ratio = read_seconds / load_seconds
        rewrite_ratio = rewrite_seconds / export_seconds
        print(f"{name:12} {read_ratio:5.2f} {rewrite_ratio:11.2f} {write_ratio}")


def write_grid_mesh(vertex_count: int, path: Path) -> None:
    write_mesh(*build_grid_mesh(vertex_count), path)


def measure_round_trip(path: Path) -> tuple[float, float, float]:
    """Return the result of `time_round_trip`, and this process's peak memory in GB on Linux."""
    return *time_round_trip(path), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure_scaling(vertex_counts: list[int], path: Path) -> None:
    """Print the time and memory of a round trip through `path` for each of `vertex_counts`."""
    print("  vertices  read s  write s  peak GB  time per vertex, against the first size")
    seconds_per_vertex = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for count in vertex_counts:
            pool.apply(write_grid_mesh, (count, path))
            read_seconds, write_seconds, peak_gb = pool.apply(measure_round_trip, (path,))
            seconds_per_vertex.append((read_seconds + write_seconds) / count)
            ratio = seconds_per_vertex[-1] / seconds_per_vertex[0]
            print(f"{count:10,} {read_seconds:7.2f} {write_seconds:8.2f} {peak_gb:8.2f} {ratio:5.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["compare", "scale"])
    parser.add_argument("--vertices", type=int, nargs="+")
    parser.add_argument("--suffix", default=".ply")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.task == "compare":
            for vertex_count in arguments.vertices or [250_000]:
                compare_with_trimesh(vertex_count, Path(directory))
        else:
            vertex_counts = arguments.vertices or [1_000_000, 3_000_000, 10_000_000]
            measure_scaling(vertex_counts, Path(directory, "grid" + arguments.suffix))


if __name__ == "__main__":
    main()
