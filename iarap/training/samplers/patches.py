"""Sampling batches of patches on a field's level sets, for deformation and for SDF fitting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import normalize

from iarap.errors import InputError
from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh, sample_faces, sample_points_on_faces
from iarap.geometry.patches.disks import DiskSettings, sample_disk
from iarap.geometry.patches.level_sets import (
    NarrowBand,
    find_narrow_band,
    project_to_level_sets,
    sample_band_points,
    sample_uniform_points,
)
from iarap.geometry.patches.meshing import (
    Patches,
    build_disk_patches,
    build_point_patches,
    build_triangle_patches,
    compute_level_errors,
)
from iarap.handles.hints import Hints
from iarap.handles.sampler import HandleSampler
from iarap.models.fields.base import Field, NormalizedField, Resolution
from iarap.models.fields.mesh import MeshField
from iarap.settings import Count, LengthRange, Range, check_settings
from iarap.shapes.base import Shape
from iarap.shapes.solids import SolidField
from iarap.shapes.types import FieldShape
from iarap.training.samplers.base import Sampler, sample_indices

STIFFNESS_SAMPLE_COUNT = 50_000  # random surface points, in addition to the proxy mesh's vertices
MAX_STIFFNESS_FACTOR = 100.0  # also for a rigid region, since a larger weight would dominate the handle term
JOINT_STIFFNESS_FACTOR = 0.1  # within a marked joint

CENTER_PROJECTION_STEPS = 5  # Newton steps onto the zero set in Algorithm 1
INTERIOR_POOL_SIZE = 8192  # candidates are tested in blocks of this size, until so many are inside
MAX_INTERIOR_CANDIDATES = 1 << 16
MIN_INTERIOR_POINT_COUNT = 64  # with fewer, the volume is negligible, and the volume term is omitted
MIN_GRADIENT_NORM = 1e-18  # a smaller gradient defines no tangent plane

OffsetStandardDeviations = Annotated[
    Sequence[float], Range(0, 1), LengthRange(1, 16), "standard deviations of the near-surface offsets"
]


@dataclass(frozen=True)
class PatchSettings(DiskSettings):
    """The `data` settings of a network: the shape of a patch, and the number and location of the patches."""

    surface: Annotated[int, Range(1, 1_000_000), "patches per step on the surface"] = 192
    near: Annotated[Count, "patches per step near the surface"] = 16
    far: Annotated[Count, "patches per step sampled uniformly in the domain"] = 4
    interior: Annotated[Count, "interior points per step, for the volume term"] = 48
    guide: Annotated[Count, "points per step that follow the graph solver's pose, if it is articulated"] = 0
    spread: OffsetStandardDeviations = (0.05,)
    pool: Annotated[int, Range(0, 20_000_000), "precomputed patches; 0: new patches at each step"] = 12_000
    sampler: Annotated[
        Literal["mesh", "rejection"], "sampling method of the patch centers; rejection is Algorithm 1"
    ] = "mesh"
    threshold: Annotated[float, Range(1e-4, 1), "largest |f| that rejection sampling accepts"] = 0.01
    per_area: Annotated[
        bool, "divide a patch's energy by its area; false: it grows with radius^2, as in Eq. 7"
    ] = True
    discretisation: Annotated[
        Literal["patches", "marching_cubes"], "discretization of the level sets (Figure 11)"
    ] = "patches"
    resolution: Annotated[Resolution, "grid resolution of marching cubes"] = 128
    levels: Annotated[
        Sequence[float], Range(-1, 1), LengthRange(0, 32), "additional nonzero levels of marching cubes"
    ] = ()


SDF_SAMPLING_SETTINGS = PatchSettings(
    density=1,
    surface=576,
    near=1584,
    far=240,
    interior=0,
    spread=(0.003, 0.003, 0.01, 0.01, 0.03, 0.1),
    pool=300_000,
)


def check_density(settings: DiskSettings, requires_triangles: bool) -> None:
    """Raise InputError unless `settings.density` is at least 3, or is 1 without `requires_triangles`."""
    if settings.density == 2 or (settings.density == 1 and requires_triangles):
        raise InputError(
            f"The setting data.density is {settings.density}, but a patch of triangles requires 3 or more."
        )


def _scale_counts_for_triangles(settings: PatchSettings) -> PatchSettings:
    """Return `settings` with each patch count scaled to a triangle count with as many vertices in total."""
    triangles_per_patch = max(settings.density // 3, 1)
    off_surface_factor = triangles_per_patch if settings.levels else 0
    return replace(
        settings,
        surface=triangles_per_patch * settings.surface,
        near=off_surface_factor * settings.near,
        far=off_surface_factor * settings.far,
    )


class PatchStiffness:
    """The weights of patches in the loss, from the stiffness and joint `hints` of `shape`.

    A patch has the stiffness factor of the surface sample that is nearest to its center.
    """

    def __init__(self, hints: Hints, shape: Shape) -> None:
        vertex_indices = shape.proxy_indices_and_faces[0]
        rng = np.random.default_rng(0)
        face_points, face_indices = sample_points_on_faces(shape.mesh, STIFFNESS_SAMPLE_COUNT, rng)
        positions = np.vstack([shape.mesh.vertices[vertex_indices], face_points])
        region_factors = hints.compute_stiffness_factors(vertex_indices, face_points, face_indices)
        joint_factors = JOINT_STIFFNESS_FACTOR ** hints.compute_joint_weights(positions)
        # Clipping comes last, so that a rigid region stays rigid within a joint.
        self.weights = (region_factors * joint_factors).clip(max=MAX_STIFFNESS_FACTOR)
        self.tree = KDTree(shape.normalization.normalize_points(positions))

    def query_weights(self, centers: Array) -> Array:
        """Return the weights (P,) of the patches with the normalized `centers` (P, 3)."""
        _, nearest_indices = self.tree.query(centers)
        return self.weights[nearest_indices]


class PatchBatch(NamedTuple):
    """The data of one training step, in normalized coordinates."""

    patches: Patches  # in three strata: on the surface, near it, and uniform in the domain
    counts: tuple[int, int, int]  # the number of patches in each stratum
    interior: Tensor  # (N, 3) points inside the shape; empty if it encloses no volume
    handles: HandleSampler | None
    generator: torch.Generator  # for the step's other random numbers


class PatchSampler(Sampler):
    """Samples patches for deformation or, with a density of 1, points for fitting.

    All coordinates are normalized. With rejection sampling, the patch centers include handle points, as in
    the paper.

    Args:
        field: The field on whose level sets the patches lie.
        surface_field: Its zero set as a mesh or a point cloud, from which surface and interior points are
            sampled. It may be `field` itself.
        settings: The `data` settings.
        seed: As for `Sampler`.
    """

    def __init__(
        self, field: Field, surface_field: SolidField, settings: PatchSettings, seed: int = 0
    ) -> None:
        check_settings(PatchSettings, vars(settings), "data.")
        check_density(settings, requires_triangles=False)
        super().__init__(seed, {})
        if settings.discretisation == "marching_cubes":
            settings = _scale_counts_for_triangles(settings)
        self.field = field
        self.surface_field = surface_field
        self.settings = settings
        self.counts = (settings.surface, settings.near, settings.far)
        self.handles: HandleSampler | None = None
        self.stiffness: PatchStiffness | None = None
        self.device: torch.device | None = None  # of the pools, once they are prepared

    @classmethod
    def from_shape_surface(
        cls,
        shape: Shape,
        settings: PatchSettings,
        seed: int,
        handles: HandleSampler | None = None,
        hints: Hints | None = None,
    ) -> Self:
        """Create a sampler for deformation, on the field of `shape` if it is a `FieldShape`.

        For any other `shape`, the field is the unsigned distance to its decimated proxy mesh.
        """
        proxy_field = MeshField(shape.proxy, signed=False)
        field: Field = proxy_field
        if isinstance(shape, FieldShape):
            field = NormalizedField(shape.field, shape.normalization)
        sampler = cls(field, proxy_field, settings, seed)
        if handles:
            sampler.handles = handles
            sampler.placement = handles.placement
        if hints:
            sampler.stiffness = PatchStiffness(hints, shape)
        return sampler

    @classmethod
    def from_shape_solid(cls, shape: Shape, settings: PatchSettings, seed: int) -> Self:
        """Create a sampler for fitting, of points with their signed distances to the solid of `shape`."""
        solid = shape.solid
        sampler = cls(solid.field, solid.field, settings, seed)
        sampler.placement = solid.normalization._asdict() | {"box": solid.field.bounds().tolist()}
        return sampler

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"device": None}  # another process prepares the pools again, on its device

    def validate_settings(self) -> None:
        self.build_patches([1, 0, 0], self.create_generator(self.field.device))

    def prepare_pools(self, device: torch.device) -> None:
        """Build the pools of interior points and of patches on `device`, unless they exist on `device`."""
        if self.device == device:
            return
        self.device = device
        self.field.to(device)
        if self.handles:
            self.handles = self.handles.to(device)
        self.interior_pool = self._build_interior_pool().to(device)
        self.patch_pool: Patches | None = None
        if self.settings.pool:
            self._prepare_patch_pool(device)

    def _build_interior_pool(self) -> Tensor:
        """Return the points (N, 3) of a Sobol sequence that are inside the shape.

        The result is empty if there are fewer than `MIN_INTERIOR_POINT_COUNT`.
        """
        if not self.settings.interior:
            return torch.empty(0, 3)
        min_corner, max_corner = self.surface_field.bounds()
        sobol_engine = torch.quasirandom.SobolEngine(3, scramble=True, seed=self.seed)
        interior_points = np.empty((0, 3))
        for _ in range(MAX_INTERIOR_CANDIDATES // INTERIOR_POOL_SIZE):
            candidates = (
                min_corner + (max_corner - min_corner) * sobol_engine.draw(INTERIOR_POOL_SIZE).numpy()
            )
            is_inside = self.surface_field.contains_points(candidates)
            interior_points = np.vstack([interior_points, candidates[is_inside]])
            if len(interior_points) >= INTERIOR_POOL_SIZE:
                break
        if len(interior_points) < MIN_INTERIOR_POINT_COUNT:
            return torch.empty(0, 3)
        return torch.from_numpy(interior_points).float()

    def _prepare_patch_pool(self, device: torch.device) -> None:
        """Build `patch_pool` on `device`, with the sizes of its three strata proportional to `counts`."""
        pool_counts = [math.ceil(self.settings.pool * count / sum(self.counts)) for count in self.counts]
        pool_offsets = [0, pool_counts[0], pool_counts[0] + pool_counts[1]]
        self.patch_pool = self.build_patches(pool_counts, self.create_generator(device))
        # For each patch of a batch, the size and the offset of the stratum that it is sampled from.
        batch_counts = torch.tensor(self.counts)
        self.stratum_sizes = torch.tensor(pool_counts).repeat_interleave(batch_counts).to(device)
        self.stratum_offsets = torch.tensor(pool_offsets).repeat_interleave(batch_counts).to(device)

    def sample_batch(self, generator: torch.Generator) -> PatchBatch:
        self.prepare_pools(generator.device)
        patches = self._sample_patches(generator)
        interior_points = self._sample_interior_points(generator)
        handles = self.handles
        if handles and len(handles.guide_pairs):
            guide_indices = sample_indices(len(handles.guide_pairs), self.settings.guide, generator)
            handles = handles._replace(guide_pairs=handles.guide_pairs[guide_indices])
        return PatchBatch(patches, self.counts, interior_points, handles, generator)

    def _sample_patches(self, generator: torch.Generator) -> Patches:
        if self.patch_pool is None:
            return self.build_patches(list(self.counts), generator)
        # The range is so much larger than a stratum that the remainders are practically uniform.
        random_integers = sample_indices(1 << 40, len(self.stratum_sizes), generator)
        return self.patch_pool.select_patches(random_integers % self.stratum_sizes + self.stratum_offsets)

    def _sample_interior_points(self, generator: torch.Generator) -> Tensor:
        """Return consecutive points (N, 3) of `interior_pool`, to preserve its low discrepancy."""
        pool_size = len(self.interior_pool)
        if not pool_size:
            return self.interior_pool
        start = sample_indices(pool_size, 1, generator)
        indices = (start + torch.arange(self.settings.interior, device=generator.device)) % pool_size
        return self.interior_pool[indices]

    def compute_patch_errors(self, device: torch.device, scale: float = 1.0) -> dict[str, float]:
        """Return the mean (Eq. 13) and the maximum (Eq. 9) level error of one batch's surface patches.

        Both are computed on `device` and multiplied by `scale`. With a density of 1, the result is empty.
        """
        if self.settings.density == 1:
            return {}
        generator = self.create_generator(device, 0)
        surface_indices = torch.arange(self.counts[0], device=device)
        surface_patches = self.sample_batch(generator).patches.select_patches(surface_indices)
        mean_error, max_error = compute_level_errors(self.field, surface_patches, generator)
        return {"patch_error_mean": scale * mean_error, "patch_error_max": scale * max_error}

    def build_patches(self, counts: list[int], generator: torch.Generator) -> Patches:
        """Return new patches with their stiffness weights, each on the level set through its center.

        Args:
            counts: The number of patches on the surface, near it, and uniform in the domain.
            generator: The source of random numbers, which also determines the device.
        """
        if self.settings.discretisation == "marching_cubes":
            patches = self._sample_marching_cubes_triangles(counts, generator)
        else:
            patches = self._build_tangent_patches(self._sample_centers(counts, generator), generator)
        if self.stiffness:
            hinted_count = counts[0] + counts[1]  # hints do not apply far from the surface
            weights = self.stiffness.query_weights(patches.centres[:hinted_count].cpu().numpy())
            patches.stiffness[:hinted_count] = torch.from_numpy(weights)
        if not self.settings.per_area:
            patches.stiffness.mul_((self.settings.radius / DiskSettings.radius) ** 2)
        return patches

    @cached_property
    def _narrow_band(self) -> NarrowBand:
        generator = self.create_generator(self.field.device, 1)
        return find_narrow_band(self.field, self.settings.threshold, generator)

    def _sample_surface_by_rejection(self, count: int, generator: torch.Generator) -> Tensor:
        """Return points (count, 3) on the zero set by Algorithm 1. At most half are handle points."""
        device = generator.device
        handle_points = self.handles.sources if self.handles else torch.empty(0, 3, device=device)
        permutation = torch.randperm(len(handle_points), generator=generator, device=device)
        handle_points = handle_points[permutation[: count // 2]]
        band_points = sample_band_points(self.field, count - len(handle_points), self._narrow_band, generator)
        projected_points = project_to_level_sets(
            self.field.evaluate_with_gradient,
            band_points,
            0.0,
            CENTER_PROJECTION_STEPS,
            self.settings.threshold,
        )
        return torch.cat([handle_points, projected_points])

    def _sample_surface_points(self, count: int, generator: torch.Generator) -> Tensor:
        if self.settings.sampler == "rejection":
            return self._sample_surface_by_rejection(count, generator)
        rng = np.random.default_rng(generator.initial_seed())
        return torch.from_numpy(self.surface_field.sample_surface(count, rng)).float().to(generator.device)

    def _sample_centers(self, counts: list[int], generator: torch.Generator) -> Tensor:
        """Return the centers (sum(counts), 3) of the surface, near and far patches, in that order."""
        device = generator.device
        surface_count, near_count, far_count = counts
        points = self._sample_surface_points(surface_count + near_count, generator)
        surface_points, near_points = points.split([surface_count, near_count])
        # The near points cycle through the standard deviations.
        deviations = np.resize(np.array(self.settings.spread, np.float32), (near_count, 1))
        noise = torch.randn(near_points.shape, generator=generator, device=device)
        near_points = near_points + torch.from_numpy(deviations).to(device, non_blocking=True) * noise
        return torch.cat([surface_points, near_points, sample_uniform_points(far_count, generator)])

    def _build_tangent_patches(self, centers: Tensor, generator: torch.Generator) -> Patches:
        """Return a tangent disk (Eq. 1) at each of `centers` (P, 3), projected onto its level set (Eq. 2).

        With a density of 1, a patch is only its center.
        """
        settings = self.settings
        device = generator.device
        levels, gradients = self.field.evaluate_with_gradient(centers)
        has_gradient = gradients.norm(dim=1, keepdim=True) > MIN_GRADIENT_NORM
        fallback_normal = torch.eye(3, device=device)[2]  # where the field is constant, any plane is tangent
        normals = normalize(gradients.where(has_gradient, fallback_normal), dim=1, eps=0)
        if settings.density == 1:
            return build_point_patches(centers, levels, normals)
        rng = np.random.default_rng(generator.initial_seed())
        disk = sample_disk(settings.density, settings.distribution, rng)
        angles = 2 * torch.pi * torch.rand(len(centers), generator=generator, device=device)
        return build_disk_patches(
            self.field.evaluate_with_gradient,
            centers,
            levels,
            normals,
            angles,
            disk,
            settings.radius,
            settings.projections,
            settings.retries,
        )

    @cached_property
    def _level_meshes(self) -> dict[float, Mesh]:
        """The marching cubes mesh of the zero set and of each of `settings.levels`, by level."""
        field = self.field
        if isinstance(field, MeshField):
            field = MeshField(field.mesh, signed=True)
        levels = {0.0, *self.settings.levels}
        return {level: field.extract(self.settings.resolution, level) for level in levels}

    def _sample_marching_cubes_triangles(self, counts: list[int], generator: torch.Generator) -> Patches:
        """Return `counts[0]` triangles of the zero set, then the other levels', as patches (Figure 11)."""
        surface_count, near_count, far_count = counts
        rng = np.random.default_rng(generator.initial_seed())
        off_surface_levels = np.resize(self.settings.levels or [0.0], near_count + far_count)
        levels = np.concatenate([np.zeros(surface_count), off_surface_levels])
        corners = np.empty((len(levels), 3, 3))
        for level, mesh in self._level_meshes.items():
            is_on_level = levels == level
            corners[is_on_level] = mesh.vertices[sample_faces(mesh, int(is_on_level.sum()), rng)]
        device = generator.device
        return build_triangle_patches(
            torch.from_numpy(corners).float().to(device), torch.from_numpy(levels).float().to(device)
        )
