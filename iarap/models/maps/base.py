"""The interface of deformation maps."""

from collections.abc import Callable

import torch
from torch import Tensor

from iarap.models.serialization import Storable


@torch.enable_grad()
def compute_autograd_jacobians(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """Return the Jacobians (N, 3, 3) of a pointwise `function` at `points` (N, 3).

    Entry [n, i, j] is the derivative of output coordinate i with respect to input coordinate j.
    """
    points = points.detach().requires_grad_()
    rows = [
        torch.autograd.grad(coordinate.sum(), points, retain_graph=True)[0]
        for coordinate in function(points).T
    ]
    return torch.stack(rows, 1)


class Map(Storable):
    """A network from normalized points (N, 3) to normalized points (N, 3), initialized as the identity.

    A subclass implements `forward`, and its constructor's arguments are its settings. With a `kind`, it can
    be stored. If it implements `inverse`, it sets `invertible`.

    Example:
        class Shift(iarap.Map, kind="shift"):
            def __init__(self, gain: float = 1.0):
                super().__init__()
                self.gain = gain
                self.offset = torch.nn.Parameter(torch.zeros(3))

            def forward(self, points):
                return points + self.gain * self.offset
    """

    invertible = False
    is_initially_identity = True  # false for a random initialization, such as NFGP's

    def inverse(self, points: Tensor) -> Tensor:
        """Return the preimages (N, 3) of `points` (N, 3)."""
        raise NotImplementedError

    def compute_jacobians(self, points: Tensor) -> Tensor:
        """Return the Jacobians (N, 3, 3) at `points` (N, 3). The result is not differentiable."""
        return compute_autograd_jacobians(self, points)

    def forward_with_rotations(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images (N, 3) of `points` (N, 3), and the rotations R(x) (N, 3, 3) of Eq. 5."""
        raise NotImplementedError
