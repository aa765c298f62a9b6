"""The fit job: fit a neural SDF to a mesh, a point cloud or another field."""

from typing import Any

import numpy as np
from PIL import Image

from iarap.config.schema import FitConfig, FittingSection
from iarap.datamodules import SdfDataModule
from iarap.formats.weights import check_field_output, write_weights
from iarap.geometry.bounds import compute_bbox_diagonal
from iarap.geometry.mesh.core import Mesh
from iarap.jobs.job import Job
from iarap.jobs.training import run_training_stage
from iarap.metrics.fit_quality import measure_fit_quality
from iarap.models.fields.neural import NeuralField
from iarap.rendering import layout, rasterizer
from iarap.rendering.cameras import Camera, View
from iarap.results import FitResult
from iarap.runs.recorder import ResultMedia
from iarap.runtime.determinism import reserve_generator
from iarap.shapes.base import Shape
from iarap.shapes.loading import load_shape
from iarap.shapes.solids import SolidField
from iarap.training.modules import FitModule

IMAGE_MESH_RESOLUTION = 192  # the grid resolution of the mesh in the run's image


def _render_fit_errors(surface: Mesh, reference: SolidField, view: View) -> Image.Image:
    """Render the fitted `surface`, and its distance from the zero level set of `reference`."""
    percent_errors = (
        100 * np.abs(reference.sample(surface.vertices)) / compute_bbox_diagonal(surface.vertices)
    )
    color_scale_max = layout.compute_color_scale_max(percent_errors)
    error_colors = layout.apply_colormap(percent_errors, color_scale_max)
    camera = Camera.from_best_view([surface.vertices], view=view)
    surface_image, error_image = rasterizer.render_mesh(
        surface, camera, [rasterizer.SURFACE_COLOR, error_colors]
    )
    panels = [("Zero set", surface_image), ("Error map", error_image)]
    return layout.compose_panel_grid(panels, len(panels), ("distance, % of the diagonal", color_scale_max))


def fit_field(job: Job[Any], fitting: FittingSection, shape: Shape) -> NeuralField:
    """Fit a neural SDF to `shape` with the settings in `fitting`."""
    seed = job.config.seed
    data = SdfDataModule(shape, seed, job.config.trainer.measure_every, **vars(fitting.data))
    job.recorder.notes += shape.solid.repair_notes
    with reserve_generator(seed):
        field = fitting.model()
    module = fitting.build_module(FitModule, field, seed)
    run_training_stage(job, fitting, "Fitting", module, data)
    return field.set_placement(**data.sampler.placement)


def run_fit_job(job: Job[FitConfig], shape_source: Any) -> FitResult:
    """Run the fit job on the `shape` argument of `iarap.fit`."""
    shape = load_shape(shape_source)
    job.set_input_digest(shape.fingerprint)
    if job.output_path:
        check_field_output(job.output_path, shape.paths)
    solid = shape.solid  # This raises if the shape has no interior.
    job.start_recording()

    field = fit_field(job, job.config, shape)
    result = FitResult(metrics=measure_fit_quality(field, solid), field=field)
    if job.recorder.directory:
        write_weights(field, job.recorder.directory.field_path)
    job.save_output(result)
    media = None
    if job.recorder.needs_media:
        surface = field.extract(IMAGE_MESH_RESOLUTION).transform_vertices(
            solid.normalization.normalize_points
        )
        media = ResultMedia(_render_fit_errors(surface, solid.field, job.config.view), surface)
    job.record_result(result, media)
    field.cpu()
    return result
