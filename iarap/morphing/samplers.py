"""The training samples of a morph: a random spacetime batch for each step, and tracers.

Tracers are persistent events that follow the moving surface during training, by a random walk and Newton
projections. All lengths are in normalized coordinates.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from iarap.geometry.mesh.mass_properties import sample_boundary
from iarap.morphing.endpoints import MorphEndpoints
from iarap.morphing.equations import compute_spatial_gradient_norms
from iarap.morphing.inputs import ShapePair
from iarap.settings import Count, Range, check_settings
from iarap.training.samplers.base import Sampler
from iarap.training.samplers.patches import OffsetStandardDeviations

POINT_POOL_SIZE = 100_000  # precomputed points on, and also inside, each solid

TRACER_GROUP_COUNT = 8  # each step uses one group, so that successive steps see different events
POSITION_JITTER_STD = 0.015
TIME_JITTER_STD = 0.04  # lets tracers find the times at which a thin part would vanish undetected
TRACER_RESAMPLE_FRACTION = 1 / 16  # of a group, replaced in each step
MIN_GRADIENT_NORM = 0.3  # lower bound of |grad f| wherever it is a divisor
MAX_NEWTON_STEP = 0.1  # as a multiple of grad f


@dataclass(frozen=True)
class SpacetimeSettings:
    """The sample counts of a `SpacetimeBatch`, and the `spread` of its near-surface samples.

    Lengths are in normalized coordinates, in which both shapes lie within 0.9 of the origin.
    """

    surface: Annotated[int, Range(1, 1_000_000), "points per step on the surface of each shape"] = 90
    near: Annotated[Count, "points per step near the surface of each shape"] = 135
    far: Annotated[Count, "uniform points per step in the domain, for each shape"] = 63
    spread: OffsetStandardDeviations = (0.02, 0.02, 0.07)
    anywhere: Annotated[int, Range(1, 1_000_000), "uniform points per step in space and time"] = 256
    interior: Annotated[Count, "points per step inside each shape, for pretraining"] = 256


class SpacetimeBatch(NamedTuple):
    """The endpoint, interior and spacetime samples of one training step."""

    endpoint_samples: Tensor  # (2, N, D) points on each solid's surface, then near it, then uniform
    uniform_events: Tensor  # (M, D + 1) events that are uniform in space and time
    interior: Tensor  # (2, P, D) points inside each solid
    landmarks: Tensor  # (2, L, D) points on the source, and their corresponding points on the target
    endpoints: MorphEndpoints
    generator: torch.Generator  # for any other random numbers of this step


class SpacetimeSampler(Sampler):
    """Draws a `SpacetimeBatch` for each step from point pools that are precomputed for `pair`."""

    def __init__(self, pair: ShapePair, settings: SpacetimeSettings, seed: int) -> None:
        check_settings(SpacetimeSettings, vars(settings), "data.")
        super().__init__(seed, vars(pair.placement))
        self.settings = settings
        self.endpoints = pair.endpoints
        rng = np.random.default_rng(seed)
        surface_points = [sample_boundary(solid, POINT_POOL_SIZE, rng) for solid in self.endpoints.solids]
        interior_points = self.endpoints.sample_interior(POINT_POOL_SIZE, rng)
        near_stds = np.resize(settings.spread, settings.near)
        landmarks = [
            pair.placement.interpolate_transform(end).normalize_points(pair.landmarks[end]) for end in (0, 1)
        ]
        arrays = {
            "surface": np.stack(surface_points),
            "interior": interior_points,
            "offset_stds": np.concatenate([np.zeros(settings.surface), near_stds]),
            "landmarks": np.stack(landmarks),
            "spacetime_bounds": np.c_[self.endpoints.bounds, [0, 1]],
        }
        self.pools = {name: torch.from_numpy(array).float() for name, array in arrays.items()}

    def prepare_pools(self, device: torch.device) -> None:
        self.endpoints.to(device)
        self.pools = {name: pool.to(device) for name, pool in self.pools.items()}

    def sample_batch(self, generator: torch.Generator) -> SpacetimeBatch:
        device = generator.device
        self.prepare_pools(device)
        settings = self.settings
        lower, upper = self.pools["spacetime_bounds"]

        def sample_pool(name: str, count: int) -> Tensor:
            indices = torch.randint(POINT_POOL_SIZE, (count,), generator=generator, device=device)
            return self.pools[name][:, indices]

        def sample_uniform_events(*shape: int) -> Tensor:
            unit_samples = torch.rand(*shape, len(lower), generator=generator, device=device)
            return lower + (upper - lower) * unit_samples

        surface_points = sample_pool("surface", settings.surface + settings.near)
        noise = torch.randn(surface_points.shape, generator=generator, device=device)
        near_points = surface_points + self.pools["offset_stds"][:, None] * noise
        far_points = sample_uniform_events(2, settings.far)[..., :-1]
        return SpacetimeBatch(
            endpoint_samples=torch.cat([near_points, far_points], 1),
            uniform_events=sample_uniform_events(settings.anywhere),
            interior=sample_pool("interior", settings.interior),
            landmarks=self.pools["landmarks"],
            endpoints=self.endpoints,
            generator=generator,
        )


def initialize_tracers(count: int, bounds: Tensor, generator: torch.Generator) -> Tensor:
    """Sample events (TRACER_GROUP_COUNT, count, D + 1) uniformly in `bounds` (2, D) and in time."""
    shape = (TRACER_GROUP_COUNT, count, bounds.shape[1] + 1)
    events = torch.rand(shape, generator=generator, device=bounds.device)
    events[..., :-1] = torch.lerp(bounds[0], bounds[1], events[..., :-1])
    return events


def jitter_tracers(events: Tensor, generator: torch.Generator) -> Tensor:
    """Perturb `events` (N, D + 1) by one random walk step, with times reflected at 0 and 1."""
    noise = torch.randn(events.shape, generator=generator, device=events.device)
    points = events[:, :-1] + POSITION_JITTER_STD * noise[:, :-1]
    times = events[:, -1:] + TIME_JITTER_STD * noise[:, -1:]
    reflected_times = 1 - (1 - times.abs()).abs()
    return torch.cat([points, reflected_times], 1)


@torch.no_grad()
def project_tracers(
    tracer_count: int,
    events: Tensor,
    values: Tensor,
    gradients: Tensor,
    bounds: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """Project the tracers in `events` toward the zero set by one Newton step, and resample a subset.

    The tracers with the largest |f| plus noise are replaced by the candidates with the smallest |f|.

    Args:
        tracer_count: The number of tracers.
        events: (N, D + 1) tracers, followed by the candidates.
        values: (N,) values of f at `events`.
        gradients: (N, D + 1) spacetime gradients of f at `events`.
        bounds: (2, D) box to which the positions are clamped.
        generator: The source of random numbers.

    Returns:
        The new tracers (tracer_count, D + 1), in random order.
    """
    gradient_norms = compute_spatial_gradient_norms(gradients).clamp(min=MIN_GRADIENT_NORM)
    step_sizes = (values / gradient_norms.square()).clamp(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)
    points = (events[:, :-1] - step_sizes[:, None] * gradients[:, :-1]).clamp(bounds[0], bounds[1])

    candidate_count = len(values) - tracer_count
    tracer_distances, candidate_distances = values.abs().split([tracer_count, candidate_count])
    resample_count = min(int(TRACER_RESAMPLE_FRACTION * tracer_count), candidate_count)
    noise = torch.rand(tracer_count, generator=generator, device=events.device)
    noisy_distances = tracer_distances + 3 * MAX_NEWTON_STEP * noise
    kept_indices = noisy_distances.argsort()[: tracer_count - resample_count]
    new_indices = tracer_count + candidate_distances.topk(resample_count, largest=False).indices
    permutation = torch.randperm(tracer_count, generator=generator, device=events.device)
    selected_indices = torch.cat([kept_indices, new_indices])[permutation]
    return torch.cat([points, events[:, -1:]], 1)[selected_indices]
