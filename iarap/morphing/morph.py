"""A trained morph in input coordinates, which can be evaluated or meshed at any time."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from iarap.errors import InputError, check_time
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import compute_bounds, pad_bounds
from iarap.geometry.grids import sample_distance_grid
from iarap.geometry.isosurface import RegularGrid
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.mass_properties import (
    compute_face_measures,
    compute_signed_volume,
    extract_closed_zero_set,
)
from iarap.models.fields.base import Field, check_resolution
from iarap.models.serialization import Storable
from iarap.morphing.detail import DetailTransfer
from iarap.morphing.endpoints import DOMAIN_PADDING, MorphEndpoints, MorphResolution, Placement
from iarap.morphing.motions import FieldSnapshot, FlowMotion, MeshMotion, Motion
from iarap.runtime.torch_threads import parallel_map

VOLUME_TOLERANCE = 2e-4  # relative to the target volume
MAX_VOLUME_ITERATIONS = 12
MAX_LEVEL_STEP = DOMAIN_PADDING / 4  # of one secant iteration, in normalized coordinates
MAX_CONCURRENT_GRID_SAMPLES = 1 << 25  # summed over the frames that are extracted in parallel


class MorphFrame(NamedTuple):
    """The shape at one time, in input coordinates."""

    time: float
    mesh: Mesh
    raw_volume: float  # the volume that the mesh would have without its offset
    offset: float  # the distance by which the surface was offset to have the target volume


def select_frame_indices(frame_count: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced indices into `frame_count` frames, including both ends."""
    return np.unique(np.linspace(0, frame_count - 1, max_count).round().astype(int))


def check_stored_faces(faces: Array, vertex_count: int) -> None:
    """Raise InputError unless the `faces` of a stored morph are non-empty and index existing vertices."""
    if not (len(faces) and faces.min() >= 0 and faces.max() < vertex_count):
        raise InputError(
            f"The stored morph is corrupt: expected faces with vertex indices from 0 to {vertex_count - 1}. "
            "Compute the morph again."
        )


def _find_level_set_with_volume(
    values: Array, grid: RegularGrid, target_volume: float, mesh: Mesh
) -> tuple[Mesh, float]:
    """Find the level set that encloses `target_volume`, by the secant method.

    Args:
        values: The field at the points of `grid`, in its shape.
        grid: The sampling grid.
        target_volume: The volume to enclose.
        mesh: The zero set of `values`, from which the iteration starts.

    Returns:
        The mesh of the level set, and its level.
    """
    level = 0.0
    volume = compute_signed_volume(mesh)
    # For a distance field, the derivative of the volume with respect to the level is the surface area.
    derivative = compute_face_measures(mesh).sum() if len(mesh.faces) else target_volume / grid.spacing
    for _ in range(MAX_VOLUME_ITERATIONS):
        if abs(volume - target_volume) <= VOLUME_TOLERANCE * target_volume:
            break
        level_step = float(np.clip((target_volume - volume) / derivative, -MAX_LEVEL_STEP, MAX_LEVEL_STEP))
        level += level_step
        mesh = extract_closed_zero_set(values - np.float32(level), grid.origin, grid.spacing)
        previous_volume = volume
        volume = compute_signed_volume(mesh)
        derivative = max((volume - previous_volume) / level_step, derivative / 4)
    return mesh, level


