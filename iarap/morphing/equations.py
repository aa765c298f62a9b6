"""The equations of the morph, as pure tensor functions. The package docstring defines the notation."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, pad

MIN_EXPONENT = -30  # keeps exp() above the denormal range, where arithmetic is slow

VelocityFunction = Callable[[Tensor], Tensor]  # events (N, D + 1) -> velocities (N, D)


def append_time_coordinate(points: Tensor, time: float) -> Tensor:
    """Return the events (N, D + 1) of `points` (N, D) at `time`."""
    return pad(points, (0, 1), value=time)


def compute_curl(jacobian: Tensor) -> Tensor:
    """Compute curl D (N, D) from the spatial derivatives of the potentials.

    Args:
        jacobian: (axis, component, N) derivatives of the potentials (D, u). The shape is (3, 4, N) in 3D.
            In 2D it is (2, 2, N): the vector potential is a scalar H, whose curl is (dH/dy, -dH/dx).
    """
    if len(jacobian) == 2:
        return torch.stack([jacobian[1, 0], -jacobian[0, 0]], 1)
    # dx_y is the derivative of the y component with respect to x.
    (_, dx_y, dx_z, _), (dy_x, _, dy_z, _), (dz_x, dz_y, _, _) = jacobian
    return torch.stack([dy_z - dz_y, dz_x - dx_z, dx_y - dy_x], 1)


def compute_adaptive_velocity(jacobian: Tensor, values: Tensor, adaptivity: float) -> Tensor:
    """Compute V = curl D + beta(f) grad u (N, D), with beta(s) = 1 - exp(-a s^2).

    Args:
        jacobian: (axis, component, N) derivatives of the potentials, as for `compute_curl`.
        values: (N,) values of f. No gradient is propagated to them.
        adaptivity: The coefficient a.
    """
    beta = -torch.expm1(-adaptivity * values.detach().square())
    return compute_curl(jacobian) + (beta * jacobian[:, -1]).T


def compute_level_set_residual(gradients: Tensor, velocities: Tensor) -> Tensor:
    """Compute r = df/dt + V . grad f (N,) from the `gradients` (N, D + 1) of f and `velocities` (N, D)."""
    return gradients[:, -1] + (velocities * gradients[:, :-1]).sum(1)


def compute_spatial_gradient_norms(gradients: Tensor) -> Tensor:
    """Compute |grad f| (N,) from the spacetime `gradients` (N, D + 1), ignoring the time derivative."""
    return gradients[:, :-1].contiguous().norm(dim=1)


def compute_gaussian_weights(values: Tensor, width: float = 1.0) -> Tensor:
    """Compute exp(-(values / width)^2) elementwise, with the exponent clamped to `MIN_EXPONENT`."""
    return (values / width).square().neg().clamp(min=MIN_EXPONENT).exp()


def compute_bounded_union(values: Tensor, other_values: Tensor, max_offsets: Tensor) -> Tensor:
    """Compute the union of two solids, limited to a distance of `max_offsets` from the first.

    The result (N,) is a smooth approximation of max(min(values, other_values), values - max_offsets).

    Args:
        values: (N,) signed distances to the solid.
        other_values: (N,) signed distances to the other solid.
        max_offsets: (N,) maximum distances by which the union extends beyond the first solid.
    """
    excess = (values - other_values).relu()
    numerator = excess * max_offsets
    fourth_power_sum = excess.square().square() + max_offsets.square().square() + 1e-24
    return values - numerator / fourth_power_sum.sqrt().sqrt()


def compute_endpoint_losses(
    values: Tensor,
    gradients: Tensor,
    target_distances: Tensor,
    target_gradients: Tensor,
    far_weight: float,
    near_distance: float,
) -> tuple[Tensor, Tensor]:
    """Compute the losses that fit f to the signed distance g of an endpoint.

    Args:
        values: (N,) values of f.
        gradients: (N, D + 1) spacetime gradients of f.
        target_distances: (N,) values of g.
        target_gradients: (N, D) gradients of g.
        far_weight: The relative weight of points that are far from the zero sets of both f and g.
        near_distance: The distance from a zero set over which the weight falls from 1 to `far_weight`.

    Returns:
        The weighted means of exp(-f^2) (f - g)^2 and of 1 - cos(grad f, grad g).
    """
    surface_distances = torch.minimum(values.detach().abs(), target_distances.abs())
    weights = far_weight + (1 - far_weight) * compute_gaussian_weights(surface_distances, near_distance)
    squared_errors = compute_gaussian_weights(values.detach()) * (values - target_distances).square()
    cosines = cosine_similarity(gradients[:, :-1].contiguous(), target_gradients.contiguous())
    return (weights * squared_errors).mean(), (weights * (1 - cosines)).mean()


def compute_weighted_eikonal_loss(values: Tensor, gradients: Tensor) -> Tensor:
    """Compute the mean of exp(-f^2) (|grad f| - 1)^2 from f's `values` (N,) and `gradients` (N, D + 1)."""
    weights = compute_gaussian_weights(values.detach())
    squared_errors = (compute_spatial_gradient_norms(gradients) - 1).square()
    return (weights * squared_errors).mean()


