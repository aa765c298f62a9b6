"""Tests of the morph's equations, networks and tracers against closed-form results."""

import math

import pytest
import torch
from support.shapes import perturb_parameters
from torch.nn.functional import normalize

from iarap.morphing import equations
from iarap.morphing.baselines.neural import LipschitzSiren
from iarap.morphing.equations import append_time_coordinate
from iarap.morphing.motions import FlowMotion, Siren
from iarap.morphing.samplers import TRACER_GROUP_COUNT, initialize_tracers, jitter_tracers, project_tracers

HYPERPARAMETERS = {"architecture": "fast", "width": 12, "depth": 3, "frequency": 3.0}


def make_random_flow_motion(dimensions):
    motion = FlowMotion(dimensions, flow_width=12, flow_depth=2, flow_frequency=3.0, **HYPERPARAMETERS)
    return perturb_parameters(motion, 0.3).double()


def compute_autograd_jacobian(function, events):
    """Return the autograd Jacobians (N, C, K) at `events` (N, K) of `function`, whose output is (N, C)."""
    events = events.clone().requires_grad_()
    rows = [torch.autograd.grad(output.sum(), events, create_graph=True)[0] for output in function(events).T]
    return torch.stack(rows, 1)


@pytest.mark.parametrize("architecture", ["fast", "paper"])
def test_explicit_siren_derivatives_match_autograd(architecture):
    network = Siren(3, 1, **HYPERPARAMETERS | {"architecture": architecture})
    network = perturb_parameters(network, 0.1).double()
    events = torch.rand(20, 4, dtype=torch.float64)
    expected_gradients = compute_autograd_jacobian(lambda inputs: network(inputs).T, events)[:, 0]

    values, gradients = network.evaluate_with_gradient(events)
    assert torch.allclose(values, network(events)[0])
    assert torch.allclose(gradients, expected_gradients)
    _, jacobian = network.evaluate_with_jacobian(events)
    assert torch.allclose(jacobian[:, 0].T, expected_gradients[:, :3])

    (weight_gradient,) = torch.autograd.grad(gradients.square().sum(), network.matrices[1])
    (expected_weight_gradient,) = torch.autograd.grad(expected_gradients.square().sum(), network.matrices[1])
    assert torch.allclose(weight_gradient, expected_weight_gradient)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_velocity_is_divergence_free_only_on_zero_set(dimensions):
    motion = make_random_flow_motion(dimensions)
    events = torch.rand(50, dimensions + 1, dtype=torch.float64)

    def compute_max_divergence(level):
        values = torch.full_like(events[:, 0], level)
        jacobian = compute_autograd_jacobian(lambda inputs: motion.compute_velocity(inputs, values), events)
        return jacobian.diagonal(dim1=1, dim2=2).sum(1).abs().max()

    assert compute_max_divergence(0.0) < 1e-12
    assert compute_max_divergence(0.3) > 0.1


def test_velocity_has_zero_net_flux_through_sphere():
    # The normals are the points of a Fibonacci lattice on the unit sphere.
    indices = torch.arange(20_000, dtype=torch.float64)
    heights = 1 - (2 * indices + 1) / len(indices)
    angles = indices * math.pi * (3 - math.sqrt(5))
    radii = (1 - heights**2).sqrt()
    normals = torch.stack([radii * angles.cos(), radii * angles.sin(), heights], 1)

    events = append_time_coordinate(0.5 * normals, 0.3)
    velocities = make_random_flow_motion(3).compute_velocity(events, torch.zeros_like(indices))
    fluxes = (velocities * normals).sum(1)
    assert fluxes.mean().abs() < 1e-4 * fluxes.abs().mean()


def test_adaptive_velocity_detaches_field_values():
    values = torch.rand(5, requires_grad=True)
    assert not equations.compute_adaptive_velocity(torch.rand(3, 4, 5), values, 1.0).requires_grad


def test_translating_sphere_has_zero_residual():
    translation = torch.tensor([0.3, -0.2, 0.5])
    events = torch.randn(30, 4)

    def evaluate_potentials(inputs):
        vector_potential = torch.linalg.cross(translation[None], inputs[:, :3]) / 2
        scalar_potential = inputs[:, :1] * 0
        return torch.cat([vector_potential, scalar_potential], 1)

    def evaluate_field(inputs):
        return (inputs[:, :3] - inputs[:, 3:] * translation).norm(dim=1, keepdim=True) - 0.5

    values = evaluate_field(events)[:, 0]
    gradients = compute_autograd_jacobian(evaluate_field, events)[:, 0]
    jacobian = compute_autograd_jacobian(evaluate_potentials, events).permute(2, 1, 0)[:3]
    velocities = equations.compute_adaptive_velocity(jacobian, values, 30.0)
    assert torch.allclose(velocities, translation.expand(30, 3))
    assert equations.compute_level_set_residual(gradients, velocities).abs().max() < 1e-6
    assert equations.compute_weighted_eikonal_loss(values, gradients) < 1e-12


