"""Batches of handle points for training, with at most `MAX_POINTS_PER_STEP` points per step."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.bounds import Normalization
from iarap.geometry.mesh.decimation import downsample_points
from iarap.geometry.transforms.rigid import fit_rigid_motion
from iarap.geometry.transforms.rotations import compute_arc_parameters, interpolate_arcs
from iarap.handles.constraints import Constraint

MAX_POINTS_PER_STEP = 320  # with more points, each step draws this many
MAX_HANDLE_POINTS = 8192  # of all handles together
MAX_HANDLE_WEIGHT = 48  # a handle's weight is its number of points, up to this limit
FIXED_POINT_SCALE = 2.0**40
TARGET_RAMP_RATE = 1.5  # above 1, so the targets reach their final positions before the weight ramp ends
WEIGHT_UPDATE_RANGE = (0.8, 3)  # of the change of a point's weight factor in one update
MAX_TOTAL_WEIGHT_FACTOR = 40.0  # on the sum of all weights

MAX_RIGID_RESIDUAL = 0.5  # of the handles' motion; a rigid fit that leaves more is not factored out
RIGID_FIT_TOLERANCE = 2e-6  # in normalized coordinates; handles with a smaller residual need no solve
MAX_RIGID_ARC_ANGLE = 4  # radians; an arc above this angle has a full revolution


class HandleBatch(NamedTuple):
    """The handle points of one training step, in normalized coordinates."""

    sources: Tensor  # (N, 3)
    targets: Tensor  # (N, 3)
    weights: Tensor  # (N,)
    moving_mask: Tensor  # (N,) 1 where the handle moves, 0 where it is pinned
    ramp_weight: float  # from 0 to 1: the factor on the handle terms at this step


def _downsample_pairs(
    constraint: Constraint, max_count: int, normalization: Normalization
) -> tuple[Array, Array]:
    """Return at most `max_count` normalized sources (N, 3) of `constraint`, and their targets (N, 3).

    Vertices take precedence over surface samples, and are downsampled uniformly to include thin parts.
    """
    explicit_count = constraint.explicit_point_count
    sample_indices = np.arange(explicit_count, len(constraint.sources))
    max_explicit_count = max(max_count // 2, max_count - len(sample_indices))
    explicit_indices = downsample_points(constraint.sources[:explicit_count], max_explicit_count)
    indices = np.concatenate([explicit_indices, sample_indices])[:max_count]
    sources = normalization.normalize_points(constraint.sources[indices])
    return sources, normalization.normalize_points(constraint.targets[indices])


def _has_relative_twist(constraints: list[Constraint]) -> bool:
    """Return whether any of `constraints` rotates by more than 180 degrees, and their rotations differ.

    Handles that differ by full revolutions have the targets of a rigid motion, although they twist the shape.
    """
    if not any(constraint.handle.exceeds_half_turn for constraint in constraints):
        return False
    return bool(np.ptp([constraint.rotation_vector for constraint in constraints], axis=0).any())


def _fit_dominant_motion(sources: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """Return the best-fit rotation (3, 3) and translation (3,) from `sources` to `targets`, both (N, 3).

    The result is the identity unless the mean residual is below `MAX_RIGID_RESIDUAL` times the mean
    displacement, both weighted by `weights` (N,).
    """
    rotation, translation = fit_rigid_motion(sources, targets)
    residuals = compute_norms((targets - translation) @ rotation - sources)
    if weights @ residuals < MAX_RIGID_RESIDUAL * weights @ compute_norms(targets - sources):
        return rotation, translation
    return np.eye(3), np.zeros(3)


def _compute_cumulative_weights(weights: Tensor) -> Tensor:
    """Return the cumulative sum (N,) of `weights`, computed in fixed point.

    A GPU's summation order is nondeterministic, which changes floating-point sums but not integer sums.
    """
    return (weights * FIXED_POINT_SCALE).long().cumsum(0).to(weights.dtype) / FIXED_POINT_SCALE


def _resample_weighted_indices(weights: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw `MAX_POINTS_PER_STEP` indices in proportion to `weights` (N,), by systematic resampling.

    Returns:
        The indices, and equal weights for them that have the same sum as `weights`.
    """
    cumulative_weights = _compute_cumulative_weights(weights)
    spacing = cumulative_weights[-1] / MAX_POINTS_PER_STEP
    offset = torch.rand(1, generator=generator, device=weights.device)
    positions = (torch.arange(MAX_POINTS_PER_STEP, device=weights.device) + offset) * spacing
    indices = torch.searchsorted(cumulative_weights, positions).clamp(max=len(weights) - 1)
    return indices, spacing.expand(MAX_POINTS_PER_STEP)


