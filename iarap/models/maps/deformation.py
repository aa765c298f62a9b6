"""A wrapper that evaluates a trained map in input coordinates."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from iarap.errors import InputError
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import Normalization
from iarap.models.maps.base import Map, compute_autograd_jacobians
from iarap.models.serialization import Storable, promote_integer_points
from iarap.settings import Injected


def _apply_float32_displacement(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """Return `function(points)` (N, 3), of which only the displacement is computed in float32."""
    float32_points = points.float()
    return points + (function(float32_points) - float32_points)


class Deformation(Storable, kind="deformation"):
    """A differentiable map from points (N, 3) to points (N, 3), in input coordinates.

    It normalizes the points, applies the network and then a rigid motion, and denormalizes the result. Only
    the network's displacement is computed in float32, so float64 points keep their precision.

    Args:
        network: The map in normalized coordinates.
        centre: (3,) the origin of the normalized coordinates, in input coordinates.
        scale: The length of one normalized unit, in input coordinates.
        rotation: (3, 3) the rotation of the rigid motion.
        translation: (3,) the translation of the rigid motion, in normalized coordinates.
        scope: A box (2, 3) in input coordinates, outside which the map is the identity. None is unbounded.
    """

    centre: Tensor
    rotation: Tensor
    translation: Tensor

    def __init__(
        self,
        network: Map,
        centre: Injected[Sequence[float]],
        scale: Injected[float],
        rotation: Injected[Sequence[Sequence[float]]] = ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
        translation: Injected[Sequence[float]] = (0, 0, 0),
        scope: Injected[Sequence[Sequence[float]] | None] = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.normalization = Normalization(tuple(centre), scale)
        self.scope = scope
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float64))
        self.register_buffer("rotation", torch.tensor(rotation, dtype=torch.float64))
        self.register_buffer("translation", torch.tensor(translation, dtype=torch.float64))

    @property
    def invertible(self) -> bool:
        return self.network.invertible

    def require_inverse(self) -> None:
        """Raise InputError unless the map is invertible."""
        if not self.invertible:
            raise InputError("This map has no inverse. Deform with model=invertible to get one.")

    def restrict_scope(self, scope: Array) -> Deformation:
        """Return a map that equals `self` within the box `scope` (2, 3), and is the identity outside it."""
        settings = self.settings | {"scope": scope.tolist()}
        return Deformation(**settings).to(self.device)

    def is_in_scope(self, points: Tensor) -> Tensor:
        """Return a mask (N,) of the undeformed `points` (N, 3) that lie within `scope`."""
        min_corner, max_corner = points.new_tensor(self.scope or [[-torch.inf], [torch.inf]])
        return ((points >= min_corner) & (points <= max_corner)).all(1)

    def _normalize_points(self, points: Tensor) -> Tensor:
        return (points - self.centre) / self.normalization.scale

    def _denormalize_points(self, points: Tensor) -> Tensor:
        return points * self.normalization.scale + self.centre

    def _deform_points(self, points: Tensor) -> Tensor:
        """Return the images (N, 3) of `points` (N, 3), regardless of `scope`."""
        deformed = _apply_float32_displacement(self.network, self._normalize_points(points))
        deformed = torch.addmm(self.translation, deformed, self.rotation.T)
        return self._denormalize_points(deformed).to(promote_integer_points(points).dtype)

    def forward(self, points: Tensor) -> Tensor:
        if not self.scope:
            return self._deform_points(points)
        points = promote_integer_points(points)
        indices = self.is_in_scope(points).nonzero()[:, 0]
        return points.index_copy(0, indices, self._deform_points(points[indices]))

    def inverse(self, points: Tensor) -> Tensor:
        """Return the preimages (N, 3) of `points` (N, 3). Raise InputError if the map is not invertible."""
        self.require_inverse()
        network_outputs = (self._normalize_points(points) - self.translation) @ self.rotation
        preimages = _apply_float32_displacement(self.network.inverse, network_outputs)
        preimages = self._denormalize_points(preimages).to(promote_integer_points(points).dtype)
        if not self.scope:
            return preimages
        return torch.where(self.is_in_scope(preimages)[:, None], preimages, points)

    def apply_to(self, points: Array, inverse: bool = False) -> Array:
        """Apply the map, or its `inverse`, to `points` (N, 3), a NumPy array of any length."""
        return self.apply_function_in_chunks(
            self.inverse if inverse else self, np.asarray(points, np.float64)
        )

    def map_normalized_points(self, points: Array) -> Array:
        """Apply the map to a NumPy array of normalized `points` (N, 3), and return normalized points."""
        return self.normalization.normalize_points(
            self.apply_to(self.normalization.denormalize_points(points))
        )

    def jacobians(self, points: Array, inverse: bool = False) -> Array:
        """Return the Jacobians (N, 3, 3) of the map, or of its `inverse`, at a NumPy array `points` (N, 3).

        Row i of a Jacobian is the gradient of output coordinate i.
        """

        def differentiate_chunk(chunk: Tensor) -> Tensor:
            if inverse:
                return compute_autograd_jacobians(self.inverse, chunk)
            jacobians = torch.eye(3).to(chunk).repeat(len(chunk), 1, 1)
            in_scope = self.is_in_scope(chunk)
            network_jacobians = self.network.compute_jacobians(
                self._normalize_points(chunk[in_scope]).float()
            )
            jacobians[in_scope] = (network_jacobians.mT.to(chunk) @ self.rotation.T).mT
            return jacobians

        return self.apply_function_in_chunks(differentiate_chunk, np.asarray(points, np.float64))