def compute_time_bin_means(samples: Tensor, weights: Tensor, times: Tensor, bin_count: int) -> Tensor:
    """Compute the weighted mean (bin_count,) of `samples` in equal bins of time.

    The mean of r over a narrow band of values of f is proportional to the rate of volume loss.

    Args:
        samples: (N,) values to average.
        weights: (N,) weights of the samples.
        times: (N,) times in [0, 1]. They must be uniformly distributed, because every bin is normalized by
            the same fraction of the total weight.
        bin_count: The number of bins.
    """
    bin_indices = (times * bin_count).long().clamp(0, bin_count - 1)
    weighted_sums = samples.new_zeros(bin_count).index_add(0, bin_indices, weights * samples)
    return weighted_sums * bin_count / weights.sum().clamp(min=1)


def integrate_midpoint_step(velocity: VelocityFunction, events: Tensor, duration: Tensor | float) -> Tensor:
    """Advect `events` (N, D + 1) along `velocity` by one step of the second-order midpoint method.

    `duration` is a scalar or (N, 1), and may be negative. The time coordinate advances by it.
    """
    midpoints = events + duration / 2 * append_time_coordinate(velocity(events), 1.0)
    return events + duration * append_time_coordinate(velocity(midpoints), 1.0)


def integrate_trajectory(
    velocity: VelocityFunction, events: Tensor, duration: Tensor | float, step_count: int
) -> Tensor:
    """Advect `events` (N, D + 1) along `velocity` for `duration`, in equal midpoint steps (Eq. 1).

    Returns:
        The events (step_count, N, D + 1) after each step.
    """
    trajectory = [events]
    for _ in range(step_count):
        trajectory.append(integrate_midpoint_step(velocity, trajectory[-1], duration / step_count))
    return torch.stack(trajectory[1:])


def compute_stretching_energy(start_velocities: Tensor, end_velocities: Tensor, segments: Tensor) -> Tensor:
    """Compute the mean squared strain rate of short line segments, which is 0 for a rigid motion.

    Args:
        start_velocities: (N, D) velocities at the start of each segment.
        end_velocities: (N, D) velocities at the end of each segment.
        segments: (N, D) vectors from the start to the end of each segment.
    """
    strain_rates = ((end_velocities - start_velocities) * segments).sum(1) / segments.square().sum(1)
    return strain_rates.square().mean()


def apply_log_penalty(energy: Tensor, knee: float) -> Tensor:
    """Return a penalty that is linear in `energy` below `knee`, and logarithmic above it."""
    return knee * torch.log1p(energy / knee)


def compute_sliced_wasserstein(first: Tensor, second: Tensor, directions: Tensor) -> Tensor:
    """Compute the squared sliced Wasserstein distance between the point sets `first` and `second` (N, D).

    The points are projected on `directions` (K, D), which need not have unit length. The result is multiplied
    by D, so that it equals the squared length of a translation between the sets.
    """
    projections = normalize(directions, dim=1) @ torch.stack([first, second]).mT
    sorted_projections = projections.sort(dim=2).values
    return first.shape[1] * (sorted_projections[0] - sorted_projections[1]).square().mean()


def compute_nise_residual(values: Tensor, gradients: Tensor, target_distances: Tensor) -> Tensor:
    """Compute the NISE residual df/dt - 0.5 (g1 - f) exp(-f^2) |grad f| (N,).

    The residual is 0 when each level set moves along its normal toward the same level set of g1.

    Args:
        values: (N,) values of f.
        gradients: (N, D + 1) spacetime gradients of f.
        target_distances: (N,) values of g1.
    """
    time_derivatives = gradients[:, -1]
    inward_speeds = 0.5 * (target_distances - values) * compute_gaussian_weights(values)
    return time_derivatives - inward_speeds * compute_spatial_gradient_norms(gradients)


def compute_insd_residual(values: Tensor, gradients: Tensor, velocities: Tensor, jacobian: Tensor) -> Tensor:
    """Compute the INSD residual r - f n^T (grad V) n (N,), where n is the unit normal of the level set.

    Args:
        values: (N,) values of f.
        gradients: (N, D + 1) spacetime gradients of f.
        velocities: (N, D) values of V.
        jacobian: (D, D, N) spatial derivatives of V.
    """
    normals = normalize(gradients[:, :-1], dim=1).T
    normal_strain_rates = (normals[:, None] * jacobian * normals).sum((0, 1))
    return compute_level_set_residual(gradients, velocities) - values * normal_strain_rates