class HandleSampler(NamedTuple):
    """The downsampled points of all handles, in normalized coordinates.

    Attributes:
        sources: (N, 3) the points at rest, handle by handle.
        targets: (N, 3) their targets, with `rotation` and `translation` factored out.
        arcs: (N, 2, 3) the parameters of the path from each source to its target, for `interpolate_arcs`.
        weights: (N,) with a sum of 1.
        moving_mask: (N,) 1 where the handle moves, 0 where it is pinned.
        point_counts: The number of points of each handle.
        normalization: The map from input coordinates to normalized coordinates.
        rotation: (3, 3) of the rigid motion that is applied after the network.
        translation: (3,) of that motion.
        guide_pairs: (G, 2, 3) other points, each with a position that it should stay near. Often empty.
    """

    sources: Tensor
    targets: Tensor
    arcs: Tensor
    weights: Tensor
    moving_mask: Tensor
    point_counts: list[int]
    normalization: Normalization
    rotation: Array
    translation: Array
    guide_pairs: Tensor

    @classmethod
    def from_constraints(
        cls, constraints: list[Constraint], normalization: Normalization, rigid_start: bool = True
    ) -> Self:
        """Create a sampler from the downsampled and normalized points of `constraints`.

        Args:
            constraints: The handles, in input coordinates.
            normalization: The shape's normalization.
            rigid_start: Whether to factor out the best rigid motion, if it explains most of the motion.
        """
        max_count = max(MAX_HANDLE_POINTS // len(constraints), MAX_HANDLE_WEIGHT)
        pairs = [_downsample_pairs(constraint, max_count, normalization) for constraint in constraints]
        point_counts = [len(handle_sources) for handle_sources, _ in pairs]
        sources = np.vstack([handle_sources for handle_sources, _ in pairs])
        targets = np.vstack([handle_targets for _, handle_targets in pairs])
        weights = np.concatenate(
            [np.full(count, min(1, MAX_HANDLE_WEIGHT / count)) for count in point_counts]
        )
        is_moving = np.repeat([constraint.is_moving for constraint in constraints], point_counts)

        is_twisted = _has_relative_twist(constraints)
        rotation = np.eye(3)
        translation = np.zeros(3)
        if rigid_start and not is_twisted:
            rotation, translation = _fit_dominant_motion(sources, targets, weights)

        arcs = []
        for constraint, (handle_sources, handle_targets) in zip(constraints, pairs, strict=True):
            relative_targets = (handle_targets - translation) @ rotation
            rotation_vector = constraint.rotation_vector if is_twisted else None
            arcs.append(compute_arc_parameters(handle_sources, relative_targets, rotation_vector))
        return cls(
            sources=torch.tensor(sources, dtype=torch.float32),
            targets=torch.tensor((targets - translation) @ rotation, dtype=torch.float32),
            arcs=torch.tensor(np.vstack(arcs), dtype=torch.float32),
            weights=torch.tensor(weights / weights.sum(), dtype=torch.float32),
            moving_mask=torch.tensor(is_moving, dtype=torch.float32),
            point_counts=point_counts,
            normalization=normalization,
            rotation=rotation,
            translation=translation,
            guide_pairs=torch.zeros(0, 2, 3),
        )

    @property
    def is_solved_rigidly(self) -> bool:
        """Whether `rotation` and `translation` alone satisfy all handles."""
        is_twisted = self.arcs[:, 0].norm(dim=1).max() > MAX_RIGID_ARC_ANGLE
        max_residual = (self.targets - self.sources).norm(dim=1).max()
        return bool(max_residual < RIGID_FIT_TOLERANCE and not is_twisted)

    @property
    def placement(self) -> dict[str, Any]:
        """The keyword arguments of the `Deformation` that wraps a network trained on these points."""
        return self.normalization._asdict() | {
            "rotation": self.rotation.tolist(),
            "translation": self.translation.tolist(),
        }

    def to(self, device: torch.device | str) -> Self:
        """Return a sampler whose tensors are on `device`."""
        return type(self)._make(value.to(device) if isinstance(value, Tensor) else value for value in self)

    def sample_batch(
        self, generator: torch.Generator, step: int, ramp_steps: float, weight_factors: Tensor | float = 1.0
    ) -> HandleBatch:
        """Return the handle points of the training step `step`.

        Args:
            generator: Draws the points, if there are more than `MAX_POINTS_PER_STEP`.
            step: The zero-based training step.
            ramp_steps: The length of the ramp, over which the handles' weight rises from 0 to 1. Without
                guide pairs, the targets also move along their arcs, starting at the sources.
            weight_factors: (N,) the result of `update_weight_factors`.
        """
        progress = min(1.0, (step + 1) / max(ramp_steps, 1))
        columns = [self.sources, self.targets, self.arcs, self.moving_mask]
        weights = self.weights * weight_factors
        if len(weights) > MAX_POINTS_PER_STEP:
            indices, weights = _resample_weighted_indices(weights, generator)
            columns = [column.index_select(0, indices) for column in columns]
        sources, targets, arcs, moving_mask = columns
        target_progress = TARGET_RAMP_RATE * progress
        if target_progress < 1 and not len(self.guide_pairs):
            targets = interpolate_arcs(sources, targets, arcs, target_progress)
        return HandleBatch(sources, targets, weights, moving_mask, progress**2)

    @torch.no_grad()
    def update_weight_factors(
        self, factors: Tensor, network: Callable[[Tensor], Tensor], tolerance: float | None
    ) -> Tensor:
        """Increase `factors` for the points whose error exceeds `tolerance`, and decrease the others.

        Args:
            factors: (N,) the current factors. A tensor of another shape is reset to ones.
            network: Maps the sources (N, 3).
            tolerance: The acceptable error in normalized coordinates, or None to skip the update.

        Returns:
            (N,) factors of at least 1.
        """
        if factors.shape != self.weights.shape:
            factors = torch.ones_like(self.weights)
        if not tolerance:
            return factors
        errors = (network(self.sources) - self.targets).norm(dim=1)
        factors = factors * (errors / tolerance).clamp(*WEIGHT_UPDATE_RANGE)
        scale = (MAX_TOTAL_WEIGHT_FACTOR / (self.weights @ factors)).clamp(max=1)
        return (factors * scale).clamp(min=1)


def compute_handle_terms(batch: HandleBatch, penalties: Tensor) -> dict[str, Tensor]:
    """Return the weighted sums of `penalties` (N,) over the moving and over the pinned points of `batch`."""
    weighted_penalties = penalties * batch.weights
    return {
        "moving": weighted_penalties @ batch.moving_mask,
        "pinned": weighted_penalties @ (1 - batch.moving_mask),
    }
