"""k-d tree construction and query ordering that reduce node visits and cache misses."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array

MAX_UNSORTED_POINTS = 8192  # up to this many query points, sorting costs more time than it saves


def build_kd_tree(points: Array, leaf_size: int = 10) -> KDTree:
    """Build a k-d tree over `points` (N, D) with midpoint splits, which keep its cells nearly cubic.

    SciPy's default median splits divide the empty space around a surface into thin cells, and a query at a
    distant point visits thousands of those cells.
    """
    return KDTree(points, leaf_size, compact_nodes=False, balanced_tree=False)


def run_spatially_sorted_query(query: Callable[[Array], Any], points: Array) -> Any:
    """Return `query(points)`, evaluated with `points` (N, 3) sorted so that neighbors are consecutive.

    `query` returns an array (N, ...) or a tuple of such arrays. The result is in the original order.
    """
    if len(points) <= MAX_UNSORTED_POINTS:
        return query(points)
    order = build_kd_tree(np.nan_to_num(points, posinf=0, neginf=0), leaf_size=64).indices
    inverse_order = np.empty_like(order)
    inverse_order[order] = np.arange(len(order))
    result = query(points.take(order, 0))
    if isinstance(result, tuple):
        return tuple(array.take(inverse_order, 0) for array in result)
    return result.take(inverse_order, 0)
