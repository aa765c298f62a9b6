"""The energy terms of deformation and of field fitting, as pure functions.

Equation numbers refer to the Implicit-ARAP paper. There are P patches of K vertices each.
"""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from iarap.geometry.patches.meshing import Patches
from iarap.geometry.transforms.rotations import fit_orthonormal_frames

DIFFERENCE_STEP = 0.005  # of finite differences, in normalized coordinates
MIN_MOMENT_AREA = 0.01  # the lower bound of `_compute_moment_areas` as a divisor
DISTANCE_ERROR_SCALE = 0.1  # at this distance from the surface, a distance error has half its weight


def fit_patch_rotations(patches: Patches, mapped: Tensor) -> Tensor:
    """Return the least-squares rotations (P, 3, 3) from `patches` to their `mapped` vertices (P, K, 3).

    This is the local step of ARAP, solved in closed form in each patch's principal plane.
    """
    first, second = (patches.moments @ mapped).unbind(1)
    return fit_orthonormal_frames(first, second).mT @ patches.axes


def _compute_moment_areas(patches: Patches, vertices: Tensor) -> Tensor:
    """Return a measure (P,) of the area at `vertices` (P, K, 3), which is 1/4 for a planar patch at rest."""
    first, second = (patches.moments @ vertices).unbind(1)
    return torch.linalg.cross(first, second).norm(dim=1)


def compute_area_changes(patches: Patches, mapped: Tensor) -> Tensor:
    """Return the relative change (P,) of each patch's area at its `mapped` vertices (P, K, 3)."""
    rest_areas = _compute_moment_areas(patches, patches.vertices)
    mapped_areas = _compute_moment_areas(patches, mapped)
    return (mapped_areas - rest_areas) / rest_areas.clamp(min=MIN_MOMENT_AREA)


def compute_patch_energy(patches: Patches, mapped: Tensor, rotations: Tensor) -> Tensor:
    """Return the ARAP energy (P,) of Eq. 7 divided by twice the patch area.

    A uniform scaling by 1 + s has the energy s^2.

    Args:
        patches: The patches at rest.
        mapped: (P, K, 3) their deformed vertices.
        rotations: (P, 3, 3) for each patch, or (P, K, 3, 3) for each vertex as in the paper.
    """
    if rotations.dim() == 3:
        residuals = patches.incidence @ (mapped - patches.vertices @ rotations.mT)
    else:
        tail_rotations = torch.einsum("ek,pkij->peij", patches.incidence.clamp(min=0), rotations)
        rest_edges = patches.incidence @ patches.vertices
        rotated_edges = (tail_rotations * rest_edges[:, :, None]).sum(3)
        residuals = patches.incidence @ mapped - rotated_edges
    return (residuals.square().sum(2) * patches.weights).sum(1)


def compute_normal_energy(normals: Tensor, mapped_normals: Tensor, rotations: Tensor) -> Tensor:
    """Return |m - R n|^2 (P,) for unit `normals` n, `mapped_normals` m (P, 3) and `rotations` R (P, 3, 3)."""
    rotated_normals = (rotations * normals[:, None]).sum(2)
    return (mapped_normals - rotated_normals).square().sum(1)


def apply_charbonnier_penalty(squared_errors: Tensor, epsilon: float) -> Tensor:
    """Return a penalty of `squared_errors` (N,) that is linear in errors above `epsilon`.

    When it is applied to strains, it concentrates bending at joints.
    """
    return (squared_errors + epsilon**2).clamp(min=1e-12).sqrt() - epsilon


def build_volume_stencil(points: Tensor) -> Tensor:
    """Return (N, 4, 3): each of `points` (N, 3), and that point offset by `DIFFERENCE_STEP` on each axis."""
    return points[:, None] + DIFFERENCE_STEP * torch.eye(4, device=points.device)[:, 1:]


def compute_volume_changes(mapped_stencil: Tensor) -> Tensor:
    """Return det J - 1 (N,) by forward differences, from the mapped `build_volume_stencil` (N, 4, 3)."""
    origins, offset_points = mapped_stencil.split([1, 3], 1)
    x, y, z = ((offset_points - origins) / DIFFERENCE_STEP).unbind(1)
    return (torch.linalg.cross(x, y) * z).sum(1) - 1


def compute_distance_loss(values: Tensor, distances: Tensor, epsilon: float) -> Tensor:
    """Return the Charbonnier loss (N,) of predicted `values` against `distances` (N,), for `epsilon`.

    The weight of an error decreases with the distance from the surface.
    """
    scaled_errors = (values - distances) / (1 + distances.abs() / DISTANCE_ERROR_SCALE)
    return apply_charbonnier_penalty(scaled_errors.square(), epsilon)


def compute_eikonal_losses(
    values: Tensor, gradients: Tensor, normals: Tensor, sharpness: float
) -> dict[str, Tensor]:
    """Return the scalar loss terms of Eq. 14 to 17, by name.

    Args:
        values: (N,) field values, of which the first M are at surface points.
        gradients: (N, 3) field gradients at the same points.
        normals: (M, 3) the normals of the surface points.
        sharpness: The factor a in exp(-a |f|), the penalty on near-zero values off the surface.
    """
    surface_count = len(normals)
    return {
        "zero": values[:surface_count].abs().mean(),
        "eikonal": (gradients.norm(dim=1) - 1).abs().mean(),
        "normals": (1 - cosine_similarity(gradients[:surface_count], normals)).mean(),
        "penalty": (-sharpness * values[surface_count:].abs()).exp().mean(),
    }
