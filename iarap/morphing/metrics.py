"""The metrics by which morphs are compared, measured on their frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.bounds import compute_bbox_diagonal
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.mass_properties import compute_signed_volume, sample_boundary
from iarap.morphing.endpoints import build_exact_sdf
from iarap.morphing.equations import (
    append_time_coordinate,
    compute_spatial_gradient_norms,
    integrate_trajectory,
)
from iarap.morphing.morph import Morph, MorphFrame
from iarap.morphing.motions import FreeFlowMotion, NetworkMotion

SURFACE_SAMPLE_COUNT = 4000
LANDMARK_INTEGRATION_STEPS = 16


def _sample_points(mesh: Mesh) -> Array:
    return sample_boundary(mesh, SURFACE_SAMPLE_COUNT, np.random.default_rng(0))


def compute_mean_surface_distance(mesh: Mesh, reference: Mesh) -> float:
    """Compute the symmetric mean surface distance between `mesh` and `reference`.

    The result is in percent of the bounding box diagonal of `reference`, and is 100 if `mesh` is empty.
    """
    if np.array_equal(mesh.vertices, reference.vertices) and np.array_equal(mesh.faces, reference.faces):
        return 0.0
    if not len(mesh.faces):
        return 100.0
    distances_to_reference = build_exact_sdf(reference)(_sample_points(mesh))
    distances_to_mesh = build_exact_sdf(mesh)(_sample_points(reference))
    mean_distance = np.abs([distances_to_reference, distances_to_mesh]).mean()
    return float(100 * mean_distance / compute_bbox_diagonal(reference.vertices))


def _compute_eikonal_error(morph: Morph, motion: NetworkMotion, frames: Sequence[MorphFrame]) -> float:
    """Compute the mean of abs(|grad f| - 1) over the surfaces of `frames`, or 1 if all are empty."""
    frame_events = []
    for frame in frames:
        if len(frame.mesh.faces):
            points = morph.placement.interpolate_transform(frame.time).normalize_points(
                _sample_points(frame.mesh)
            )
            frame_events.append(append_time_coordinate(torch.from_numpy(points), frame.time))
    if not frame_events:
        return 1.0
    events = torch.cat(frame_events).to(morph.endpoints.domain_bounds)
    with torch.enable_grad():
        _, gradients = motion.evaluate_with_gradient(events, morph.endpoints)
    gradient_norms = compute_spatial_gradient_norms(gradients.detach())
    return float((gradient_norms - 1).abs().mean())


def _compute_landmark_error(morph: Morph, motion: FreeFlowMotion, landmarks: Array) -> float:
    """Compute the maximum error of the advected `landmarks` (2, L, D), in percent of the target diagonal."""
    source_points = morph.placement.interpolate_transform(0).normalize_points(landmarks[0])
    events = append_time_coordinate(torch.from_numpy(source_points).to(morph.endpoints.domain_bounds), 0)
    trajectory = integrate_trajectory(
        motion.compute_surface_velocity, events, 1.0, LANDMARK_INTEGRATION_STEPS
    )
    final_points = morph.placement.interpolate_transform(1).denormalize_points(
        trajectory[-1, :, :-1].cpu().numpy()
    )
    errors = compute_norms(final_points - landmarks[1])
    return float(100 * errors.max() / compute_bbox_diagonal(morph.get_solid(1).vertices))


def compute_volume_metrics(morph: Any, frames: Sequence[MorphFrame]) -> dict[str, Any]:
    """Compute the volumes of `frames`, and their maximum drift in percent, with and without the offset.

    `morph` is a `Morph` or a `MatchedMorph`.
    """
    target_volumes = np.array([morph.interpolate_volume(frame.time) for frame in frames])
    volumes = [abs(compute_signed_volume(frame.mesh)) for frame in frames]
    raw_volumes = [frame.raw_volume for frame in frames]
    return {
        "volume_drift": float(100 * np.abs(volumes / target_volumes - 1).max()),
        "raw_volume_drift": float(100 * np.abs(raw_volumes / target_volumes - 1).max()),
        "times": [frame.time for frame in frames],
        "volumes": volumes,
        "raw_volumes": raw_volumes,
        "due_volumes": target_volumes.tolist(),
        "offsets": [frame.offset for frame in frames],
    }


def compute_morph_metrics(morph: Morph, frames: Sequence[MorphFrame], landmarks: Array) -> dict[str, Any]:
    """Compute every metric that applies to `morph`, from its `frames` and the `landmarks` (2, L, D).

    The first frame must be at t = 0, and the last at t = 1.
    """
    metrics = compute_volume_metrics(morph, frames)
    source_error = compute_mean_surface_distance(frames[0].mesh, morph.get_solid(0))
    target_error = compute_mean_surface_distance(frames[-1].mesh, morph.get_solid(1))
    metrics["end_error"] = max(source_error, target_error)
    if isinstance(morph.motion, NetworkMotion):
        metrics["eikonal_error"] = _compute_eikonal_error(morph, morph.motion, frames)
    if isinstance(morph.motion, FreeFlowMotion) and landmarks.size:
        metrics["landmark_error"] = _compute_landmark_error(morph, morph.motion, landmarks)
    return metrics