def test_nise_and_insd_residuals_match_closed_forms():
    values = torch.tensor([0.0, 0.5])
    gradients = torch.tensor([[2.0, 0, 0.3], [0, 1, 0]])
    nise_residuals = equations.compute_nise_residual(values, gradients, torch.tensor([0.3, 1.5]))
    assert nise_residuals.tolist() == pytest.approx([0, -0.5 * math.exp(-0.25)])
    jacobian = torch.tensor([[1.0, 0], [0, 3]])[..., None].expand(2, 2, 2)
    insd_residuals = equations.compute_insd_residual(values, gradients, torch.ones(2, 2), jacobian)
    assert insd_residuals.tolist() == pytest.approx([2.3, -0.5])


def compute_rotation_velocity(events):
    """Return the velocities (N, 2) at `events` of a rotation about the origin with angular velocity 1."""
    return torch.stack([-events[:, 1], events[:, 0]], 1)


def test_trajectory_follows_quarter_rotation():
    start = torch.tensor([[1.0, 0, 0]])
    trajectory = equations.integrate_trajectory(compute_rotation_velocity, start, math.pi / 2, 40)
    assert trajectory[-1, 0].tolist() == pytest.approx([0, 1, math.pi / 2], abs=1e-3)


def test_stretching_energy_is_zero_for_rotation_and_squared_rate_for_scaling():
    starts, segments = torch.randn(2, 40, 2)
    ends = starts + segments
    rotation_energy = equations.compute_stretching_energy(
        compute_rotation_velocity(starts), compute_rotation_velocity(ends), segments
    )
    assert rotation_energy < 1e-10
    assert equations.compute_stretching_energy(3 * starts, 3 * ends, segments) == pytest.approx(9, rel=1e-4)


def test_sliced_wasserstein_of_translation_is_its_squared_length():
    points = torch.randn(100, 3)
    translated = points[torch.randperm(100)] + torch.tensor([1.0, 2, 2])
    assert equations.compute_sliced_wasserstein(points, translated, 5 * torch.eye(3)) == pytest.approx(9)


def test_time_bin_means_average_each_bin_separately():
    samples = torch.tensor([1.0, 3, 10, 99])
    weights = torch.tensor([1.0, 1, 2, 0])
    times = torch.tensor([0, 0.4, 1, 0.7])
    assert equations.compute_time_bin_means(samples, weights, times, bin_count=2).tolist() == [2, 10]


def test_lipschitz_siren_gradient_is_within_bound():
    network = perturb_parameters(LipschitzSiren(3, 1, *HYPERPARAMETERS.values()), 1.0)
    network.bounds.data.fill_(0.3)
    _, gradients = network.evaluate_with_gradient(torch.randn(500, 4))
    gradient_norms = (gradients / network.input_scales.T).abs().sum(1)
    assert 0 < gradient_norms.max() <= network.compute_lipschitz_bound()


def test_tracers_converge_to_expanding_circle_at_all_times():
    tracer_count = 256
    bounds = torch.tensor([[-1.0, -1], [1, 1]])
    generator = torch.Generator().manual_seed(0)
    tracers = initialize_tracers(tracer_count, bounds, generator)

    def compute_distances(events):
        return events[..., :2].norm(dim=-1) - 0.3 - 0.4 * events[..., 2]

    for step in range(160):
        group_index = step % TRACER_GROUP_COUNT
        uniform_events = torch.rand(128, 3) * torch.tensor([2, 2, 1]) - torch.tensor([1, 1, 0])
        events = torch.cat([jitter_tracers(tracers[group_index], generator), uniform_events])
        gradients = append_time_coordinate(normalize(events[:, :2]), -0.4)
        tracers[group_index] = project_tracers(
            tracer_count, events, compute_distances(events), gradients, bounds, generator
        )
    assert compute_distances(tracers).abs().quantile(0.99) < 1e-4
    times = tracers[..., 2]
    assert torch.histc(times, bins=4, min=0, max=1).min() > 0.15 * times.numel()
