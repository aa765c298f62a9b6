"""Tests of `iarap.geometry.point_cloud` against closed forms."""

import numpy as np
from scipy.spatial.transform import Rotation

from iarap.geometry.point_cloud.normals import fit_planes


def test_fit_planes_recovers_the_axes_of_an_octahedron():
    rotation = Rotation.from_rotvec([0.3, -1, 2])
    semi_axes = np.diag([3, 2, 0.5])
    points = rotation.apply(np.vstack([semi_axes, -semi_axes])) + np.array([1, 2, 3])
    centroids, variances, normals = fit_planes(points[None])
    assert np.allclose(centroids, [[1, 2, 3]])
    assert np.allclose(variances, np.square([[0.5, 2, 3]]) / 3)
    assert np.allclose(np.abs(normals @ rotation.apply([0, 0, 1])), 1)


def test_fit_planes_applies_weights():
    points = np.array([[[0.0, 0, 0], [4, 0, 0], [0, 4, 0], [9, 9, 9]]])
    centroids, variances, normals = fit_planes(points, np.array([[2.0, 1, 1, 0]]))
    assert np.allclose(centroids, [[1, 1, 0]])
    assert np.allclose(variances, [[0, 2, 4]])
    assert np.allclose(np.abs(normals), [[0, 0, 1]])