class MorphField(Field):
    """`morph` at a fixed `time`, minus `offset`, as a field of points (N, D) in input coordinates.

    It approximates a signed distance only near its surface.
    """

    def __init__(self, morph: Morph, time: float, offset: float) -> None:
        super().__init__()
        self.morph = morph
        self.time = time
        self.offset = offset
        self.transform = morph.placement.interpolate_transform(time)
        # A snapshot holds tensors that do not move with the module, so each device needs its own.
        self._snapshots: dict[torch.device, FieldSnapshot] = {}

    @torch.inference_mode(False)
    def _get_snapshot(self) -> FieldSnapshot:
        if self.device not in self._snapshots:
            self._snapshots[self.device] = self.morph.build_snapshot(self.time)
        return self._snapshots[self.device]

    def bounds(self, level: float = 0.0) -> Array:
        axis_limits = self.morph.endpoints.domain_bounds.T.tolist()
        corners = np.array(list(product(*axis_limits)))
        return pad_bounds(compute_bounds(self.transform.denormalize_points(corners)), max(level, 0))

    def forward(self, points: Tensor) -> Tensor:
        center = torch.from_numpy(self.transform.center).to(points.device)
        rotation = torch.from_numpy(self.transform.rotation).to(points.device)
        lower, upper = self.morph.endpoints.domain_bounds
        normalized_points = ((points - center) @ rotation / self.transform.scale).to(lower)
        # Outside the domain, the field is extrapolated by the distance to the domain.
        clamped_points = normalized_points.clamp(lower, upper)
        values = self._get_snapshot()(clamped_points) + (normalized_points - clamped_points).norm(dim=1)
        return values.to(points) * self.transform.scale - self.offset


