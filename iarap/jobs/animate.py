"""The animation stage of a deform job, which trains the paths from rest to the pose."""

import numpy as np
import torch
from torch import Tensor

from iarap.config.schema import DeformConfig
from iarap.datamodules import SamplerDataModule
from iarap.formats.frames import get_frame_directory_and_suffix
from iarap.geometry.arrays import Array
from iarap.handles.constraints import Constraint
from iarap.jobs.animation import Animation
from iarap.jobs.deform_result import DeformationResult
from iarap.jobs.job import Job
from iarap.jobs.training import run_training_stage
from iarap.models.maps.deformation import Deformation
from iarap.models.maps.paths import apply_normalized_deformation
from iarap.rendering.previews import Preview
from iarap.runtime.determinism import reserve_generator
from iarap.training.interpolation import PATCH_POOL_SIZE, InterpolationSampler
from iarap.training.modules import StepModule
from iarap.training.samplers.patches import PatchSampler, PatchSettings

DEFAULT_CLIP_FRAME_COUNT = 49  # used if `animation.frames` is null
POINTS_PER_PINNED_HANDLE = 1000


@torch.no_grad()
def _map_points(deformation: Deformation, points: Tensor) -> Tensor:
    """Map normalized `points` (..., 3) on the device of `deformation`, and return them on the CPU."""
    flat_points = points.reshape(-1, 3).to(deformation.device)
    return apply_normalized_deformation(deformation, flat_points).cpu().view_as(points)


def _sample_pinned_points(constraints: list[Constraint]) -> Array:
    """Return points (N, 3) of `constraints` whose target equals their source, equally many per handle."""
    samples = [np.empty((0, 3))]
    for constraint in constraints:
        is_pinned = (constraint.sources == constraint.targets).all(1)
        pinned_points = constraint.sources[is_pinned]
        if len(pinned_points):
            indices = np.linspace(0, len(pinned_points) - 1, POINTS_PER_PINNED_HANDLE).round().astype(int)
            samples.append(pinned_points[indices])
    return np.vstack(samples)


@torch.inference_mode(False)
def _build_sampler(
    config: DeformConfig, result: DeformationResult, constraints: list[Constraint]
) -> InterpolationSampler:
    """Return a sampler of surface patches and pinned points, each at rest and in the pose of `result`."""
    has_patches = config.data and config.data.density > 1  # NFGP samples single points.
    patch_settings = PatchSettings(**vars(config.data)) if has_patches else PatchSettings()
    patch_sampler = PatchSampler.from_shape_surface(result.shape, patch_settings, config.seed)
    patch_sampler.field = patch_sampler.surface_field  # The mesh is as accurate as a field here, and faster.
    generator = patch_sampler.create_generator(torch.device("cpu"))
    patches = patch_sampler.build_patches([PATCH_POOL_SIZE, 0, 0], generator)
    posed_vertices = _map_points(result.map, patches.vertices)

    normalized_points = result.shape.normalization.normalize_points(_sample_pinned_points(constraints))
    pinned_points = torch.from_numpy(normalized_points).float()
    pinned_pairs = torch.stack([pinned_points, _map_points(result.map, pinned_points)], 1)
    return InterpolationSampler(patches, posed_vertices, pinned_pairs, config.seed)


def create_animation(
    job: Job[DeformConfig], result: DeformationResult, constraints: list[Constraint], pose_preview: Preview
) -> Animation:
    """Train the paths from rest to the pose of `result`, and write the clip and frames that `job` requests.

    Args:
        job: The deform job, with its `animation` settings and output paths.
        result: The pose at the end of the animation.
        constraints: The handles. Their pinned points stay fixed during the animation.
        pose_preview: The preview of `result`, which determines the camera of the GIF.
    """
    config = job.config
    with reserve_generator(config.seed):
        path_network = config.animation.model()
    data = SamplerDataModule(_build_sampler(config, result, constraints), config.trainer.measure_every)
    module = config.animation.build_module(StepModule, path_network, config.seed)
    run_training_stage(job, config.animation, "Animating", module, data)

    animation = Animation(
        shape=result.shape,
        rest_shape=result.rest_shape,
        posed_vertices=result.posed_geometry.vertices,
        final_map=result.map,
        paths=path_network,
        frame_count=config.animation.frames or DEFAULT_CLIP_FRAME_COUNT,
        pose_preview=pose_preview,
    )
    if job.clip_path:
        job.recorder.add_output(animation.save_clip(job.clip_path))
    if job.output_path and config.animation.frames:
        directory, suffix = get_frame_directory_and_suffix(job.output_path)
        job.recorder.add_output(animation.save(directory, suffix))
    return animation
