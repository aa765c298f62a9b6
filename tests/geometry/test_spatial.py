"""Tests of spatially sorted queries."""

import numpy as np

from iarap.geometry.spatial import MAX_UNSORTED_POINTS, run_spatially_sorted_query


def test_spatially_sorted_query_returns_results_in_input_order():
    points = np.random.default_rng(0).uniform(-1, 1, (MAX_UNSORTED_POINTS + 1000, 3))
    points[:3] = [[np.nan] * 3, [np.inf, 0, 0], [-np.inf, 0, 0]]
    received_batches = []

    def record_query(batch):
        received_batches.append(batch)
        return batch[:, 0], 2 * batch

    x_coordinates, doubled = run_spatially_sorted_query(record_query, points)
    assert np.array_equal(x_coordinates, points[:, 0], equal_nan=True)
    assert np.array_equal(doubled, 2 * points, equal_nan=True)

    sorted_points = received_batches[0]
    steps = np.diff(sorted_points[np.isfinite(sorted_points).all(1)], axis=0)
    assert np.linalg.norm(steps, axis=1).mean() < 0.4  # a random order gives 1.3
