"""A field that is composed with the inverse of a deformation."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from iarap.geometry.arrays import Array
from iarap.geometry.bounds import compute_bounds, compute_bounds_diagonal, pad_bounds
from iarap.geometry.isosurface import ArrayFunction
from iarap.geometry.mesh.core import Mesh
from iarap.models.fields.base import Field
from iarap.models.fields.callable import CallableField
from iarap.models.maps.deformation import Deformation

BOUNDS_PADDING_FRACTION = 0.02  # of the diagonal
BOUNDS_GROWTH_FRACTION = 0.2  # of the diagonal, added on each side that the surface touches
BOUNDS_ESTIMATE_RESOLUTION = 64  # for the bounds of a positive level
MAX_EXTRACTION_ATTEMPTS = 4


def compute_padded_bounds(points: Array) -> list[list[float]]:
    """Return the bounding box (2, 3) of `points` (N, 3), padded by `BOUNDS_PADDING_FRACTION`."""
    box = compute_bounds(points)
    return pad_bounds(box, BOUNDS_PADDING_FRACTION * compute_bounds_diagonal(box)).tolist()


class DeformedField(Field, kind="deformed_field"):
    """The field g(x) = f(d^-1(x)) (Eq. 6). It has the deformed level sets of f, but is not an exact SDF.

    Args:
        source: The field f. Any other function or module is wrapped in a `CallableField` on [-1, 1]^3.
        deformation: The map d, which must be invertible.
        box: The bounds (2, 3) of g's zero set. By default they are estimated from a coarse mesh of f.

    Example:
        posed = iarap.DeformedField(my_sdf, iarap.load("posed.run"))
    """

    def __init__(
        self,
        source: Callable[[Tensor], Tensor],
        deformation: Deformation,
        box: list[list[float]] | None = None,
    ) -> None:
        deformation.require_inverse()
        if not isinstance(source, Field):
            source = CallableField(source)
        if not box:
            box = compute_padded_bounds(deformation.apply_to(source.extract_coarse_mesh().vertices))
        super().__init__()
        self.settings |= {"source": source, "box": box}
        self.source = source
        self.deformation = deformation
        self.box = np.array(box)

    def bounds(self, level: float = 0.0) -> Array:
        if level <= 0:
            return self.box
        source_mesh = self.source.extract(BOUNDS_ESTIMATE_RESOLUTION, level)
        return np.array(compute_padded_bounds(self.deformation.apply_to(source_mesh.vertices)))

    def forward(self, points: Tensor) -> Tensor:
        return self.source(self.deformation.inverse(points))

    def _extract_zero_set(self, function: ArrayFunction, bounds: Array, resolution: int) -> Mesh:
        """Run marching cubes, and enlarge `bounds` at a constant spacing while the surface touches them.

        The bounds come from a coarse mesh, which may lack thin parts.
        """
        spacing = np.ptp(bounds, axis=0).max() / (resolution - 1)
        for _ in range(MAX_EXTRACTION_ATTEMPTS):
            mesh = super()._extract_zero_set(function, bounds, resolution)
            if not len(mesh.faces):
                break
            outward_offsets = (compute_bounds(mesh.vertices) - bounds) * [[-1], [1]]
            is_touching = outward_offsets > -spacing / 100
            if not is_touching.any():
                break
            padding = BOUNDS_GROWTH_FRACTION * compute_bounds_diagonal(bounds) * is_touching
            bounds = pad_bounds(bounds, padding)
            resolution = round(np.ptp(bounds, axis=0).max() / spacing) + 1
        return mesh
