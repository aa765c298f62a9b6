"""The deform job: pose a shape with its handles, then measure and write the result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import igl
import numpy as np

from iarap.config.schema import DeformConfig
from iarap.errors import InputError
from iarap.formats.frames import get_frame_directory_and_suffix
from iarap.formats.shape_io import check_clip_output
from iarap.formats.weights import write_weights
from iarap.geometry.mesh.core import Mesh
from iarap.handles.parsing import load_handles
from iarap.jobs.animation import check_frames_directory
from iarap.jobs.deform_result import (
    DeformationResult,
    build_deformation_result,
    build_result_preview,
    check_posed_output,
)
from iarap.jobs.job import Job
from iarap.metrics.history import build_error_columns
from iarap.models.maps.base import Map
from iarap.models.serialization import serialize_module
from iarap.rendering import layout
from iarap.runs.recorder import ResultMedia
from iarap.runtime.determinism import reserve_generator
from iarap.runtime.torch_threads import set_torch_threads
from iarap.shapes.base import Shape
from iarap.shapes.loading import load_shape
from iarap.shapes.types import FieldShape, MeshShape
from iarap.solvers.problem import Problem, Solution, Solver, build_problem
from iarap.training.samplers.patches import check_density

MAX_SUBDIVIDED_FACES = 100_000_000


def _subdivide_shape(shape: Shape, subdivision_count: int) -> MeshShape:
    """Split each triangle of `shape` into four, `subdivision_count` times."""
    if not isinstance(shape, MeshShape):
        raise InputError(f"{shape.name}: subdivide={subdivision_count} needs a mesh. Remove the setting.")
    face_count = len(shape.mesh.faces) * 4**subdivision_count
    if face_count > MAX_SUBDIVIDED_FACES:
        raise InputError(
            f"{shape.name}: subdivide={subdivision_count} gives {face_count:,} faces, "
            f"expected at most {MAX_SUBDIVIDED_FACES:,}. Lower it."
        )
    mesh = Mesh(*igl.upsample(shape.mesh.vertices, shape.mesh.faces.astype(np.int64), subdivision_count))
    return MeshShape(shape.name, mesh, path=shape.path)


def build_model(config: DeformConfig) -> Map | Solver:
    """Instantiate and validate the `model` section of `config`, which is an untrained map or a solver."""
    with reserve_generator(config.seed):
        model = config.model()
    if isinstance(model, Map) and config.optimizer:
        config.loss().check_compatibility(model, config.data)
    elif config.optimizer or not isinstance(model, Solver):
        raise InputError(
            f"The model {config.model.name} is not a map that can be trained. Subclass iarap.Map."
        )
    elif config.data:
        check_density(config.data, requires_triangles=True)
    return model


def _check_outputs(
    job: Job[DeformConfig], shape: Shape, is_invertible: bool, input_paths: list[Path]
) -> None:
    """Raise InputError if the output, frames or clip of `job` are not writable, or are in `input_paths`."""
    frame_count = job.config.animation.frames
    if job.output_path:
        check_posed_output(shape, is_invertible, job.output_path, input_paths)
    if job.output_path and frame_count:
        directory, suffix = get_frame_directory_and_suffix(job.output_path)
        check_frames_directory(shape, directory, suffix, frame_count, input_paths)
    if job.clip_path:
        check_clip_output(job.clip_path, [*shape.paths, *input_paths])
        if job.output_path and job.output_path.resolve() == job.clip_path.resolve():
            raise InputError(f"{job.clip_path}: is the output too. Choose another path for the clip.")


def _build_network_solver(job: Job[DeformConfig], network: Map, shape: Shape) -> Solver:
    """Return a solver that trains `network` within `job`."""
    # These modules import Lightning, which the other solvers do not need.
    from iarap.jobs.fit import fit_field
    from iarap.jobs.training import run_training_stage
    from iarap.training.callbacks import DistortionMonitor
    from iarap.training.modules import DeformModule
    from iarap.training.network_solver import NetworkSolver

    def train_network(module: Any, data: Any, *, callbacks: Sequence[Any]) -> None:
        all_callbacks = [DistortionMonitor(), *callbacks]
        run_training_stage(job, job.config, "Deforming", module, data, callbacks=all_callbacks)

    config = job.config
    needs_field = config.fit_first and not isinstance(shape, FieldShape)
    return NetworkSolver(
        module=config.build_module(DeformModule, network, config.seed),
        train_function=train_network,
        epoch_steps=config.trainer.measure_every,
        fit_field=partial(fit_field, job, config.fit, shape) if needs_field else None,
    )


def _solve_problem(job: Job[DeformConfig], model: Map | Solver, problem: Problem) -> Solution:
    if isinstance(model, Map):
        return _build_network_solver(job, model, problem.shape).solve(problem)
    # These solvers use tensors that are too small to benefit from multithreading.
    with set_torch_threads(1 if job.config.trainer.threads == "auto" else None):
        return model.solve(problem)


def _store_models(job: Job[DeformConfig], result: DeformationResult) -> None:
    """Write `result.map` and, unless it is None, `result.field` to the run directory of `job`."""
    directory = job.recorder.directory
    if not directory:
        return
    if serialize_module(result.map):
        write_weights(result.map, directory.map_path)
    else:
        job.recorder.notes.append(
            "The map is not stored in the run: its class needs a `kind`, and JSON-serializable settings."
        )
    if result.field and serialize_module(result.field):
        write_weights(result.field, directory.field_path)


def _create_animation_and_media(
    job: Job[DeformConfig], result: DeformationResult, problem: Problem
) -> ResultMedia | None:
    """Add an animation to `result` if `job` requests one, and render the pose if `job` records media."""
    config = job.config
    recorder = job.recorder
    if not (config.is_animated or recorder.needs_media):
        return None
    preview = replace(build_result_preview(result, problem.constraints), view=config.view)
    if config.is_animated:
        from iarap.jobs.animate import create_animation

        result.animation = create_animation(job, result, problem.constraints, preview)
    if recorder.directory:
        preview.save(recorder.directory.preview_path)
    if not recorder.needs_media:
        return None
    colors = layout.apply_colormap(preview.strain, preview.color_scale_max)
    return ResultMedia(preview.render_image(), Mesh(preview.posed, preview.faces), colors)


def _move_result_to_cpu(result: DeformationResult) -> None:
    result.map.cpu()
    if isinstance(result.shape, FieldShape):
        result.shape.field.cpu()
    if result.animation:
        result.animation.paths.cpu()


def run_deform_job(job: Job[DeformConfig], shape_source: Any, handle_source: Any) -> DeformationResult:
    """Run the deform job on the `shape` and `handles` arguments of `iarap.deform`."""
    config = job.config
    handle_file = load_handles(handle_source)
    shape = load_shape(shape_source)
    model = build_model(config)
    if config.subdivide:
        shape = _subdivide_shape(shape, config.subdivide)
        job.recorder.notes.append(
            "The subdivided mesh has only vertices and faces: no colors, UVs or materials."
        )
    job.set_input_digest([*shape.fingerprint, *handle_file.compute_fingerprint(shape)])
    _check_outputs(job, shape, getattr(model, "invertible", False), handle_file.paths)
    handles = handle_file.bind_entries(shape)
    if config.fit_first and isinstance(model, Map) and not isinstance(shape, FieldShape):
        _ = shape.solid  # This raises if the shape has no interior.
    job.start_recording()

    problem = build_problem(
        shape,
        handles,
        config.data,
        steps=config.steps,
        seed=config.seed,
        rigid_start=config.rigid_start,
        record_errors=True,
    )
    solution = _solve_problem(job, model, problem)
    job.recorder.notes += solution.notes
    result = build_deformation_result(
        shape, problem.constraints, solution, config.resolution, job.device, config.subdivide
    )
    result.metrics |= solution.metrics
    if solution.history:
        *earlier_rows, last_row = solution.history
        job.recorder.log_history([*earlier_rows, last_row | build_error_columns(result.metrics)])

    _store_models(job, result)
    job.save_output(result)
    media = _create_animation_and_media(job, result, problem)
    job.record_result(result, media)
    _move_result_to_cpu(result)
    return result
