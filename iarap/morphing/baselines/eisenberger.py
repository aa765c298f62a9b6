"""The baseline of Eisenberger, Lähner and Cremers (2018); see section 7 of the supplement.

The source surface is advected along one stationary, divergence-free velocity field.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.mass_properties import sample_boundary
from iarap.morphing.endpoints import DOMAIN_PADDING, NORMALIZED_RADIUS, MorphEndpoints
from iarap.morphing.equations import MIN_EXPONENT, append_time_coordinate, compute_curl, integrate_trajectory
from iarap.morphing.motions import MeshMotion
from iarap.settings import Injected, Range, Weight

DOMAIN_HALF_WIDTH = NORMALIZED_RADIUS + DOMAIN_PADDING  # the domain is a cube centered at the origin
LBFGS_ITERATIONS = 5  # on the coefficients, between two updates of the correspondences


def compute_sine_basis_velocity(coefficients: Tensor, points: Tensor) -> Tensor:
    """Compute V = curl sum_j a_j prod_d sin(pi j_d u_d), where u ranges from 0 to 1 across the domain.

    Args:
        coefficients: The coefficients a for J frequencies per axis: (3, J, J, J) in 3D, (1, J, J) in 2D.
        points: (N, D) points in normalized coordinates.

    Returns:
        The velocities (N, D).
    """
    dimensions = points.shape[1]
    orders = torch.arange(1, coefficients.shape[1] + 1).to(points)[:, None]
    wavenumbers = math.pi / (2 * DOMAIN_HALF_WIDTH) * orders
    angles = wavenumbers * (points.T.contiguous()[:, None] + DOMAIN_HALF_WIDTH)  # (D, J, N)
    sines = angles.sin()
    sine_derivatives = wavenumbers * angles.cos()

    def differentiate_potential(derivative_axis: int) -> Tensor:
        factors = [
            sine_derivatives[axis] if axis == derivative_axis else sines[axis] for axis in range(dimensions)
        ]
        trailing_basis = factors[1] if dimensions == 2 else (factors[1][:, None] * factors[2]).flatten(0, 1)
        return (coefficients.flatten(2) @ trailing_basis * factors[0]).sum(1)

    jacobian = torch.stack([differentiate_potential(axis) for axis in range(dimensions)])
    return compute_curl(pad(jacobian, (0, 0, 0, 1)))  # the padding is a zero scalar potential


def compute_prior_stds(frequency_count: int, dimensions: int) -> Tensor:
    """Compute each coefficient's prior standard deviation, from its variance (pi^2 |j|^2)^(-D / 2).

    The result has `dimensions` axes of length `frequency_count`.
    """
    orders = torch.from_numpy(np.indices([frequency_count] * dimensions) + 1).float()
    return (math.pi * orders.norm(dim=0)) ** (-dimensions / 2)


def compute_soft_correspondences(
    points: Tensor, targets: Tensor, blur: float, is_symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Compute soft assignments of `targets` to `points`, with a Gaussian kernel of their distance d.

    Each target distributes a total weight of 1 over `points`, in proportion to exp(-d^2 / (2 blur^2)).

    Args:
        points: (N, D) points.
        targets: (M, D) points to match them to.
        blur: The standard deviation of the Gaussian kernel.
        is_symmetric: Whether to average these weights with those that each point distributes to the targets,
            so that no point is unmatched.

    Returns:
        The total weight (N,) of each point, and the weighted mean (N, D) of its targets.
    """
    logits = -torch.cdist(targets, points).square() / (2 * blur**2)

    def compute_softmax(axis: int) -> Tensor:
        return (logits - logits.amax(axis, keepdim=True)).clamp(min=MIN_EXPONENT).softmax(axis)

    assignments = compute_softmax(1)
    if is_symmetric:
        assignments = (assignments + compute_softmax(0)) / 2
    weights = assignments.sum(0)
    return weights, assignments.T @ targets / weights[:, None]


