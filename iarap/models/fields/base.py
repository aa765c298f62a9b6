"""The interface of signed distance fields, with level-set extraction."""

import reprlib
from contextlib import suppress
from typing import Annotated

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from iarap.errors import InputError
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import Normalization, compute_bounds, pad_bounds
from iarap.geometry.isosurface import ArrayFunction, extract_zero_set
from iarap.geometry.mesh.core import Mesh
from iarap.models.serialization import CHUNK_SIZE_BY_DEVICE, Storable
from iarap.settings import Range

# A resolution is the number of samples along the longest axis of a field's bounds.
MIN_RESOLUTION = 8
DEFAULT_RESOLUTION = 256
MAX_RESOLUTION = 1024
COARSE_MESH_RESOLUTION = 128
# A coarse mesh that spans a smaller fraction of the bounds is extracted again, within tighter bounds.
MIN_COARSE_MESH_EXTENT = 0.4

Resolution = Annotated[int, Range(MIN_RESOLUTION, MAX_RESOLUTION)]


def check_resolution(resolution: int) -> None:
    """Raise InputError unless `resolution` is an integer in the supported range."""
    if resolution not in range(MIN_RESOLUTION, MAX_RESOLUTION + 1):
        raise InputError(
            f"resolution must be an integer from {MIN_RESOLUTION} to {MAX_RESOLUTION}, got {resolution}."
        )


def validate_bounds(bounds: ArrayLike) -> Array:
    """Return `bounds` as a float64 array (2, 3). Raise InputError unless it is a finite, non-empty box."""
    with suppress(TypeError, ValueError):
        box = np.asarray(bounds, np.float64)
        if box.shape == (2, 3) and np.isfinite(box).all() and (box[0] < box[1]).all():
            return box
    raise InputError(
        "bounds must be [[x, y, z], [x, y, z]], finite and with the minimum corner first, "
        f"got {reprlib.repr(bounds.tolist() if isinstance(bounds, np.ndarray) else bounds)}."
    )


def compute_clamp_distances(points: Tensor, clamped_points: Tensor) -> Tensor:
    """Return the distances (N,) from `points` to `clamped_points`, both (N, 3).

    Unlike the derivatives of `torch.norm`, their derivatives are finite where the distance is 0.
    """
    squared_distances = (points - clamped_points).square().sum(1)
    is_outside = squared_distances > 0
    return torch.where(is_outside, squared_distances, 1).sqrt() * is_outside


def attach_gradients(points: Tensor, values: Tensor, gradients: Tensor) -> Tensor:
    """Return `values` (N,), with the autograd derivatives `gradients` (N, 3) with respect to `points`."""
    return values + ((points - points.detach()) * gradients).sum(1)


class Field(Storable):
    """A scalar function that is negative inside a shape. Calling it maps points (N, 3) to values (N,).

    Points, values and bounds are in input coordinates. A subclass implements `forward` and `bounds`.
    """

    def bounds(self, level: float = 0.0) -> Array:
        """Return a box (2, 3) that contains the level set at `level`."""
        raise NotImplementedError

    def evaluate_with_gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values (N,) and gradients (N, 3) at `points` (N, 3), detached from autograd."""
        chunks = points.split(CHUNK_SIZE_BY_DEVICE[points.device.type])
        results = [self._differentiate_chunk(chunk) for chunk in chunks]
        value_chunks, gradient_chunks = zip(*results, strict=True)
        return torch.cat(value_chunks), torch.cat(gradient_chunks)

    def _differentiate_chunk(self, points: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            values = self(points)
            (gradients,) = torch.autograd.grad(values.sum(), points)
        return values.detach(), gradients

    def sample(self, points: Array) -> Array:
        """Return the values (N,) at `points` (N, 3), a NumPy array of any length."""
        return self.apply_function_in_chunks(self, points)

    def _build_level_function(self, level: float) -> ArrayFunction:
        """Return the function f - `level` on NumPy arrays. It raises InputError for a non-finite value."""

        def evaluate_points(points: Array) -> Array:
            values = self.sample(points)
            if not np.isfinite(values).all():
                raise InputError(
                    "The field returned values that are not finite. It must be finite within its bounds."
                )
            return values - level

        return evaluate_points

    def _extract_zero_set(self, function: ArrayFunction, bounds: Array, resolution: int) -> Mesh:
        """Run marching cubes on `function` within `bounds`, at `resolution`.

        A subclass whose bounds are an estimate overrides this method.
        """
        return extract_zero_set(function, bounds, resolution)

    def extract(self, resolution: int = DEFAULT_RESOLUTION, level: float = 0.0) -> Mesh:
        """Return the level set at `level` as a mesh with outward normals.

        `resolution` is the number of samples along the longest axis of the bounds.
        """
        check_resolution(resolution)
        if not np.isfinite(level):
            raise InputError(f"level must be a finite number, got {level}.")
        bounds = self.bounds(level)
        mesh = self._extract_zero_set(self._build_level_function(level), bounds, resolution)
        if not len(mesh.faces):
            raise InputError(
                f"The field has no surface at level {level:g} within {bounds.round(4).tolist()}. "
                "Check its bounds and the level."
            )
        return mesh

    def extract_coarse_mesh(self) -> Mesh:
        """Return the zero set at `COARSE_MESH_RESOLUTION`.

        If the mesh spans less than `MIN_COARSE_MESH_EXTENT` of the bounds, it is extracted again within its
        own padded bounding box.
        """
        bounds = self.bounds()
        function = self._build_level_function(0.0)
        mesh = self._extract_zero_set(function, bounds, COARSE_MESH_RESOLUTION)
        if not len(mesh.faces):
            mesh = self.extract(3 * COARSE_MESH_RESOLUTION)
        mesh_bounds = compute_bounds(mesh.vertices)
        cell_size = np.ptp(bounds, axis=0).max() / COARSE_MESH_RESOLUTION
        if np.ptp(mesh_bounds, axis=0).max() < MIN_COARSE_MESH_EXTENT * COARSE_MESH_RESOLUTION * cell_size:
            tight_bounds = pad_bounds(mesh_bounds, 3 * cell_size).clip(*bounds)
            return self._extract_zero_set(function, tight_bounds, COARSE_MESH_RESOLUTION)
        return mesh


class NormalizedField(Field):
    """The field `source` in the normalized coordinates of `normalization`, with float32 values."""

    center: Tensor

    def __init__(self, source: Field, normalization: Normalization) -> None:
        super().__init__()
        self.source = source
        self.normalization = normalization
        center = torch.tensor(normalization.centre, dtype=torch.float64, device=source.device)
        self.register_buffer("center", center)

    def bounds(self, level: float = 0.0) -> Array:
        return self.normalization.normalize_points(self.source.bounds(level * self.normalization.scale))

    def _denormalize_points(self, points: Tensor) -> Tensor:
        return points.double() * self.normalization.scale + self.center

    def forward(self, points: Tensor) -> Tensor:
        values = self.source(self._denormalize_points(points))
        return (values / self.normalization.scale).float()

    def evaluate_with_gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = self.source.evaluate_with_gradient(self._denormalize_points(points))
        return (values / self.normalization.scale).float(), gradients.float()