class Morph(Storable, kind="morph"):
    """A motion together with its two solids and their placement. Times range from 0 to 1.

    Args:
        motion: The trained motion, in normalized coordinates.
        placement: The fields of a `Placement`.
        sizes: The vertex count and the face count of each solid. The solids are stored as buffers.
        resolution: The number of grid samples along the longest axis, or None to derive it from the solids.
        roomy: Whether the domain contains the solids in any orientation.
        detail: Whether to advect the detail of each endpoint along the flow; see `DetailTransfer`.
        correct: Whether to offset each frame so that it has the target volume.
    """

    def __init__(
        self,
        motion: Motion,
        placement: dict[str, Any],
        sizes: Sequence[Sequence[int]],
        resolution: MorphResolution,
        roomy: bool,
        detail: bool,
        correct: bool,
    ) -> None:
        super().__init__()
        self.motion = motion
        self.placement = Placement(**placement)
        self.dimensions = len(self.placement.centres[0])
        # Holds at most one item. The list prevents torch from registering it as a submodule.
        self._endpoints_cache: list[MorphEndpoints] = []
        self._detail_transfers: dict[torch.device, DetailTransfer] = {}
        self._offsets_by_time: dict[float, float] = {}
        for end, (vertex_count, face_count) in enumerate(sizes):
            vertices = torch.empty(vertex_count, self.dimensions, dtype=torch.float64)
            faces = torch.empty(face_count, self.dimensions, dtype=torch.int32)
            self.register_buffer(f"vertices_{end}", vertices)
            self.register_buffer(f"faces_{end}", faces)

    def set_solids(self, solids: Sequence[Mesh], endpoints: MorphEndpoints) -> Self:
        """Copy `solids` into the buffers, and cache their `endpoints` to avoid recomputing the distances."""
        for end, solid in enumerate(solids):
            self.get_buffer(f"vertices_{end}").copy_(torch.from_numpy(np.array(solid.vertices)))
            self.get_buffer(f"faces_{end}").copy_(torch.from_numpy(np.array(solid.faces)))
        self._endpoints_cache = [endpoints]
        return self

    def get_solid(self, end: int) -> Mesh:
        """Return a copy of the source (`end` = 0) or the target (`end` = 1), in input coordinates."""
        vertices = self.get_buffer(f"vertices_{end}").cpu().numpy()
        faces = self.get_buffer(f"faces_{end}").cpu().numpy()
        check_stored_faces(faces, len(vertices))
        return Mesh(vertices.copy(), faces.astype(np.int64))

    @property
    def endpoints(self) -> MorphEndpoints:
        """The normalized solids and their distance grids, which are computed on first use and not stored."""
        if not self._endpoints_cache:
            solids = [self.get_solid(0), self.get_solid(1)]
            endpoints = MorphEndpoints.from_placement(
                solids, self.placement, self.settings["resolution"], self.settings["roomy"]
            )
            self._endpoints_cache.append(endpoints)
        return self._endpoints_cache[0].to(self.device)

    def interpolate_volume(self, time: float) -> float:
        """Return the target volume at `time`, in input coordinates."""
        return self.placement.interpolate_volume(time)

    def _get_detail_transfer(self) -> DetailTransfer | None:
        """Return the cached detail transfer for the current device, or None if this morph has none."""
        is_cached = self.device in self._detail_transfers
        if not is_cached and self.settings["detail"] and isinstance(self.motion, FlowMotion):
            self._detail_transfers[self.device] = DetailTransfer(self.motion, self.endpoints)
        return self._detail_transfers.get(self.device)

    def build_snapshot(self, time: float) -> FieldSnapshot:
        """Return the field at `time` in normalized coordinates, without its volume offset."""
        check_time(time)
        if detail_transfer := self._get_detail_transfer():
            return detail_transfer.build_snapshot(time)
        return self.motion.build_snapshot(time, self.endpoints)

    def extract_frame(self, time: float, resolution: int | None = None) -> MorphFrame:
        """Extract the frame at `time`, with `resolution` samples along the longest axis.

        If `detail` is true and `resolution` is None, the frames at t = 0 and 1 are the input solids. If
        `correct` is false, a `MeshMotion` returns its advected mesh regardless of `resolution`.
        """
        if time in (0, 1) and self.settings["detail"] and resolution is None:
            solid = self.get_solid(int(time))
            return MorphFrame(time, solid, compute_signed_volume(solid), 0.0)
        if resolution is not None:
            check_resolution(resolution)
        check_time(time)
        transform = self.placement.interpolate_transform(time)
        if isinstance(self.motion, MeshMotion) and not self.settings["correct"]:
            mesh = self.motion.advect_mesh(time, self.endpoints).transform_vertices(
                transform.denormalize_points
            )
            return MorphFrame(time, mesh, compute_signed_volume(mesh), 0.0)

        snapshot = self.build_snapshot(time)
        grid = self.endpoints.build_grid(resolution) if resolution else self.endpoints.grid
        values = sample_distance_grid(
            grid, lambda points: self.apply_function_in_chunks(snapshot, points.astype(np.float32))
        )
        mesh = extract_closed_zero_set(values, grid.origin, grid.spacing)
        raw_volume = self.interpolate_volume(time) * compute_signed_volume(mesh) / self.placement.volume
        level = 0.0
        if self.settings["correct"]:
            mesh, level = _find_level_set_with_volume(values, grid, self.placement.volume, mesh)
        mesh = mesh.transform_vertices(transform.denormalize_points)
        return MorphFrame(time, mesh, raw_volume, level * transform.scale)

    def extract_frames(self, times: Sequence[float]) -> list[MorphFrame]:
        """Extract the frames at `times`, in parallel."""
        self._get_detail_transfer()  # fills the cache before the threads start
        grid_sample_count = math.prod(self.endpoints.grid.shape)
        max_threads = min(self.get_max_threads(), MAX_CONCURRENT_GRID_SAMPLES // grid_sample_count)
        return parallel_map(self.extract_frame, times, max_threads)

    def extract(self, time: float, resolution: int | None = None) -> Mesh:
        """Return the outward-oriented mesh at `time`, with `resolution` samples along the longest axis."""
        return self.extract_frame(time, resolution).mesh

    def at(self, time: float) -> MorphField:
        """Return the field at `time`. The first call for each time extracts a mesh to find the offset."""
        check_time(time)
        if time not in self._offsets_by_time:
            self._offsets_by_time[time] = self.extract_frame(time).offset if self.settings["correct"] else 0.0
        return MorphField(self, time, self._offsets_by_time[time])

    def forward(self, points: Tensor, time: float) -> Tensor:
        """Return the values (N,) at `points` (N, D) and `time`, which are negative inside the shape."""
        return self.at(time)(points)
