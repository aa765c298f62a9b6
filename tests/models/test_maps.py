"""The initialization, inverses, Jacobians and storage of the neural maps."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support.shapes import compute_sphere_sdf, perturb_parameters

import iarap
from iarap.models.maps.deformation import Deformation
from iarap.models.maps.invertible import InvertibleMap
from iarap.models.maps.mlp import MlpMap
from iarap.models.maps.residual import ResidualMap

MAP_FACTORIES = {
    "mlp": lambda: MlpMap("fast", width=16, depth=2, octaves=3),
    "paper_mlp": lambda: MlpMap("paper", width=16, depth=3, octaves=3),
    "authors_mlp": lambda: MlpMap("authors", width=16, depth=3, octaves=3),
    "invertible": lambda: InvertibleMap("fast", layers=6, width=16, depth=2, octaves=3),
    "paper_invertible": lambda: InvertibleMap("paper", layers=6, width=16, depth=2, octaves=2),
    "authors_invertible": lambda: InvertibleMap("authors", layers=6, width=16, depth=4, octaves=2),
    "nfgp": lambda: ResidualMap(layers=3, width=16, depth=2, octaves=3),
}
deterministic_examples = settings(derandomize=True, max_examples=8, deadline=None, database=None)


def build_random_map(name, noise_std, seed=0):
    return perturb_parameters(MAP_FACTORIES[name](), noise_std, seed)


def build_deformation(network):
    """Wrap `network` with a rigid motion, and a normalization whose center is far from the origin."""
    rotation = Rotation.from_rotvec([0.3, -1, 2]).as_matrix().tolist()
    return Deformation(network, (5.0, -2.0, 1e6), scale=3.0, rotation=rotation, translation=[0.1, 0.2, 0.3])


def sample_domain_points(deformation, seed=0):
    """Return random points (50, 3) of the normalized domain of `deformation`, in input coordinates."""
    return deformation.normalization.denormalize_points(np.random.default_rng(seed).uniform(-1, 1, (50, 3)))


@pytest.mark.parametrize("name", MAP_FACTORIES)
def test_map_is_initialized_as_identity(name):
    points = torch.randn(20, 3)
    network = MAP_FACTORIES[name]()
    assert torch.allclose(network(points), points, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "noise_std"), [("invertible", 0.2), ("paper_invertible", 0.05), ("authors_invertible", 0.05)]
)
@deterministic_examples
@given(seed=st.integers(0, 1000))
def test_invertible_map_round_trips_and_preserves_volume(name, noise_std, seed):
    deformation = build_deformation(build_random_map(name, noise_std, seed))
    points = sample_domain_points(deformation, seed)
    jacobians = deformation.jacobians(points)
    assert np.abs(jacobians - jacobians.mean(0)).max() > 0.05  # the map is not affine
    assert np.allclose(np.linalg.det(jacobians), 1, atol=1e-4)
    recovered_points = deformation.apply_to(deformation.apply_to(points), inverse=True)
    assert np.abs(recovered_points - points).max() < 1e-4


@deterministic_examples
@given(seed=st.integers(0, 1000))
def test_deformed_field_has_source_values_at_mapped_points(seed):
    network = build_random_map("invertible", 0.2, seed)
    deformation = Deformation(network, (0, 0, 0), scale=1.0, translation=[1, 0, 0])
    source = iarap.CallableField(compute_sphere_sdf)
    field = iarap.DeformedField(source, deformation, box=[[0, -1, -1], [2, 1, 1]])
    points = sample_domain_points(deformation, seed)
    assert np.allclose(field.sample(deformation.apply_to(points)), source.sample(points), atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_invertible_map_supports_torch_func_transforms():
    deformation = build_deformation(build_random_map("invertible", 0.2))
    points = sample_domain_points(deformation)
    compute_jacobian = torch.func.jacrev(lambda point: deformation(point[None])[0])
    jacobians = torch.func.vmap(compute_jacobian)(torch.tensor(points))
    assert np.allclose(jacobians.detach(), deformation.jacobians(points), atol=1e-5)


def test_residual_map_is_invertible_with_large_weights():
    network = build_random_map("nfgp", 1.0)
    network.update_singular_vectors(50)
    points = torch.randn(50, 3)
    mapped_points = network(points)
    assert (mapped_points - points).norm(dim=1).mean() > 0.1
    assert torch.allclose(network.inverse(mapped_points), points, atol=1e-4)


@pytest.mark.parametrize("name", ["mlp", "paper_invertible", "authors_invertible"])
def test_predicted_rotations_match_rigid_map(name):
    network = MAP_FACTORIES[name]()
    points = torch.randn(10, 3)
    # The last layer's weights are zero, so a random bias gives a rigid motion.
    last_matrix = network.network.matrices[-1] if name == "mlp" else network.turns[-1]
    last_matrix.data[..., -1] = 5 * torch.randn(last_matrix.shape[:-1])
    mapped_points, rotations = network.forward_with_rotations(points)
    assert not torch.allclose(rotations[0], torch.eye(3), atol=0.01)
    expected_offsets = (points - points[0]) @ rotations[3].T
    assert torch.allclose(mapped_points - mapped_points[0], expected_offsets, atol=1e-5)


@pytest.mark.parametrize("name", MAP_FACTORIES)
def test_save_and_load_preserve_map_exactly(name, tmp_path):
    deformation = build_deformation(build_random_map(name, 0.05))
    iarap.save(deformation, tmp_path / "map.safetensors")
    loaded = iarap.load(tmp_path / "map.safetensors")
    points = sample_domain_points(deformation)
    assert np.array_equal(loaded.apply_to(points), deformation.apply_to(points))


@pytest.mark.parametrize("name", ["authors_mlp", "authors_invertible"])
def test_reference_architecture_normalizes_weights_except_in_last_layer(name):
    network = build_random_map(name, 0.05)
    points = torch.randn(10, 3)
    *hidden_matrices, last_matrix = network.network.matrices if name == "authors_mlp" else network.shifts
    original_outputs = network(points)
    for matrix in hidden_matrices:
        matrix.data[..., :-1] *= 3
    assert torch.allclose(network(points), original_outputs, atol=1e-5)
    last_matrix.data[..., :-1] *= 3
    assert not torch.allclose(network(points), original_outputs, atol=1e-2)
