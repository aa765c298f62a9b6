"""Projection onto the level sets of a field f, and rejection sampling near its zero set."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool3d

from iarap.errors import InputError

NEWTON_TOLERANCE = 0.04  # as a fraction of the maximum step; a shorter Newton step means convergence
GRID_RESOLUTION = 48  # in cells along each axis of the domain [-1, 1]^3
EVALUATION_CHUNK_SIZE = 1 << 13  # in points
TRIAL_COUNT = 1 << 15  # the number of candidates from which the acceptance rate is estimated
MIN_ACCEPTANCE_RATE = 5e-4

TensorFunction = Callable[[Tensor], Tensor]
# points (N, 3) -> values (N,) and gradients (N, 3)
ValueAndGradientFunction = Callable[[Tensor], tuple[Tensor, Tensor]]


class NarrowBand(NamedTuple):
    """The grid cells of the domain that may contain points with |f| < `threshold`."""

    corners: Tensor  # (C, 3) the minimum corner of each cell
    threshold: float
    acceptance_rate: float  # the fraction of the cells' volume in which |f| < `threshold`


def project_to_level_sets(
    evaluate_with_gradient: ValueAndGradientFunction,
    points: Tensor,
    levels: Tensor | float,
    step_count: int,
    max_step: Tensor | float,
) -> Tensor:
    """Project `points` (N, 3) onto their level sets by Eq. 2, and return the new points (N, 3).

    One more division by the gradient norm makes Eq. 2 Newton's method, which suits fields of any scale. After
    a point overshoots its level, its steps are limited to half of that step, so it cannot oscillate.
    Converged points are not evaluated again.

    Args:
        evaluate_with_gradient: Returns the field's values and gradients at points.
        points: (N, 3) initial positions.
        levels: The target value of the field, as a scalar or (N,).
        step_count: The maximum number of Newton steps.
        max_step: The maximum length of a step, as a scalar or (N,).
    """
    points = points.clone()
    levels = torch.as_tensor(levels).to(points).expand(len(points))
    max_steps = torch.as_tensor(max_step).to(points).expand(len(points))
    active_indices = torch.arange(len(points), device=points.device)
    steps = torch.zeros_like(max_steps)
    step_limits = max_steps
    for _ in range(step_count):
        values, gradients = evaluate_with_gradient(points[active_indices])
        gradient_norms = gradients.norm(dim=1).clamp(min=1e-30)
        distances = (values - levels[active_indices]) / gradient_norms
        has_overshot = distances * steps < 0
        step_limits = torch.where(has_overshot, steps.abs() / 2, step_limits)
        steps = distances.clamp(-step_limits, step_limits)
        directions = gradients / gradient_norms[:, None]
        points[active_indices] -= (steps[:, None] * directions).to(points.dtype)

        is_active = distances.abs() > step_limits.minimum(NEWTON_TOLERANCE * max_steps[active_indices])
        active_indices = active_indices[is_active]
        steps = steps[is_active]
        step_limits = step_limits[is_active]
        if not len(active_indices):
            break
    return points


def sample_uniform_points(count: int, generator: torch.Generator) -> Tensor:
    """Return points (`count`, 3) that are uniform in the domain [-1, 1]^3."""
    return torch.rand(count, 3, generator=generator, device=generator.device) * 2 - 1


def _evaluate_points(function: TensorFunction, points: Tensor) -> Tensor:
    with torch.no_grad():
        return torch.cat([function(chunk) for chunk in points.split(EVALUATION_CHUNK_SIZE)])


def _sample_cell_points(corners: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return points (`count`, 3) that are uniform in the grid cells with the minimum `corners` (C, 3)."""
    cell_indices = torch.randint(len(corners), (count,), generator=generator, device=generator.device)
    offsets = (sample_uniform_points(count, generator) + 1) / GRID_RESOLUTION
    return corners.to(generator.device)[cell_indices] + offsets


def find_narrow_band(function: TensorFunction, threshold: float, generator: torch.Generator) -> NarrowBand:
    """Find the grid cells in which the absolute value of `function` may be below `threshold`.

    A cell is included if the sign changes in it, or if a unit gradient would take the value at one of its
    corners below `threshold` within half of the cell's diagonal.

    Raises:
        InputError: If the acceptance rate in those cells is below `MIN_ACCEPTANCE_RATE`.
    """
    coordinates = torch.linspace(-1, 1, GRID_RESOLUTION + 1, device=generator.device)
    values = _evaluate_points(function, torch.cartesian_prod(coordinates, coordinates, coordinates))
    values = values.view(1, *[len(coordinates)] * 3)
    cell_maxima = max_pool3d(values, 2, 1)
    cell_minima = -max_pool3d(-values, 2, 1)
    margin = threshold + 3**0.5 / GRID_RESOLUTION
    is_in_band = (cell_minima < margin) & (cell_maxima > -margin)
    corners = coordinates[is_in_band[0].nonzero()]

    # If no cell qualifies, the rate is measured at a single point outside the band.
    trials = _sample_cell_points(corners, TRIAL_COUNT, generator) if len(corners) else coordinates[None, :3]
    acceptance_rate = float((_evaluate_points(function, trials).abs() < threshold).float().mean())
    if acceptance_rate < MIN_ACCEPTANCE_RATE:
        raise InputError(
            f"The field has too little surface for rejection sampling: data.threshold={threshold} accepts "
            f"{acceptance_rate:.3%} of the candidates, expected at least {MIN_ACCEPTANCE_RATE:.2%}. "
            "Increase data.threshold."
        )
    return NarrowBand(corners, threshold, acceptance_rate)


def sample_band_points(
    function: TensorFunction, count: int, band: NarrowBand, generator: torch.Generator
) -> Tensor:
    """Return uniform points (`count`, 3) with |f| < `band.threshold`: the rejection step of Algorithm 1.

    One batch of candidates is sized from the band's acceptance rate, so there is no loop. If fewer than
    `count` are accepted, the rejected candidates with the smallest |f| complete the result.
    """
    candidate_count = round((count + 4 * count**0.5) / band.acceptance_rate)
    candidates = _sample_cell_points(band.corners, candidate_count, generator)
    distances = _evaluate_points(function, candidates).abs()
    sort_keys = distances * (distances >= band.threshold)  # zero for accepted candidates
    return candidates[sort_keys.argsort(stable=True)[:count]]
