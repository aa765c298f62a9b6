"""The subcommands of `iarap` and their arguments. Each docstring is the command's help text."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import iarap
from iarap.cli.output import print_result, print_written_paths

app = typer.Typer(
    help="Re-pose meshes and neural SDFs as rigidly as possible, and morph shapes at constant volume.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ShapeArgument = Annotated[
    Path, typer.Argument(help="A mesh, points or splats (OBJ, PLY, STL, OFF, glTF, GLB, XYZ), or a field.")
]
OutputOption = Annotated[
    Path, typer.Option("-o", "--out", help="The output file. Its suffix selects the format.")
]
OutputDirectoryOption = Annotated[Path, typer.Option("-o", "--out", help="The output directory.")]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Settings, such as steps=500 or model=invertible.", show_default=False
    ),
]
RunDirectoryOption = Annotated[
    Path | None, typer.Option(help="The run directory, which must be new or empty.")
]
ConfigDirectoryOption = Annotated[Path | None, typer.Option(help="A directory of additional Hydra configs.")]
ClipOption = Annotated[Path | None, typer.Option(help="Also write the animation as one .glb or .gltf file.")]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Resume an interrupted run.")]


@app.command()
def demo(out: OutputDirectoryOption = Path("demo"), overrides: OverridesArgument = None) -> None:
    """Generate a humanoid mesh and a handle file, and pose the mesh."""
    from iarap.cli.commands import reserve_demo_output, write_demo_inputs

    with reserve_demo_output(out) as posed_path:
        shape_path, handles_path = write_demo_inputs(out)
        print_written_paths([shape_path, handles_path])
        deform(shape_path, handles_path, posed_path, overrides)


@app.command()
def deform(
    shape: ShapeArgument,
    handles: Annotated[Path, typer.Argument(help="A YAML or JSON file of handles.")],
    out: OutputOption,
    overrides: OverridesArgument = None,
    run: RunDirectoryOption = None,
    resume: ResumeOption = False,
    frames: Annotated[
        int | None, typer.Option(help="Also write this number of frames from rest to the pose, and a GIF.")
    ] = None,
    clip: ClipOption = None,
    config_dir: ConfigDirectoryOption = None,
) -> None:
    """Pose a mesh, points, splats or a field. By default, a run directory is created next to the output."""
    from iarap.runs.directory import RunDirectory

    with (
        nullcontext(RunDirectory(run))
        if run
        else RunDirectory.allocate_directory(out.parent / out.stem, resume)
    ) as run_directory:
        result = iarap.deform(
            shape,
            handles,
            *(overrides or ()),
            frames=frames,
            out=out,
            run=run_directory.path,
            clip=clip,
            resume=resume,
            progress=True,
            config_dir=config_dir,
        )
        print_result(result)


@app.command()
def edit(
    shape: ShapeArgument,
    handles: Annotated[
        Path | None,
        typer.Argument(help="The handle file that Save writes, loaded if it exists. [default: a download]"),
    ] = None,
    overrides: OverridesArgument = None,
    out: Annotated[
        Path | None, typer.Option("-o", "--out", help="The file that Export writes. [default: a download]")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="The port on 127.0.0.1. [default: 8080, or the next free port]")
    ] = None,
) -> None:
    """Select handles and pose a mesh, points, splats or a field interactively in the browser."""
    from iarap.cli.commands import run_editor

    run_editor(shape, handles, out, port, overrides or [])


@app.command()
def apply(
    run: Annotated[Path, typer.Argument(help="A run directory, its map, or a deformed field.")],
    shape: Annotated[Path, typer.Argument(metavar="INPUT", help="A mesh, a point cloud or a field.")],
    out: OutputOption,
    inverse: Annotated[bool, typer.Option("--inverse", help="Map posed points back to rest.")] = False,
) -> None:
    """Apply a saved deformation to any mesh or points."""
    output = iarap.apply(run, shape, out, inverse)
    print_written_paths(output.paths, output.notes)


@app.command()
def fit(
    shape: Annotated[Path, typer.Argument(help="A mesh or a point cloud.")],
    out: OutputOption,
    overrides: OverridesArgument = None,
    run: RunDirectoryOption = None,
    resume: ResumeOption = False,
    config_dir: ConfigDirectoryOption = None,
) -> None:
    """Fit a neural SDF, and store it as one .safetensors file."""
    result = iarap.fit(
        shape, *(overrides or ()), out=out, run=run, resume=resume, progress=True, config_dir=config_dir
    )
    print_result(result)


@app.command()
def morph(
    shape: Annotated[Path, typer.Argument(metavar="A", help="A mesh, a field, a point cloud or a PNG.")],
    target: Annotated[Path, typer.Argument(metavar="B", help="The target shape.")],
    out: OutputDirectoryOption,
    overrides: OverridesArgument = None,
    frames: Annotated[
        int | None, typer.Option(help="The number of frames, including A and B. [default: 13]")
    ] = None,
    align: Annotated[bool, typer.Option("--align", help="Align the principal axes first.")] = False,
    landmarks: Annotated[
        Path | None, typer.Option(help="A file with a point on A and its counterpart on B on each line.")
    ] = None,
    clip: ClipOption = None,
    resume: ResumeOption = False,
    config_dir: ConfigDirectoryOption = None,
) -> None:
    """Morph one solid into another. The output directory must be new or empty, and is the run directory."""
    from iarap.config.overrides import get_override_key, reject_conflicting_overrides

    overrides = overrides or []
    option_overrides = []
    if align:
        option_overrides.append("align=true")
    if frames is not None:
        option_overrides.append(f"frames={frames}")
    reject_conflicting_overrides(
        [get_override_key(override) for override in overrides],
        [get_override_key(override) for override in option_overrides],
    )
    result = iarap.morph(
        shape,
        target,
        *overrides,
        *option_overrides,
        landmarks=landmarks,
        run=out,
        clip=clip,
        resume=resume,
        progress=True,
        config_dir=config_dir,
    )
    print_result(result)


@app.command()
def extract(
    field: Annotated[Path, typer.Argument(help="A field or a morph, or its run directory.")],
    out: OutputOption,
    resolution: Annotated[int, typer.Option(help="The number of grid samples along the longest axis.")] = 256,
    level: Annotated[float, typer.Option(help="The isovalue, in input coordinates.")] = 0.0,
    time: Annotated[float | None, typer.Option(help="For a morph: the time, from 0 to 1.")] = None,
) -> None:
    """Extract a level set of a field as a mesh."""
    output = iarap.extract(field, out, resolution, level, time)
    print_written_paths(output.paths, output.notes)


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False
)
def train(context: typer.Context) -> None:
    """Run or sweep (-m) any job from Hydra overrides: shape=PATH handles=PATH ..."""
    from iarap.cli.train import run_hydra

    run_hydra(context.args)


@app.command()
def evaluate(
    paths: Annotated[
        list[Path], typer.Argument(help="Run or sweep directories, or a rest mesh followed by posed meshes.")
    ],
    out: OutputDirectoryOption,
    up: Annotated[str | None, typer.Option(help="The up axis: x, y, z, -x, -y or -z.")] = None,
    azimuth: Annotated[
        float | None, typer.Option(help="The camera's angle around the up axis, in degrees.")
    ] = None,
    elevation: Annotated[
        float | None, typer.Option(help="The camera's angle above the horizon, in degrees.")
    ] = None,
) -> None:
    """Compare results in a table, plots and error maps."""
    from iarap.cli.commands import print_evaluation_report

    print_evaluation_report(paths, out, {"up": up, "azimuth": azimuth, "elevation": elevation})
