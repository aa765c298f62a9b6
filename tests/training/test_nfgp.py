"""The NFGP baseline: its thin-shell energy, its spectral normalization and its training."""

import pytest
import torch
import yaml
from support.shapes import BEND_HANDLES, make_bar, make_slab_handle, perturb_parameters
from torch.func import grad, jacrev, vmap

import iarap
from iarap.config.compose import build_config, restore_config
from iarap.config.parsing import serialize_config
from iarap.models.maps.residual import ResidualMap
from iarap.training.losses.nfgp import build_shell_stencil, compute_shell_derivatives, compute_shell_energies

POINTS = torch.tensor([[0.3, -0.2, 0.4], [-0.5, 0.1, 0.2], [0.1, 0.6, -0.3]], dtype=torch.float64)


@pytest.fixture
def network():
    """A random float64 `ResidualMap` whose singular vectors have converged in 50 power iterations."""
    torch.manual_seed(0)
    residual_map = ResidualMap(layers=3, width=16, depth=2, octaves=3, norms="unit")
    residual_map = perturb_parameters(residual_map, 0.3).double()
    residual_map.update_singular_vectors(50)
    return residual_map


def evaluate_ellipsoid_field(point):
    """Return the source field f at one `point` (3,)."""
    return (point * torch.tensor([1, 2, 0.5])).square().sum().sqrt() - 0.5


def compute_hessian(function, point):
    return jacrev(jacrev(function))(point)


def compute_autograd_energies(network):
    """Return the stretching and bending energies (2, N) of `network` at `POINTS`, with exact Hessians.

    The formulas are the NFGP authors'. As in the implementation, the projector P treats the gradient of the
    source field f as a constant.
    """

    def map_point_to_source(point):
        return network.inverse(point[None])[0]

    def evaluate_deformed_field(point):
        return evaluate_ellipsoid_field(map_point_to_source(point))

    norms = []
    area_ratios = []
    for point in POINTS:
        source_point = map_point_to_source(point).detach()
        jacobian = jacrev(map_point_to_source)(point)
        source_gradient = jacrev(evaluate_ellipsoid_field)(source_point).detach()
        normal = torch.nn.functional.normalize(jacobian.T @ source_gradient, dim=0)
        projector = torch.eye(3) - torch.outer(normal, normal)
        strain = torch.eye(3) - jacobian.T @ jacobian
        source_hessian = jacobian.T @ compute_hessian(evaluate_ellipsoid_field, source_point) @ jacobian
        curvature_change = compute_hessian(evaluate_deformed_field, point) - source_hessian
        stretching_norm = (projector @ strain @ projector).square().sum().sqrt()
        bending_norm = (projector @ curvature_change @ projector).square().sum().sqrt()
        norms.append(torch.stack([stretching_norm, bending_norm]))
        source_normal = source_gradient / source_gradient.norm()
        area_ratios.append((jacobian @ projector + torch.outer(source_normal, normal)).det().detach())
    weights = torch.stack(area_ratios) ** -2
    return (torch.stack(norms).T * weights / weights.mean()).square()


def compute_finite_difference_energies(network):
    """Return the stretching and bending energies (2, N) of `network` at `POINTS`, with the loss's stencil."""
    normals = vmap(grad(evaluate_ellipsoid_field))(network.inverse(POINTS).detach())
    stencil = build_shell_stencil(POINTS)
    mapped_stencil = network.inverse(stencil.flatten(0, 1)).reshape(stencil.shape)
    jacobians, hessians = compute_shell_derivatives(mapped_stencil, normals)
    return torch.stack(compute_shell_energies(jacobians, hessians, normals))


def compute_stretching_gradient(network, compute_energies):
    """Return the flattened gradient of the total stretching energy with respect to `network.matrices`.

    `compute_energies(network)` returns the stretching and bending energies (2, N).
    """
    stretching = compute_energies(network)[0].sum()
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(stretching, network.matrices)])


def test_finite_difference_energies_match_autograd(network):
    expected = compute_autograd_energies(network)
    assert torch.allclose(compute_finite_difference_energies(network), expected, rtol=0.01)


def test_stretching_gradient_includes_projector_derivative(network):
    actual = compute_stretching_gradient(network, compute_finite_difference_energies)
    expected = compute_stretching_gradient(network, compute_autograd_energies)
    assert (actual - expected).norm() < 0.002 * expected.norm()


@pytest.mark.parametrize("stretch_factor", [0.5, 1.3, 2.0, 100.0])
def test_stretching_energy_saturates_for_large_stretch(stretch_factor):
    normals = torch.eye(3, dtype=torch.float64)[2].expand(len(POINTS), 3)
    mapped_stencil = build_shell_stencil(POINTS) / torch.tensor([stretch_factor, 1, 1])
    jacobians, hessians = compute_shell_derivatives(mapped_stencil, normals)
    stretching, bending = compute_shell_energies(jacobians, hessians, normals)
    expected_stretching = (1 - 1 / stretch_factor**2) ** 2
    assert stretching.tolist() == pytest.approx([expected_stretching] * len(POINTS))
    assert bending.max() < 1e-12


@pytest.mark.parametrize("weight_scale", [0.01, 100])
def test_unit_spectral_norm_makes_map_invariant_to_weight_scale(network, weight_scale):
    expected = network.inverse(POINTS)
    for matrix in network.matrices:
        matrix.data[..., :-1] *= weight_scale
    assert torch.allclose(network.inverse(POINTS), expected)


def test_unit_spectral_norm_map_is_not_initialized_as_identity():
    displacements = ResidualMap(norms="unit").inverse(POINTS.float()) - POINTS
    assert displacements.abs().max() > 0.01


@pytest.mark.slow
def test_nfgp_bends_bar_with_small_volume_and_area_errors():
    metrics = iarap.deform(make_bar(), BEND_HANDLES, model="nfgp", steps=200).metrics
    assert not metrics["unmet"]
    assert metrics["volume"] < 2
    assert metrics["area"] < 2


@pytest.mark.slow
def test_nfgp_twists_bar_with_small_area_error():
    """Only `area` is bounded: a thin shell's planar faces curve outward, which changes its volume."""
    pinned_handle = make_slab_handle(-2, -0.8)
    twisted_handle = make_slab_handle(0.8, 2, rotate={"axis": [1, 0, 0], "degrees": 90})
    handles = {"handles": [pinned_handle, twisted_handle]}
    metrics = iarap.deform(make_bar(), handles, model="nfgp", steps=200).metrics
    assert not metrics["unmet"]
    assert metrics["area"] < 4


def test_stored_run_without_newer_settings_uses_legacy_defaults(tmp_path):
    document = serialize_config(build_config(["model=nfgp"]))
    stored_config = yaml.safe_load(yaml.safe_dump(document))
    del stored_config["model"]["norms"]
    del stored_config["model"]["sharpness"]
    del stored_config["loss"]["tolerance"]
    config = restore_config(stored_config, tmp_path)
    assert config.model().settings["norms"] == "bounded"
    assert config.model().settings["sharpness"] == 1.0
    assert config.loss().tolerance is None

    module = iarap.DeformModule(config.model(), config.loss())
    legacy_state = {name: value for name, value in module.state_dict().items() if name != "loss.boosts"}
    module.load_state_dict(legacy_state)
