"""A field that wraps a user's function or torch module."""

from collections.abc import Callable
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from iarap.errors import InputError
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import compute_bounds_diagonal
from iarap.models.fields.base import Field, attach_gradients, compute_clamp_distances, validate_bounds
from iarap.models.serialization import promote_integer_points
from iarap.settings import Injected

FINITE_DIFFERENCE_STEP = 5e-4  # as a fraction of the diagonal of the bounds
GRADIENT_TEST_POINT_COUNT = 16


def _find_reference_tensor(function: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a tensor with the dtype and device that `function` expects, by default float32 on the CPU."""
    if isinstance(function, nn.Module):
        for tensor in chain(function.parameters(), function.buffers()):
            if tensor.is_floating_point():
                return tensor.detach()
    return torch.zeros(())


class CallableField(Field):
    """A field that evaluates `function`, only within `bounds` and in the function's dtype and device.

    Outside the bounds, the distance to them is added. Central differences replace a missing gradient.

    Args:
        function: Maps points (N, 3) to values (N,) or (N, 1). A module is never modified.
        bounds: A box (2, 3) that contains the zero set.
        inside: The sign of `function` inside the shape, "negative" or "positive". By default it is the
            opposite of the sign at most corners of the box.
        scale: The factor that converts the function's values to distances.

    Example:
        ball = iarap.CallableField(lambda points: points.norm(dim=1) - 5, [[-6] * 3, [6] * 3])
    """

    is_reentrant = False

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        bounds: ArrayLike = ((-1, -1, -1), (1, 1, 1)),
        inside: Injected[str | None] = None,
        scale: Injected[float] = 1.0,
    ) -> None:
        super().__init__()
        self.box = validate_bounds(bounds)
        if inside not in (None, "negative", "positive"):
            raise InputError(f"inside must be 'negative', 'positive' or None, got {inside!r}.")
        if not 0 < scale < np.inf:
            raise InputError(f"scale must be a finite number above 0, got {scale}.")
        # The list prevents registration as a submodule, which would move or freeze the user's module.
        self.function_holder = [function]
        self.reference_tensor = _find_reference_tensor(function)
        self.value_scale = scale
        corners = torch.cartesian_prod(*torch.from_numpy(self.box).T)
        with torch.no_grad():
            corner_values = self._call_function(corners)
        if inside == "positive" or (inside is None and (corner_values < 0).sum() > len(corners) // 2):
            self.value_scale = -scale
        self.is_differentiable = self._has_gradient()

    def bounds(self, level: float = 0.0) -> Array:
        return self.box

    def _call_function(self, points: Tensor) -> Tensor:
        """Return the function's values (N,) times `value_scale`, in the dtype and device of `points`."""
        function = self.function_holder[0]
        values = torch.as_tensor(function(points.to(self.reference_tensor)))
        count = len(points)
        if values.shape not in ((count,), (count, 1)):
            raise InputError(
                f"The field returned shape {tuple(values.shape)}, expected ({count},) or ({count}, 1). "
                "Return one value for each point."
            )
        return values.reshape(-1).to(points) * self.value_scale

    def _has_gradient(self) -> bool:
        """Return whether the autograd gradient is nonzero at any of `GRADIENT_TEST_POINT_COUNT` points."""
        rng = np.random.default_rng(0)
        points = torch.from_numpy(rng.uniform(self.box[0], self.box[1], (GRADIENT_TEST_POINT_COUNT, 3)))
        try:
            with torch.enable_grad():
                values = self._call_function(points.requires_grad_())
                (gradients,) = torch.autograd.grad(values.sum(), points)
        except RuntimeError:  # the function converts to NumPy, or detaches its result
            return False
        return bool(gradients.any())

    def forward(self, points: Tensor) -> Tensor:
        points = promote_integer_points(points)
        if points.requires_grad and not self.is_differentiable:
            return attach_gradients(points, *self._differentiate_chunk(points))
        min_corner, max_corner = torch.from_numpy(self.box).to(points)
        clamped_points = points.clamp(min_corner, max_corner)
        return self._call_function(clamped_points) + compute_clamp_distances(points, clamped_points)

    def _differentiate_chunk(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_differentiable:
            return super()._differentiate_chunk(points)
        points = points.detach()
        step = FINITE_DIFFERENCE_STEP * compute_bounds_diagonal(self.box)
        offsets = step * torch.eye(3).to(points)
        with torch.no_grad():
            differences = [self(points + offset) - self(points - offset) for offset in offsets]
            return self(points), torch.stack(differences, 1) / (2 * step)
