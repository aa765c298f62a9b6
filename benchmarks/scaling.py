"""Measure the time and memory of `iarap deform` by vertex count, against 100 iterations of libigl's ARAP."""

import argparse
import sys
import tempfile
from pathlib import Path

from common import IARAP_COMMAND, make_worm, measure_command, print_header, print_row

DEFAULT_VERTEX_COUNTS = [10_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000]
ARAP_ITERATIONS = 100


def run_libigl_arap(mesh_path: Path, handles_path: Path, output_path: Path) -> None:
    """Pose a mesh with libigl, without importing torch. The handles must select boxes."""
    import igl
    import numpy as np
    import yaml
    from scipy.spatial.transform import Rotation

    from iarap.formats.shape_io import read_shape, write_mesh

    shape = read_shape(mesh_path)
    handle_indices = []
    targets = []
    for handle in yaml.safe_load(handles_path.read_text())["handles"]:
        lower, upper = handle["select"]["box"]
        indices = np.flatnonzero(((lower <= shape.vertices) & (shape.vertices <= upper)).all(1))
        points = shape.vertices[indices]
        centroid = points.mean(0)
        axis_angle = handle.get("rotate", {"axis": [0, 0, 1], "degrees": 0})
        rotation = Rotation.from_rotvec(np.multiply(axis_angle["axis"], axis_angle["degrees"]), degrees=True)
        handle_indices.append(indices)
        targets.append(rotation.apply(points - centroid) + centroid + handle.get("translate", 0))

    faces = shape.faces.astype(np.int64)
    arap_data = igl.ARAPData()
    arap_data.max_iter = ARAP_ITERATIONS
    arap_data.energy = igl.ARAP_ENERGY_TYPE_SPOKES_AND_RIMS
    igl.arap_precomputation(
        shape.vertices, faces, 3, np.concatenate(handle_indices).astype(np.int32), arap_data
    )
    write_mesh(igl.arap_solve(np.vstack(targets), arap_data, shape.vertices), faces, output_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, nargs="+", default=DEFAULT_VERTEX_COUNTS)
    parser.add_argument("--peer-up-to", type=int, default=300_000, help="the largest vertex count for libigl")
    parser.add_argument("--peer", type=Path, nargs=3, help=argparse.SUPPRESS)  # runs libigl in a subprocess
    arguments = parser.parse_args()
    if arguments.peer:
        run_libigl_arap(*arguments.peer)
        return
    print_header("Vertices", "iarap (s)", "iarap (GB)", "libigl (s)", "libigl (GB)", "Time ratio")
    for vertex_count in arguments.vertices:
        with tempfile.TemporaryDirectory() as directory:
            input_paths = make_worm(Path(directory), vertex_count)
            output_path = Path(directory, "posed.ply")
            usage = measure_command(*IARAP_COMMAND, "deform", *input_paths, "-o", output_path)
            if vertex_count > arguments.peer_up_to:
                print_row(vertex_count, *usage, "", "", "")
                continue
            libigl_usage = measure_command(sys.executable, __file__, "--peer", *input_paths, output_path)
            print_row(vertex_count, *usage, *libigl_usage, usage.seconds / libigl_usage.seconds)


if __name__ == "__main__":
    main()
