"""Measure the cold-start wall time of every feature through each interface, on a small and a large input."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from common import IARAP_COMMAND, REPOSITORY_ROOT, make_worm, measure_command, print_header, print_row

TRAIN_COMMAND = (sys.executable, REPOSITORY_ROOT / "train.py")
INTERFACES = ("command", "train.py", "API")

type Command = tuple[object, ...] | None  # None if the interface lacks the feature
type FeatureCommands = tuple[Command, Command, Command]  # one for each of `INTERFACES`


def build_api_command(statement: str) -> Command:
    return sys.executable, "-c", f"import iarap; {statement}"


def build_deform_commands(shape: str, run_name: str) -> FeatureCommands:
    return (
        (*IARAP_COMMAND, "deform", shape, "worm.yaml", "-o", f"{run_name}.ply", "--run", run_name),
        (*TRAIN_COMMAND, f"shape={shape}", "handles=worm.yaml"),
        build_api_command(f"iarap.deform('{shape}', 'worm.yaml').save('api.ply')"),
    )


def build_feature_commands() -> dict[str, FeatureCommands]:
    """Return the commands of each feature, in order. Later features read the outputs of earlier ones."""
    return {
        "help": ((*IARAP_COMMAND, "--help"), (*TRAIN_COMMAND, "--help"), None),
        "deform a mesh": build_deform_commands("worm.ply", "posed"),
        "apply": (
            (*IARAP_COMMAND, "apply", "posed", "worm.ply", "-o", "applied.ply"),
            None,
            build_api_command("iarap.apply('posed', 'worm.ply', 'api.ply')"),
        ),
        "evaluate": (
            (*IARAP_COMMAND, "evaluate", "worm.ply", "posed.ply", "-o", "report"),
            (sys.executable, REPOSITORY_ROOT / "evaluate.py", "paths=[worm.ply,posed.ply]", "out=report"),
            build_api_command("iarap.evaluate(['worm.ply', 'posed.ply'], 'report')"),
        ),
        "animate, 13 frames": (
            (*IARAP_COMMAND, "deform", "worm.ply", "worm.yaml", "-o", "frames.ply", "--frames", 13),
            (*TRAIN_COMMAND, "shape=worm.ply", "handles=worm.yaml", "animation.frames=13"),
            build_api_command("iarap.deform('worm.ply', 'worm.yaml', frames=13, out='api.ply')"),
        ),
        "fit": (
            (*IARAP_COMMAND, "fit", "worm.ply", "-o", "worm.safetensors"),
            (*TRAIN_COMMAND, "model=sdf", "shape=worm.ply"),
            build_api_command("iarap.fit('worm.ply').save('api.safetensors')"),
        ),
        "extract": (
            (*IARAP_COMMAND, "extract", "worm.safetensors", "-o", "surface.ply"),
            None,
            build_api_command("iarap.extract('worm.safetensors', 'api.ply')"),
        ),
        "deform a field": build_deform_commands("worm.safetensors", "bent"),
        "morph": (
            (*IARAP_COMMAND, "morph", "worm.ply", "posed.ply", "-o", "morph", "model=morph"),
            (*TRAIN_COMMAND, "model=morph", "shape=worm.ply", "target=posed.ply"),
            build_api_command("iarap.morph('worm.ply', 'posed.ply', 'model=morph', out='api_morph')"),
        ),
    }


def measure_sweep(directory: Path) -> None:
    """Print the time of a 3 x 3 sweep, and that of the same nine jobs as separate commands."""
    radii = ("0.01", "0.03", "0.1")
    densities = ("4", "7", "12")

    def measure_training(*arguments: str) -> float:
        command = (*TRAIN_COMMAND, "shape=worm.ply", "handles=worm.yaml", *arguments)
        return measure_command(*command, working_directory=directory).seconds

    sweep_seconds = measure_training(
        "-m", f"data.radius={','.join(radii)}", f"data.density={','.join(densities)}"
    )
    separate_seconds = sum(
        measure_training(f"data.radius={radius}", f"data.density={density}")
        for radius in radii
        for density in densities
    )
    ratio = separate_seconds / sweep_seconds
    print_row("3 x 3 sweep", "", "", sweep_seconds, f"nine commands take {ratio:.2f} times as long")


def measure_features(directory: Path, vertex_count: int, skipped: list[str]) -> None:
    """Print a row for each feature. `skipped` holds the names of features and interfaces to omit."""
    for feature, commands in build_feature_commands().items():
        if feature in skipped:
            continue
        cells: list[float | str] = []
        for interface, command in zip(INTERFACES, commands, strict=True):
            if command is None or interface in skipped:
                cells.append("")
            else:
                cells.append(measure_command(*command, working_directory=directory).seconds)
        print_row(feature, vertex_count, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, nargs="+", default=[100_000, 1_000_000])
    skippable_names = [*build_feature_commands(), "sweep", "train.py", "API"]
    parser.add_argument("--skip", nargs="+", default=[], choices=skippable_names)
    arguments = parser.parse_args()
    print_header("Feature", "Vertices", "Command (s)", "Script (s)", "API (s)")
    for vertex_count in arguments.vertices:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            mesh_path, _ = make_worm(directory, vertex_count)
            shutil.move(mesh_path, directory / "worm.ply")
            measure_features(directory, vertex_count, arguments.skip)
            if "sweep" not in arguments.skip and vertex_count == arguments.vertices[0]:
                measure_sweep(directory)


if __name__ == "__main__":
    main()
