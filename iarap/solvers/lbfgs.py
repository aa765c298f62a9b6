"""Preconditioned L-BFGS."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from iarap.geometry.arrays import Array

HISTORY_SIZE = 8
MAX_BACKTRACKS = 8
BACKTRACK_FACTOR = 0.3
ARMIJO_CONSTANT = 1e-4  # the required fraction of the decrease that the gradient predicts


def minimize_lbfgs(
    objective: Callable[[Array], tuple[float, Array]], preconditioner: Callable[[Array], Array], x: Array
) -> Iterator[Array]:
    """Yield L-BFGS iterates from `x` until the Armijo line search fails.

    Args:
        objective: Returns the value and the gradient at a point.
        preconditioner: Multiplies a gradient by the initial estimate of the inverse Hessian.
        x: The starting point, of any shape.
    """
    history: deque[tuple[Array, Array, float]] = deque(maxlen=HISTORY_SIZE)
    value, gradient = objective(x)
    while True:
        direction = -gradient
        alphas = []
        for step, gradient_change, curvature in reversed(history):
            alphas.append(np.vdot(step, direction) / curvature)
            direction = direction - alphas[-1] * gradient_change
        direction = preconditioner(direction)
        for (step, gradient_change, curvature), alpha in zip(history, reversed(alphas), strict=True):
            direction += (alpha - np.vdot(gradient_change, direction) / curvature) * step
        for _ in range(MAX_BACKTRACKS):
            new_value, new_gradient = objective(x + direction)
            if new_value < value + ARMIJO_CONSTANT * np.vdot(gradient, direction):
                break
            direction *= BACKTRACK_FACTOR
        else:
            return
        curvature = float(np.vdot(direction, new_gradient - gradient))
        if curvature > 0:
            history.append((direction, new_gradient - gradient, curvature))
        x = x + direction
        value = new_value
        gradient = new_gradient
        yield x
