"""The loss of the NFGP baseline (Yang et al. 2021): a thin-shell energy on the deformed field's zero set.

D is the map from deformed space to source space, f is the source field, and g = f(D) is the deformed field.
The derivatives of D are central differences.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from iarap.errors import InputError
from iarap.geometry.patches.energies import DIFFERENCE_STEP
from iarap.handles.sampler import compute_handle_terms
from iarap.models.maps.residual import ResidualMap
from iarap.settings import Weight
from iarap.training.losses.arap import (
    HandleTolerance,
    RampFraction,
    WeightUpdateInterval,
    is_weight_update_step,
)
from iarap.training.losses.base import Loss, LossTerms
from iarap.training.samplers.patches import PatchBatch, PatchSettings

POWER_ITERATIONS_PER_STEP = 2  # for the network's spectral normalization


def build_shell_stencil(points: Tensor) -> Tensor:
    """Return the central-difference stencils (N, 13, 3) of `points` (N, 3).

    A stencil is the point, its forward steps along x, y, z, x + y, y + z and z + x, and its backward steps.
    """
    axis_steps = DIFFERENCE_STEP * torch.eye(3, dtype=points.dtype, device=points.device)
    forward_steps = torch.cat([axis_steps, axis_steps + axis_steps.roll(-1, 0)])
    return points[:, None] + torch.cat([torch.zeros_like(axis_steps[:1]), forward_steps, -forward_steps])


def compute_shell_derivatives(mapped_stencil: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Jacobians J of D and the Hessians of n . D, both (N, 3, 3).

    By the chain rule, the Hessian of n . D is H_g - J^T H_f J.

    Args:
        mapped_stencil: (N, 13, 3) D at the points of `build_shell_stencil`.
        normals: (N, 3) the gradients n of f at the stencils' mapped centers.
    """
    center, forward, backward = mapped_stencil.split([1, 6, 6], 1)
    second_derivatives = ((forward + backward - 2 * center) * normals[:, None]).sum(2) / DIFFERENCE_STEP**2
    along_axes, along_diagonals = second_derivatives.split(3, 1)
    mixed_derivatives = (along_diagonals - along_axes - along_axes.roll(-1, 1)) / 2  # xy, yz and zx
    off_diagonal = torch.diag_embed(mixed_derivatives).roll(1, 2)
    jacobians = (forward - backward)[:, :3].mT / (2 * DIFFERENCE_STEP)
    hessians = torch.diag_embed(along_axes) + off_diagonal + off_diagonal.mT
    return jacobians, hessians


def compute_shell_energies(jacobians: Tensor, hessians: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
    """Return the stretching |P (I - J^T J) P|^2 and the bending |P (H_g - J^T H_f J) P|^2, both (N,).

    P projects onto the plane that is orthogonal to g's gradient J^T n. Before it is squared, each Frobenius
    norm is weighted by the inverse square of D's area ratio. Those weights are detached and have a mean of 1.

    Args:
        jacobians, hessians: (N, 3, 3) the results of `compute_shell_derivatives`.
        normals: (N, 3) the gradients n of f.
    """
    identity = torch.eye(3, dtype=normals.dtype, device=normals.device)
    deformed_normals = normalize((jacobians * normals[..., None]).sum(1), dim=1)
    projectors = identity - deformed_normals[..., None] * deformed_normals[:, None]
    metric_tensors = projectors @ jacobians.mT @ jacobians @ projectors
    traces = metric_tensors.diagonal(0, 1, 2).sum(1)
    squared_area_ratios = (traces.square() - metric_tensors.square().sum((1, 2))).detach() / 2
    weights = 1 / squared_area_ratios.clamp(min=1e-6)
    squared_weights = (weights / weights.mean()).square()
    strains = projectors - metric_tensors
    curvature_changes = projectors @ hessians @ projectors
    stretching = strains.square().sum((1, 2))
    bending = curvature_changes.square().sum((1, 2))
    return squared_weights * stretching, squared_weights * bending


@dataclass(eq=False, repr=False)
class NfgpLoss(Loss, kind="nfgp_loss"):
    """The thin-shell energy of a `ResidualMap`, plus the handles' error in source space.

    Attributes:
        boosts: (N,) the adaptive factor on the weight of each handle point.
    """

    stretch: Annotated[Weight, "weight of the stretching energy"] = 0.1
    bend: Annotated[Weight, "weight of the bending energy"] = 0.0001
    handle: Annotated[Weight, "weight of the handles"] = 100.0
    slack: Annotated[Weight, "handle error below which there is no penalty"] = 0.0001
    ramp: RampFraction = 0.4
    tolerance: HandleTolerance = None
    boost_every: WeightUpdateInterval = 20

    def __post_init__(self) -> None:
        self.boosts: Tensor = nn.Buffer(torch.ones(0))

    def check_compatibility(self, network: ResidualMap, settings: PatchSettings) -> None:
        if settings.guide:
            raise InputError(f"NFGP supports no guide, got data.guide={settings.guide}. Remove that setting.")

    def forward(self, network: ResidualMap, batch: PatchBatch, step: int, steps: int) -> LossTerms:
        patches = batch.patches
        handles = batch.handles
        assert handles is not None
        network.update_singular_vectors(POWER_ITERATIONS_PER_STEP)
        ramp_steps = self.ramp * steps
        tolerance = self.tolerance if is_weight_update_step(step, ramp_steps, self.boost_every) else None
        inverse_handles = handles._replace(sources=handles.targets, targets=handles.sources)
        self.boosts = inverse_handles.update_weight_factors(self.boosts, network.inverse, tolerance)
        handle_batch = handles.sample_batch(batch.generator, step, ramp_steps, self.boosts)

        with torch.no_grad():
            deformed_centers = network(patches.centres, exact=False)
            stencil = build_shell_stencil(deformed_centers).flatten(0, 1)
        source_points = network.inverse(torch.cat([stencil, handle_batch.targets]))
        mapped_stencil, mapped_targets = source_points.split([len(stencil), len(handle_batch.targets)])

        mapped_stencil = mapped_stencil.reshape(len(patches.centres), -1, 3)
        jacobians, hessians = compute_shell_derivatives(mapped_stencil, patches.normals)
        stretching, bending = compute_shell_energies(jacobians, hessians, patches.normals)
        # With a mean above 1, stiff parts would dominate the handle term.
        weights = patches.stiffness / patches.stiffness.mean()
        terms = {"stretch": (weights * stretching).mean(), "bend": (weights * bending).mean()}
        handle_errors = (mapped_targets - handle_batch.sources).norm(dim=1)
        terms |= compute_handle_terms(handle_batch, (handle_errors - self.slack).relu().square())

        loss = self.stretch * terms["stretch"] + self.bend * terms["bend"]
        loss = loss + self.handle * handle_batch.ramp_weight * (terms["moving"] + terms["pinned"])
        return {"loss": loss, **terms}
