"""Tests of multithreaded evaluation, and of the random generator under concurrent use."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.shapes import BEND_HANDLES, compute_sphere_sdf, make_bar, perturb_parameters

import iarap
from iarap.models.maps.base import compute_autograd_jacobians
from iarap.models.maps.deformation import Deformation
from iarap.runtime.determinism import reserve_generator
from iarap.runtime.torch_threads import parallel_map, set_torch_threads

POINTS = np.random.default_rng(0).uniform(-1, 1, (30_000, 3))


def test_deformation_is_independent_of_the_thread_count():
    deformation = Deformation(perturb_parameters(iarap.InvertibleMap(layers=3), 0.3), (0, 0, 0), 1)
    expected_points = deformation.apply_to(POINTS)
    expected_jacobians = deformation.jacobians(POINTS)
    with set_torch_threads(2):
        assert np.array_equal(deformation.apply_to(POINTS), expected_points)
        assert np.array_equal(deformation.jacobians(POINTS), expected_jacobians)
        assert torch.get_num_threads() == 2


def test_user_function_runs_only_on_the_calling_thread():
    thread_ids = set()

    def evaluate_sdf(points):
        thread_ids.add(threading.get_ident())
        return compute_sphere_sdf(points)

    field = iarap.DeformedField(evaluate_sdf, Deformation(iarap.InvertibleMap(layers=1), (0, 0, 0), 1))
    with set_torch_threads(2):
        field.sample(POINTS)
    assert thread_ids == {threading.get_ident()}


def test_parallel_map_propagates_exceptions_and_restores_the_thread_count():
    with set_torch_threads(2):
        with pytest.raises(ZeroDivisionError):
            parallel_map(lambda divisor: 1 / divisor, [2, 1, 0, 3])
        assert torch.get_num_threads() == 2


def test_graph_map_jacobians_match_autograd_on_and_off_the_surface():
    result = iarap.deform(make_bar(), BEND_HANDLES)
    network = result.map.network
    surface_points = result.map.normalization.normalize_points(make_bar().vertices)
    points = torch.from_numpy(np.vstack([surface_points, POINTS[:300]])).float()
    jacobians = network.compute_jacobians(points)
    assert torch.allclose(jacobians, compute_autograd_jacobians(network, points), atol=1e-4)
    assert result.map.jacobians(POINTS[:0]).shape == (0, 3, 3)


def test_concurrent_threads_initialize_the_same_weights():
    def build_weights(_):
        with reserve_generator(7):
            return torch.nn.utils.parameters_to_vector(iarap.InvertibleMap().parameters())

    expected = build_weights(0)
    with ThreadPoolExecutor(4) as executor:
        assert all(torch.equal(weights, expected) for weights in executor.map(build_weights, range(24)))
