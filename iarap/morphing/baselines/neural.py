"""The learned baselines: explicit flow, LipMLP, NISE and INSD.

They use the endpoint terms and the sampling of the main method, with a variant of its network f(x, t) or
with other terms between the endpoints.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from iarap.geometry.grids import build_central_stencil
from iarap.morphing import equations
from iarap.morphing.endpoints import MorphEndpoints
from iarap.morphing.equations import append_time_coordinate
from iarap.morphing.losses import (
    FieldSamples,
    LandmarkSurfaceWeight,
    LandmarkTargetWeight,
    MorphLoss,
    ResidualLoss,
    compute_landmark_terms,
)
from iarap.morphing.motions import FieldSnapshot, NetworkMotion, Siren
from iarap.morphing.samplers import SpacetimeBatch
from iarap.settings import Weight
from iarap.training.losses.base import LossTerms

LAPLACIAN_STEP = 0.02  # of the finite differences, in normalized coordinates


class ExplicitFlowMotion(NetworkMotion, kind="explicit_flow_motion"):
    """The field f(x, t) = g0(x + t phi(x, t)), where phi is the network (section 5 of the supplement)."""

    def build_network(self, *hyperparameters: Any) -> Siren:
        return Siren(self.dimensions, self.dimensions, *hyperparameters)

    def _compute_source_points(self, events: Tensor) -> Tensor:
        """Compute x + t phi(x, t) (N, D) at `events` (N, D + 1)."""
        return events[:, :-1] + events[:, -1:] * self.network(events).T

    def build_snapshot(self, time: float, endpoints: MorphEndpoints) -> FieldSnapshot:
        def evaluate_field(points: Tensor) -> Tensor:
            return endpoints.interpolate_distances(
                0, self._compute_source_points(append_time_coordinate(points, time))
            )

        return evaluate_field

    def evaluate_with_gradient(self, events: Tensor, endpoints: MorphEndpoints) -> tuple[Tensor, Tensor]:
        events = events.detach().requires_grad_()
        source_points = self._compute_source_points(events)
        source_gradients = endpoints.estimate_gradients(0, source_points)
        (gradients,) = torch.autograd.grad(source_points, events, source_gradients, create_graph=True)
        return endpoints.interpolate_distances(0, source_points), gradients


def _clip_row_sums(matrix: Tensor, bound: Tensor) -> Tensor:
    """Rescale the rows of `matrix` whose L1 norm exceeds `bound`, excluding the bias column."""
    weight = matrix[:, :-1]
    bias = matrix[:, -1:]
    scales = (bound / weight.abs().sum(1, keepdim=True)).clamp(max=1)
    return torch.cat([weight * scales, bias], 1)


class LipschitzSiren(Siren):
    """A `Siren` in which the absolute row sums of layer i are clipped to a learned softplus(bounds[i])."""

    def __init__(self, *siren_arguments: Any) -> None:
        super().__init__(*siren_arguments)
        matrices = super().compute_layer_matrices()
        max_row_sums = torch.stack([matrix[:, :-1].abs().sum(1).max() for matrix in matrices]).detach()
        # This is the inverse of softplus, so that no row is clipped initially.
        self.bounds = nn.Parameter(max_row_sums + torch.log(-torch.expm1(-max_row_sums)))

    def compute_layer_matrices(self) -> list[Tensor]:
        matrices = super().compute_layer_matrices()
        bounds = softplus(self.bounds)
        return [_clip_row_sums(matrix, bound) for matrix, bound in zip(matrices, bounds, strict=True)]

    def compute_lipschitz_bound(self) -> Tensor:
        """Compute the network's Lipschitz bound: the product of softplus(`bounds`) over all layers."""
        return softplus(self.bounds).log().sum().exp()


class LipschitzMotion(NetworkMotion, kind="lipschitz_motion"):
    """The network of LipMLP: f with a learned Lipschitz bound."""

    network: LipschitzSiren

    def build_network(self, *hyperparameters: Any) -> Siren:
        return LipschitzSiren(self.dimensions, 1, *hyperparameters)


@dataclass(eq=False, repr=False)
class LipschitzLoss(MorphLoss, kind="lipschitz_loss"):
    """The loss of LipMLP, which penalizes the Lipschitz bound of a `LipschitzMotion`."""

    lipschitz: Annotated[Weight, "weight of the Lipschitz bound"] = 1e-6

    def compute_motion_terms(
        self, motion: Any, samples: FieldSamples, batch: SpacetimeBatch, step: int, total_steps: int
    ) -> LossTerms:
        return {"lipschitz": motion.network.compute_lipschitz_bound()}


class NiseLoss(ResidualLoss, kind="nise_loss"):
    """The loss of NISE, in which the level sets move along their normals toward those of the target."""

    def compute_level_set_residual(
        self, motion: Any, samples: FieldSamples, endpoints: MorphEndpoints
    ) -> Tensor:
        target_distances = endpoints.interpolate_distances(1, samples.events[:, :-1])
        return equations.compute_nise_residual(samples.values, samples.gradients, target_distances)

    def compute_motion_terms(
        self, motion: Any, samples: FieldSamples, batch: SpacetimeBatch, step: int, total_steps: int
    ) -> LossTerms:
        residuals = self.compute_level_set_residual(motion, samples, batch.endpoints)
        return {"level_set": self.compute_weighted_mean_square(residuals)}


@dataclass(eq=False, repr=False)
class InsdLoss(ResidualLoss, kind="insd_loss"):
    """The loss of INSD, which regularizes an unconstrained velocity to be smooth and divergence-free.

    Its landmark terms are those of the main method.
    """

    smoothness: Annotated[Weight, "weight of the smoothness term |V - laplacian * Laplacian(V)|^2"] = 0.2
    laplacian: Annotated[Weight, "coefficient of the velocity's Laplacian in the smoothness term"] = 0.01
    divergence: Annotated[Weight, "weight of the velocity's squared divergence"] = 0.2
    landmarks: LandmarkTargetWeight = 20.0
    landmark_surface: LandmarkSurfaceWeight = 5.0

    def compute_level_set_residual(
        self, motion: Any, samples: FieldSamples, endpoints: MorphEndpoints
    ) -> Tensor:
        """Compute df/dt + V . grad f (N,) at `samples`, which equals the INSD residual on the surface."""
        velocities = motion.compute_surface_velocity(samples.events)
        return equations.compute_level_set_residual(samples.gradients, velocities)

    def compute_motion_terms(
        self, motion: Any, samples: FieldSamples, batch: SpacetimeBatch, step: int, total_steps: int
    ) -> LossTerms:
        velocities, jacobian = motion.flow.evaluate_with_jacobian(samples.events)  # (D, N), (D, D, N)
        stencil = build_central_stencil(batch.uniform_events, LAPLACIAN_STEP, batch.endpoints.dimensions)
        stencil_velocities = motion.flow(stencil.flatten(0, 2)).unflatten(1, (-1, len(batch.uniform_events)))
        uniform_velocities = velocities[:, self.tracers :]
        laplacians = (stencil_velocities - uniform_velocities[:, None]).sum(1) / LAPLACIAN_STEP**2
        residuals = equations.compute_insd_residual(samples.values, samples.gradients, velocities.T, jacobian)
        terms = {
            "level_set": self.compute_weighted_mean_square(residuals),
            "smoothness": (uniform_velocities - self.laplacian * laplacians).square().sum(0).mean(),
            "divergence": self.compute_weighted_mean_square(torch.einsum("iin->n", jacobian)),
        }
        return terms | compute_landmark_terms(motion, *batch.landmarks)
