"""The optimal transport baseline: particles on straight lines, splatted and contoured at half density."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from iarap.geometry.grids import count_points_on_grid, interpolate_grid
from iarap.geometry.isosurface import RegularGrid
from iarap.geometry.mesh.mass_properties import compute_signed_volume
from iarap.morphing.endpoints import MorphEndpoints
from iarap.morphing.motions import FieldSnapshot, Motion
from iarap.settings import Injected, Range

PARTICLE_COUNT = 300_000
MIN_PARTICLES_PER_CELL = 4  # expected count in an interior cell of the splatting grid
MIN_CELL_SIZE = 0.012  # in normalized coordinates
NEIGHBOR_COUNT = 12  # samples whose displacements are averaged for each particle


@dataclass(eq=False, repr=False)
class TransportMotion(Motion, kind="transport_motion"):
    """A motion along the Sinkhorn transport plan between points inside the two solids."""

    dimensions: Injected[int] = 3
    samples: Annotated[int, Range(16, 20_000), "points sampled inside each solid"] = 4000
    blur: Annotated[float, Range(0.04, 1), "length scale of the entropic regularization"] = 0.04

    def __post_init__(self) -> None:
        # The position of each particle at t = 0 and at t = 1.
        self.paths = torch.nn.Buffer(torch.zeros(2, PARTICLE_COUNT, self.dimensions))

    def fit_to_endpoints(
        self, endpoints: MorphEndpoints, iteration_count: int, rng: np.random.Generator
    ) -> None:
        """Compute the particle paths between `endpoints`, in at most `iteration_count` Sinkhorn iterations.

        The transport plan is computed on a subset of the particles. The displacement of each particle is the
        mean displacement of its nearest neighbors in that subset.
        """
        import ot

        source_particles, target_particles = endpoints.sample_interior(PARTICLE_COUNT, rng)
        source_samples = source_particles[: self.samples]
        target_samples = target_particles[: self.samples]
        costs = ot.dist(source_samples, target_samples)
        plan = ot.sinkhorn([], [], costs, 2 * self.blur**2, numItermax=iteration_count, warn=False)
        sample_displacements = plan @ target_samples / plan.sum(1, keepdims=True) - source_samples
        _, neighbor_indices = KDTree(source_samples).query(source_particles, NEIGHBOR_COUNT)
        final_particles = source_particles + sample_displacements[neighbor_indices].mean(1)
        self.paths.copy_(torch.from_numpy(np.stack([source_particles, final_particles])))

    def build_snapshot(self, time: float, endpoints: MorphEndpoints) -> FieldSnapshot:
        """Splat the particles at `time` to a grid, and return a field that is 0 where the density is 0.5."""
        dimensions = endpoints.dimensions
        particle_volume = compute_signed_volume(endpoints.solids[0]) / PARTICLE_COUNT
        cell_size = max((MIN_PARTICLES_PER_CELL * particle_volume) ** (1 / dimensions), MIN_CELL_SIZE)
        grid = RegularGrid.from_bounds(endpoints.bounds, cell_size)
        particles = torch.lerp(self.paths[0], self.paths[1], time).cpu().numpy()
        counts = count_points_on_grid(particles, grid)
        density = gaussian_filter(counts * particle_volume / cell_size**dimensions, 1.0)
        # Across a blurred boundary the density changes by 1 / sqrt(2 pi) per cell, so |grad f| = 1 there.
        values = (0.5 - density) * np.sqrt(2 * np.pi) * cell_size
        value_grid = torch.from_numpy(values[None]).to(self.paths)
        grid_bounds = torch.from_numpy(grid.bounds).to(self.paths)
        return lambda points: interpolate_grid(value_grid, grid_bounds, points)[:, 0]
