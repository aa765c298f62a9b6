"""Compare the cold-start wall times of the slowest commands with those of another installation of iarap."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from common import IARAP_COMMAND, WORM_SCRIPT, make_worm, measure_command, print_header, print_row

DEFORM_ARGUMENTS = ("deform", "worm.ply", "worm.yaml")
# The other installation may be an older release, so only the public command line is used.
FEATURE_ARGUMENTS = {
    "Deform a mesh": (*DEFORM_ARGUMENTS, "-o", "posed.ply"),
    "Animate, 13 frames": (*DEFORM_ARGUMENTS, "-o", "frames.ply", "--frames", 13),
    "Apply to a million vertices with normals, GLB": ("apply", "posed.run", "large.glb", "-o", "out.glb"),
    "The same, OBJ": ("apply", "posed.run", "large.obj", "-o", "out.obj"),
    "Fit": ("fit", "worm.ply", "-o", "worm.safetensors"),
    "Deform the fitted field": ("deform", "worm.safetensors", "worm.yaml", "-o", "bent.ply"),
    "Morph by level sets": ("morph", "worm.ply", "posed.ply", "-o", "morph", "model=morph"),
}


def write_inputs(directory: Path) -> None:
    mesh_path, _ = make_worm(directory, 100_000)
    shutil.move(mesh_path, directory / "worm.ply")
    for name in ("large.glb", "large.obj"):
        measure_command(sys.executable, WORM_SCRIPT, 1_000_000, directory / name, "--normals")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_python", type=Path, help="the Python executable of the other installation")
    other_command = (parser.parse_args().other_python.absolute(), "-m", "iarap")
    print_header("Feature", "Seconds", "The other's", "Ratio")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "current")
        other_directory = Path(temporary_directory, "other")
        write_inputs(directory)
        shutil.copytree(directory, other_directory)
        for name, arguments in FEATURE_ARGUMENTS.items():
            seconds = measure_command(*IARAP_COMMAND, *arguments, working_directory=directory).seconds
            other_seconds = measure_command(
                *other_command, *arguments, working_directory=other_directory
            ).seconds
            print_row(name, seconds, other_seconds, seconds / other_seconds)


if __name__ == "__main__":
    main()
