"""The sampler and the loss that train a `PathNetwork`, for an animation from rest to a pose.

The objective is ARAP interpolation (Alexa et al. 2000): at time t, each patch should have the fraction t of
its final rotation and of its final stretch.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from iarap.geometry.patches import energies
from iarap.geometry.patches.energies import fit_patch_rotations
from iarap.geometry.patches.meshing import Patches
from iarap.geometry.transforms.rotations import build_rotation_matrices, unwrap_rotation_vectors
from iarap.models.maps.paths import PathNetwork, compute_path_displacements
from iarap.settings import Weight
from iarap.training.losses.arap import RobustLossThreshold
from iarap.training.losses.base import Loss, LossTerms
from iarap.training.samplers.base import Sampler, sample_indices

PATCH_POOL_SIZE = 12_000
PATCHES_PER_STEP = 256
PINNED_POINTS_PER_STEP = 96
MIN_ROTATION_DETERMINANT = 0.5  # the fit to a collapsed patch is no rotation, and has a lower determinant
PINNED_RAMP_RATE = 3  # the pinned points reach their full weight after 1 / this of the steps


class InterpolationBatch(NamedTuple):
    """P patches of K vertices and N pinned points, each with a random time, in normalized coordinates."""

    patches: Patches  # at rest
    posed_vertices: Tensor  # (P, K, 3)
    unrotated_vertices: Tensor  # (P, K, 3) the posed patches with their best-fit rotations undone
    rotation_vectors: Tensor  # (P, 3) those rotations
    pinned_pairs: Tensor  # (N, 2, 3) pinned points at rest and posed, which differ by the handle's error
    times: Tensor  # (P + N,) from 0 to 1


class InterpolationSampler(Sampler):
    """Draws batches from fixed pools of patches and pinned points, which are given as tensors on the CPU.

    Args:
        patches: P patches at rest.
        posed_vertices: (P, K, 3) their vertices in the final pose.
        pinned_pairs: (N, 2, 3) pinned points at rest and posed. N may be 0.
        seed: As for `Sampler`.
    """

    def __init__(self, patches: Patches, posed_vertices: Tensor, pinned_pairs: Tensor, seed: int) -> None:
        super().__init__(seed, {})
        rotations = fit_patch_rotations(patches, posed_vertices)
        valid_indices = (rotations.det() > MIN_ROTATION_DETERMINANT).nonzero()[:, 0]
        rotations = rotations[valid_indices]
        self.patches = patches.select_patches(valid_indices)
        self.posed_vertices = posed_vertices[valid_indices]
        self.unrotated_vertices = self.posed_vertices @ rotations
        rotation_vectors = unwrap_rotation_vectors(self.patches.centres.numpy(), rotations.numpy())
        self.rotation_vectors = torch.from_numpy(rotation_vectors).float()
        self.pinned_pairs = pinned_pairs

    def _move_pools(self, device: torch.device) -> None:
        self.patches = Patches(*(tensor.to(device) for tensor in self.patches))
        self.posed_vertices = self.posed_vertices.to(device)
        self.unrotated_vertices = self.unrotated_vertices.to(device)
        self.rotation_vectors = self.rotation_vectors.to(device)
        self.pinned_pairs = self.pinned_pairs.to(device)

    def sample_batch(self, generator: torch.Generator) -> InterpolationBatch:
        self._move_pools(generator.device)
        patch_indices = sample_indices(len(self.posed_vertices), PATCHES_PER_STEP, generator)
        pinned_pairs = self.pinned_pairs
        if len(pinned_pairs):
            pinned_pairs = pinned_pairs[sample_indices(len(pinned_pairs), PINNED_POINTS_PER_STEP, generator)]
        times = torch.rand(PATCHES_PER_STEP + len(pinned_pairs), generator=generator, device=generator.device)
        return InterpolationBatch(
            patches=self.patches.select_patches(patch_indices),
            posed_vertices=self.posed_vertices[patch_indices],
            unrotated_vertices=self.unrotated_vertices[patch_indices],
            rotation_vectors=self.rotation_vectors[patch_indices],
            pinned_pairs=pinned_pairs,
            times=times,
        )


@dataclass(eq=False, repr=False)
class InterpolationLoss(Loss, kind="interpolation_loss"):
    """The ARAP energy (Eq. 7) against each patch's interpolated shape, with pinned points and regularizers.

    The term `turn` selects the direction in which each screw motion rotates. The term `bend` determines the
    paths of the parts that no pinned point constrains.
    """

    knee: RobustLossThreshold = 0.025
    pinned: Annotated[Weight, "weight of the pinned handles"] = 3000.0
    turn: Annotated[Weight, "weight of matching each screw motion's rotation to that of its patch"] = 0.01
    bend: Annotated[Weight, "weight of the paths' deviation from their screw motions"] = 0.01

    def forward(self, network: PathNetwork, batch: InterpolationBatch, step: int, steps: int) -> LossTerms:
        patches = batch.patches
        patch_count, vertices_per_patch, _ = batch.posed_vertices.shape
        vertex_count = patch_count * vertices_per_patch
        pinned_rest, pinned_posed = batch.pinned_pairs.unbind(1)
        pinned_count = len(batch.pinned_pairs)
        patch_times = batch.times[:patch_count, None]
        pinned_times = batch.times[patch_count:, None]

        rest_points = torch.cat([patches.vertices.flatten(0, 1), pinned_rest])
        posed_points = torch.cat([batch.posed_vertices.flatten(0, 1), pinned_posed])
        point_times = torch.cat([patch_times.repeat_interleave(vertices_per_patch, 0), pinned_times])
        paths = network(rest_points, posed_points)
        displacements, corrections = compute_path_displacements(paths, point_times)
        vertices, pinned_points = (rest_points + displacements).split([vertex_count, pinned_count])

        target_vertices = patches.vertices.lerp(batch.unrotated_vertices, patch_times[..., None])
        target_patches = patches._replace(vertices=target_vertices)
        target_rotations = build_rotation_matrices(patch_times * batch.rotation_vectors)
        patch_energies = energies.compute_patch_energy(
            target_patches, vertices.view_as(target_vertices), target_rotations
        )
        if self.knee:
            patch_energies = energies.apply_charbonnier_penalty(patch_energies, self.knee)

        terms = {"arap": patch_energies.mean()}
        pinned_errors = pinned_points - pinned_rest.lerp(pinned_posed, pinned_times)
        terms["pinned"] = pinned_errors.square().sum() / max(pinned_count, 1)
        center_rotation_vectors = paths[:vertex_count:vertices_per_patch, 1]
        terms["turn"] = (center_rotation_vectors - batch.rotation_vectors).square().sum(1).mean()
        terms["bend"] = corrections.square().sum(1).mean()

        ramp = min(1.0, PINNED_RAMP_RATE * (step + 1) / steps)
        loss = (
            terms["arap"]
            + self.pinned * ramp**2 * terms["pinned"]
            + self.turn * terms["turn"]
            + self.bend * terms["bend"]
        )
        return {"loss": loss, **terms}
