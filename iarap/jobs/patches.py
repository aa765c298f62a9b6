"""The patch study job, which exports patches and compares their error with marching cubes (Figure 10)."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from iarap.config.schema import PatchStudyConfig
from iarap.formats.atomic import check_path_writable
from iarap.formats.output_writer import WriteResult
from iarap.formats.shape_io import check_shape_output, write_mesh
from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh, sample_faces
from iarap.geometry.patches.meshing import (
    Patches,
    build_triangle_patches,
    compute_level_errors,
    compute_mean_edge_length,
    compute_off_level_fraction,
)
from iarap.jobs.job import Job
from iarap.models.fields.base import NormalizedField
from iarap.models.fields.mesh import MeshField
from iarap.rendering.cameras import Camera, View
from iarap.rendering.patches import merge_patches, render_patch_panels
from iarap.results import Result
from iarap.runs.recorder import ResultMedia
from iarap.shapes.base import Shape
from iarap.shapes.loading import load_shape
from iarap.shapes.types import FieldShape
from iarap.training.samplers.patches import PatchSampler, check_density

MEASURED_TRIANGLE_COUNT = 50_000  # the marching cubes triangles on which the error is measured
CALIBRATION_PATCH_COUNT = 400  # the maximum number of patches with which the radius is calibrated
CALIBRATION_ITERATIONS = 4
OFF_LEVEL_TOLERANCE = 0.01  # as a fraction of the mean edge length
CPU = torch.device("cpu")


@dataclass(kw_only=True, repr=False)
class PatchStudyResult(Result):
    """All patches as one `mesh` in input coordinates. Its vertex `colors` (V, 3) identify the patches."""

    mesh: Mesh
    colors: Array

    def save(self, path: str | os.PathLike[str]) -> WriteResult:
        return write_mesh(self.mesh.vertices, self.mesh.faces, Path(path), self.colors)


def _build_patches(sampler: PatchSampler, patch_counts: list[int], **changed_settings: Any) -> Patches:
    """Build patches with `sampler`, temporarily overriding its settings with `changed_settings`.

    `patch_counts` are the numbers of surface, near and far patches. Every call uses the same disk, and calls
    with the same `patch_counts` use the same centers.
    """
    original_settings = sampler.settings
    sampler.settings = replace(original_settings, **changed_settings)
    patches = sampler.build_patches(patch_counts, sampler.create_generator(CPU))
    sampler.settings = original_settings
    return patches


def calibrate_patch_radius(sampler: PatchSampler, patch_count: int, edge_length: float) -> float:
    """Return the radius at which `patch_count` projected patches of `sampler` have a mean `edge_length`."""
    radius = edge_length
    for _ in range(CALIBRATION_ITERATIONS):
        patches = _build_patches(sampler, [patch_count, 0, 0], radius=radius)
        radius *= edge_length / compute_mean_edge_length(patches)
    return radius


def _extract_marching_cubes_mesh(shape: Shape, resolution: int) -> Mesh:
    """Return the marching cubes mesh of `shape` at `resolution`, in normalized coordinates."""
    if isinstance(shape, FieldShape):
        return NormalizedField(shape.field, shape.normalization).extract(resolution)
    return MeshField(shape.proxy).extract(resolution)


def _sample_triangle_patches(mesh: Mesh, seed: int) -> Patches:
    """Return random triangles of `mesh`, each as a patch on the zero level set."""
    sampled_faces = sample_faces(mesh, MEASURED_TRIANGLE_COUNT, np.random.default_rng(seed))
    corners = torch.from_numpy(mesh.vertices[sampled_faces]).float()
    return build_triangle_patches(corners, torch.zeros(len(corners)))


def _compute_mesh_edge_length(mesh: Mesh) -> float:
    """Return the mean edge length over the triangles of `mesh`."""
    edges = np.diff(mesh.vertices[mesh.faces[:, [0, 1, 2, 0]]], axis=1)
    return float(np.linalg.norm(edges, axis=2).mean())


def _render_patches(
    shape: Shape,
    view: View,
    sampler: PatchSampler,
    patch_counts: list[int],
    radius: float,
    projected: Patches,
) -> Image.Image:
    """Render the surface patches of `sampler` as flat disks of `radius`, next to the `projected` ones."""
    flat_patches = _build_patches(sampler, patch_counts, radius=radius, projections=0, retries=0)
    flat_vertices = flat_patches.vertices[: patch_counts[0]]
    camera = Camera.from_best_view([shape.proxy.vertices], view=view)
    return render_patch_panels(
        shape.proxy, flat_vertices.numpy(), projected.vertices.numpy(), projected.triangles.numpy(), camera
    )


def run_patch_study_job(job: Job[PatchStudyConfig], shape_source: Any) -> PatchStudyResult:
    """Build patches on the shape `shape_source`, and measure their distance from its level set.

    With `match_cubes`, the patches have the vertex count and mean edge length of a marching cubes mesh, whose
    triangles are measured too.
    """
    config = job.config
    shape = load_shape(shape_source)
    job.set_input_digest(shape.fingerprint)
    check_density(config.data, requires_triangles=True)
    sampler = PatchSampler.from_shape_surface(shape, config.data, config.seed)
    if job.output_path:
        check_shape_output(None, job.output_path)
        check_path_writable(job.output_path, shape.paths)
    job.start_recording()

    patch_counts = list(sampler.counts)
    radius = config.data.radius
    measured_patches: dict[str, Patches] = {}  # by the prefix of their metrics
    if config.match_cubes:
        cubes_mesh = _extract_marching_cubes_mesh(shape, config.data.resolution)
        measured_patches["cubes"] = _sample_triangle_patches(cubes_mesh, config.seed)
        cubes_edge_length = _compute_mesh_edge_length(cubes_mesh)
        surface_count = max(1, len(cubes_mesh.vertices) // config.data.density)
        patch_counts = [surface_count, 0, 0]
        radius = calibrate_patch_radius(
            sampler, min(surface_count, CALIBRATION_PATCH_COUNT), cubes_edge_length
        )
    patches = _build_patches(sampler, patch_counts, radius=radius)
    surface_patches = patches.select_patches(torch.arange(patch_counts[0]))
    measured_patches["patch"] = surface_patches

    scale = shape.normalization.scale
    patch_edge_length = compute_mean_edge_length(surface_patches)
    metrics: dict[str, Any] = {
        "radius": radius,
        "vertices": patches.vertices.shape[:2].numel(),
        "patch_edge": scale * patch_edge_length,
    }
    if config.match_cubes:
        metrics["cubes_edge"] = scale * cubes_edge_length
    generator = sampler.create_generator(CPU, 0)
    for prefix, measured in measured_patches.items():
        mean_error, max_error = compute_level_errors(sampler.field, measured, generator)
        metrics[f"{prefix}_error_mean"] = mean_error * scale
        metrics[f"{prefix}_error_max"] = max_error * scale
    metrics["off_level"] = 100 * compute_off_level_fraction(
        sampler.field.evaluate_with_gradient, surface_patches, OFF_LEVEL_TOLERANCE * patch_edge_length
    )

    normalized_mesh, colors = merge_patches(patches.vertices.double().numpy(), patches.triangles.numpy())
    mesh = normalized_mesh.transform_vertices(shape.normalization.denormalize_points)
    result = PatchStudyResult(metrics=metrics, mesh=mesh, colors=colors)
    job.save_output(result)
    image = None
    if job.recorder.needs_media:
        image = _render_patches(shape, config.view, sampler, patch_counts, radius, surface_patches)
    job.record_result(result, ResultMedia(image, normalized_mesh, colors / 255))
    return result
