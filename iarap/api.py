"""The Python API. A call prints and writes nothing unless requested, and restores any global state.

Only the functions that train import Lightning, so that the others start faster.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iarap.errors import InputError
from iarap.formats.output_writer import WriteResult
from iarap.formats.weights import read_model, write_model
from iarap.jobs.apply import apply_deformation
from iarap.jobs.extract import extract_level_set
from iarap.models.fields.base import DEFAULT_RESOLUTION
from iarap.models.serialization import Storable
from iarap.runs.directory import RunDirectory

if TYPE_CHECKING:
    from iarap.config.schema import Config
    from iarap.evaluation.report import EvaluationReport
    from iarap.jobs.deform_result import DeformationResult
    from iarap.morphing.result import MorphResult
    from iarap.results import FitResult

PathLike = str | os.PathLike[str]

# The top-level keys that are not specific to the level-set method. Any other one selects `model=morph`.
GENERAL_MORPH_KEYS = ("frames", "steps", "seed", "name", "trainer", "logger", "callbacks", "view")


def _parse_path_argument(value: PathLike) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(
            f"Expected a path, not a {type(value).__name__}. Save the object, and pass the file's path."
        )
    return Path(value)


def _select_morph_model(inputs: Mapping[str, Any], overrides: Sequence[str]) -> str:
    """Return `matched` if the meshes in `inputs` have the same faces, and `morph` otherwise.

    Landmarks, or `overrides` outside `GENERAL_MORPH_KEYS`, always select `morph`, the level-set method.
    """
    from iarap.morphing.matched import load_matched_meshes

    top_level_keys = {re.split(r"[.=]", override.lstrip("+"))[0] for override in overrides}
    if "landmarks" in inputs or not top_level_keys.issubset(GENERAL_MORPH_KEYS):
        return "morph"
    return "matched" if load_matched_meshes(inputs["shape"], inputs["target"]) else "morph"


def _build_job_config(
    job_name: str,
    inputs: Mapping[str, Any],
    overrides: Sequence[str],
    frame_count: int | None,
    config_dir: PathLike | None,
) -> "Config":
    """Compose the config of `job_name` from its default model and `overrides`, which may replace it."""
    from iarap.config.compose import build_config

    if frame_count is not None:
        overrides = [*overrides, f"animation.frames={frame_count}"]
    if job_name == "morph":
        default_model = _select_morph_model(inputs, overrides)
    else:
        default_model = "auto" if job_name == "deform" else "sdf"
    return build_config(
        [f"model={default_model}", *overrides],
        inputs["shape"],
        Path(config_dir) if config_dir else None,
        handles=inputs.get("handles"),
    )


def _restore_job_config(run_directory: RunDirectory, frame_count: int | None) -> "Config":
    """Return the config that the run in `run_directory` was started with, without its output paths."""
    from iarap.config.compose import restore_config

    stored: dict[str, Any] = run_directory.read_config() | {"out": None, "clip": None}
    if frame_count is not None and "animation" in stored:
        stored["animation"]["frames"] = frame_count
    return restore_config(stored, run_directory.config_path)


def _configure_and_run_job(
    job_name: str,
    inputs: Mapping[str, Any],
    overrides: Sequence[str],
    frame_count: int | None = None,
    /,
    out: PathLike | None = None,
    run: PathLike | None = None,
    clip: PathLike | None = None,
    resume: bool = False,
    progress: bool = False,
    config_dir: PathLike | None = None,
    **settings: Any,
) -> Any:
    """Run the job called `job_name` on `inputs`, which are paths or objects by config key.

    `frame_count` and the keyword arguments are the `frames` and `options` of `deform`. A job that is resumed
    without any `overrides` or `settings` uses its stored config.
    """
    from iarap.config.overrides import (
        format_overrides,
        get_override_key,
        reject_conflicting_overrides,
        reject_unused_overrides,
    )
    from iarap.jobs.job import run_job

    overrides = [*overrides, *format_overrides(settings)]
    override_keys = [get_override_key(override) for override in overrides]
    arguments = {**inputs, "out": out, "run": run, "clip": clip, "animation.frames": frame_count}
    argument_keys = [key for key, value in arguments.items() if value is not None]
    reject_conflicting_overrides(override_keys, argument_keys)
    if resume and run is None:
        raise InputError("There is no run to resume. Specify its directory with --run.")

    run_directory = RunDirectory(Path(run)) if run else None
    if resume and not overrides and run_directory and run_directory.config_path.exists():
        config = _restore_job_config(run_directory, frame_count)
    else:
        config = _build_job_config(job_name, inputs, overrides, frame_count, config_dir)
    if config.job != job_name:
        raise InputError(
            f"The model {config.model.name} does not {job_name}. Choose another model, or omit `model`."
        )

    paths: dict[str, Any] = {
        key: os.fspath(value)
        for key, value in arguments.items()
        if key != "animation.frames" and isinstance(value, str | os.PathLike)
    }
    config = replace(config, resume=config.resume or resume, **paths)
    reject_unused_overrides([*override_keys, "clip"] if clip else override_keys, config)
    return run_job(config, progress, **inputs)


def deform(
    shape: Any, handles: Any, *overrides: str, frames: int | None = None, **options: Any
) -> "DeformationResult":
    """Deform `shape` as rigidly as possible, so that it satisfies `handles`.

    Args:
        shape: A path, a Trimesh, `(vertices, faces)`, points, a field, a callable SDF or `(grid, bounds)`.
        handles: The path of a handle file, or its content as a dict or a list.
        overrides: Settings as Hydra overrides, such as `"data.radius=0.02"`.
        frames: If given, the result has an `animation` with this number of frames from rest to the pose.
        options: Settings as keywords, such as `steps=500` or `data={"radius": 0.02}`. Also the paths `out`,
            `run` and `clip`, which are written only if given; `resume`; `progress`, which shows a progress
            bar; and `config_dir`.

    Returns:
        The result, with `vertices`, `faces`, `map`, `field`, `metrics`, `warning` and `save(path)`.

    Example:
        iarap.deform("figure.ply", "handles.yaml", model="invertible").save("posed.glb")
    """
    inputs = {"shape": shape, "handles": handles}
    return _configure_and_run_job("deform", inputs, overrides, frames, **options)


def fit(shape: Any, *overrides: str, **options: Any) -> "FitResult":
    """Fit a neural SDF to `shape`.

    Args:
        shape: Any shape that `deform` accepts. Points may be given as `(points, normals)`.
        overrides, options: As for `deform`.

    Returns:
        The result, with `field`, `metrics` and `save(path)`.

    Example:
        distances = iarap.fit("figure.ply").field(points)
    """
    return _configure_and_run_job("fit", {"shape": shape}, overrides, **options)


def morph(shape: Any, target: Any, *overrides: str, landmarks: Any = None, **options: Any) -> "MorphResult":
    """Morph the solid `shape` into `target` at constant volume.

    Args:
        shape, target: Any shapes that `fit` accepts or, in 2D, a PNG or polygons (N, 2).
        landmarks: A path, or point pairs (L, 2, D), each with a point on `shape` and one on `target`.
        overrides, options: As for `deform`. `out` is a directory.

    Returns:
        The result, with `meshes`, `morph`, `metrics`, `save(directory)` and `save_clip(path)`.

    Example:
        vertices, faces = iarap.morph("chair.ply", "table.ply").morph.extract(0.5)
    """
    inputs = {"shape": shape, "target": target}
    if landmarks is not None:
        inputs["landmarks"] = landmarks
    return _configure_and_run_job("morph", inputs, overrides, **options)


def apply(run: PathLike, shape: PathLike, out: PathLike, inverse: bool = False) -> WriteResult:
    """Deform the file `shape` with the map stored in `run`, and write the result to `out`.

    Args:
        run: The path of a run directory, of its map, or of a deformed field.
        shape: The path of a mesh, a point cloud or a field.
        out: The output path.
        inverse: Whether to map posed points back to rest.

    Returns:
        The `paths` that were written, and `notes` on what a format conversion lost.

    Example:
        iarap.apply("posed.run", "figure_full.glb", "posed_full.glb")
    """
    return apply_deformation(
        _parse_path_argument(run), _parse_path_argument(shape), _parse_path_argument(out), inverse
    )


def extract(
    field: PathLike,
    out: PathLike,
    resolution: int = DEFAULT_RESOLUTION,
    level: float = 0.0,
    time: float | None = None,
) -> WriteResult:
    """Write a level set of a stored field, or a frame of a stored morph, as a mesh.

    Args:
        field: The path of the field or morph, or of its run directory.
        out: The output path.
        resolution: The number of grid samples along the longest axis.
        level: For a field, the isovalue in input coordinates.
        time: For a morph, the time from 0 to 1.

    Returns:
        The `paths` that were written, and `notes`.

    Example:
        iarap.extract("figure.safetensors", "figure.ply", resolution=384)
    """
    return extract_level_set(_parse_path_argument(field), _parse_path_argument(out), resolution, level, time)


def evaluate(
    paths: PathLike | Sequence[PathLike], out: PathLike | None = None, view: Mapping[str, Any] | None = None
) -> "EvaluationReport":
    """Compute the metrics of the results at `paths`, and compare them.

    Args:
        paths: Run directories, sweep directories, or a rest mesh followed by posed meshes.
        out: The output directory for tables and plots.
        view: The camera of the error maps, such as `{"up": "-z", "azimuth": 30, "elevation": 10}`. Each key
            is optional.

    Returns:
        A report, with `records`, `groups`, `table` and `warnings`.

    Example:
        mean, spread = iarap.evaluate("runs/patches").groups[0].statistics("angle")
    """
    from iarap.evaluation.records import parse_view
    from iarap.evaluation.report import evaluate_paths

    path_list = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not path_list:
        raise InputError("`paths` is empty. Specify run directories, a sweep directory or meshes.")
    output_directory = None if out is None else Path(out)
    input_paths = [_parse_path_argument(path) for path in path_list]
    return evaluate_paths(input_paths, output_directory, parse_view(view or {}))


def load(path: PathLike) -> Any:
    """Load the model stored at `path`, without executing any code from the file.

    Args:
        path: The path of a field, a map, a morph, or a `.pt` field of the paper's authors. For a run
            directory, its map is loaded, or its field if it has no map.

    Returns:
        A frozen torch module on the CPU, in input coordinates.

    Example:
        posed_points = iarap.load("posed.run")(points)
    """
    return read_model(_parse_path_argument(path))


def save(model: Storable, path: PathLike) -> None:
    """Write `model` to the safetensors file `path`.

    Args:
        model: A field, a map or a morph. A custom class needs a `kind`: see `Map`.
        path: The path of a `.safetensors` file.

    Example:
        iarap.save(result.map, "map.safetensors")
    """
    write_model(model, _parse_path_argument(path))