@dataclass(eq=False, repr=False)
class EisenbergerMotion(MeshMotion, kind="eisenberger_motion"):
    """A stationary flow in a sine basis. Points are matched by position, without the paper's descriptors."""

    dimensions: Injected[int] = 3
    frequencies: Annotated[int, Range(1, 32), "sine frequencies along each axis of the domain"] = 10
    samples: Annotated[int, Range(16, 10_000), "points sampled on each surface"] = 1000
    substeps: Annotated[int, Range(1, 200), "midpoint integration steps from t = 0 to 1"] = 8
    first_blur: Annotated[float, Range(0.001, 2), "initial kernel width of the soft correspondences"] = 0.1
    blur: Annotated[float, Range(0.001, 2), "final kernel width of the soft correspondences"] = 0.02
    prior: Annotated[Weight, "weight of the prior on the coefficients"] = 1.0
    two_way: Annotated[bool, "also match each point of the first surface to the second"] = False

    def __post_init__(self) -> None:
        potential_count = 3 if self.dimensions == 3 else 1
        basis_shape = [self.frequencies] * self.dimensions
        self.coefficients = torch.nn.Buffer(torch.zeros(potential_count, *basis_shape))

    def _advect_points(self, coefficients: Tensor, points: Tensor, time: float) -> Tensor:
        """Advect `points` (N, D) from t = 0 to `time`, along the velocity with these `coefficients`."""

        def compute_velocity(events: Tensor) -> Tensor:
            return compute_sine_basis_velocity(coefficients, events[:, :-1])

        step_count = max(1, math.ceil(time * self.substeps))
        return integrate_trajectory(compute_velocity, append_time_coordinate(points, 0), time, step_count)[
            -1, :, :-1
        ]

    def fit_to_endpoints(
        self, endpoints: MorphEndpoints, iteration_count: int, rng: np.random.Generator
    ) -> None:
        """Fit the coefficients a to `endpoints`, by `iteration_count` iterations of expectation maximization.

        Each iteration updates the weights w and the matches y of the source points x, and then minimizes
        sum w |flow(x) - y|^2 / blur^2 + prior |a / prior_std|^2.
        """
        seed = rng.integers(2**32)

        def sample_points(solid: Mesh) -> Tensor:
            return torch.from_numpy(sample_boundary(solid, self.samples, np.random.default_rng(seed))).float()

        source_points = sample_points(endpoints.solids[0])
        target_points = sample_points(endpoints.solids[1])
        prior_stds = compute_prior_stds(self.frequencies, self.dimensions)
        whitened_coefficients = torch.zeros_like(self.coefficients, requires_grad=True)

        def evaluate_energy() -> Tensor:
            optimizer.zero_grad()
            final_points = self._advect_points(prior_stds * whitened_coefficients, source_points, 1.0)
            data_energy = weights @ (final_points - matches).square().sum(1)
            energy = data_energy + self.prior * blur**2 * whitened_coefficients.square().sum()
            energy.backward()
            return energy.detach()

        for blur in np.geomspace(self.first_blur, self.blur, iteration_count).tolist():
            advected = self._advect_points(self.coefficients, source_points, 1.0)
            weights, matches = compute_soft_correspondences(advected, target_points, blur, self.two_way)
            optimizer = torch.optim.LBFGS(
                [whitened_coefficients],
                max_iter=LBFGS_ITERATIONS,
                max_eval=3 * LBFGS_ITERATIONS,
                line_search_fn="strong_wolfe",
            )
            optimizer.step(evaluate_energy)
            self.coefficients.copy_(prior_stds * whitened_coefficients.detach())

    def advect_mesh(self, time: float, endpoints: MorphEndpoints) -> Mesh:
        def compute_displacements(points: Tensor) -> Tensor:
            return self._advect_points(self.coefficients, points, time) - points

        return endpoints.solids[0].transform_vertices(
            lambda points: (
                points + self.apply_function_in_chunks(compute_displacements, points.astype(np.float32))
            )
        )
