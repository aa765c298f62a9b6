"""The default solver's stages and helper functions, against closed forms and invariants."""

import subprocess
import sys
from itertools import islice

import igl
import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der
from scipy.spatial.transform import Rotation
from support.shapes import (
    compute_trimesh_volume,
    concatenate_meshes,
    make_capped_tube,
    make_icosphere,
    make_plane,
    make_slab_handle,
    make_tube,
    translate_mesh,
)

from iarap.geometry.arrays import compute_norms, segment_argmin
from iarap.geometry.mesh.core import Mesh, compute_face_areas
from iarap.geometry.mesh.remeshing import (
    cluster_vertices,
    collapse_clusters,
    compute_grid_keys,
    split_long_edges,
)
from iarap.geometry.mesh.topology import build_boundary_caps, is_closed, mask_boundary_vertices
from iarap.handles.constraints import bind_handles
from iarap.handles.hints import Hints
from iarap.handles.parsing import load_handles
from iarap.shapes.loading import load_shape
from iarap.solvers.graph.curve_skeleton import compute_persistence
from iarap.solvers.graph.energy import compute_arap_residuals, compute_unit_normals
from iarap.solvers.graph.kinematics import ForwardKinematics, compute_exponential_maps
from iarap.solvers.graph.medial_spheres import compute_medial_spheres
from iarap.solvers.graph.precomputation import Precomputer
from iarap.solvers.graph.settings import GraphSettings
from iarap.solvers.graph.solver import build_energy, build_handle_term, skin_clusters, solve_graph
from iarap.solvers.lbfgs import minimize_lbfgs

COARSE_SETTINGS = GraphSettings(cells=800)


def build_constraints(mesh, **motion):
    handles = load_handles([make_slab_handle(-1, 0.4), make_slab_handle(3.6, 5, **motion)]).handles
    return bind_handles(handles, load_shape(mesh))


def build_rest_energy(precomputation, targets):
    skinned = skin_clusters(
        precomputation, np.zeros((precomputation.rig.skeleton.bone_count, 6)), precomputation.points.positions
    )
    skinned = skinned._replace(confidences=0 * skinned.confidences, strains=skinned.strains + 1)
    return build_energy(precomputation, build_handle_term(precomputation, targets), skinned)


@pytest.fixture(scope="module")
def precomputation():
    mesh = make_capped_tube(radius=0.5)
    return Precomputer(mesh, settings=COARSE_SETTINGS).build_precomputation(build_constraints(mesh), Hints())


def test_cluster_never_joins_disconnected_surfaces():
    spheres = concatenate_meshes(make_icosphere(), translate_mesh(make_icosphere(), [0.001, 0, 0]))
    labels = cluster_vertices(spheres.faces, compute_grid_keys(spheres.vertices, 0.4))
    assert not set(labels[:642]) & set(labels[642:])
    vertex_indices, face_indices = collapse_clusters(spheres, labels)
    assert is_closed(Mesh(spheres.vertices[vertex_indices], labels[spheres.faces[face_indices]]))


def test_split_long_edges_preserves_the_surface():
    fine, source_faces = split_long_edges(make_capped_tube(2), lambda points: np.full(len(points), 0.3))
    assert is_closed(fine)
    assert igl.edge_lengths(*fine).max() <= 0.3
    np.testing.assert_allclose(
        np.bincount(source_faces, compute_face_areas(fine)), compute_face_areas(make_capped_tube(2))
    )


def test_capping_closes_a_tube():
    cap_faces, extension = build_boundary_caps(make_tube())
    closed = Mesh(extension @ make_tube().vertices, np.vstack([make_tube().faces, cap_faces]))
    assert compute_trimesh_volume(closed) == pytest.approx(4 * 3 * 0.2**2)  # a dodecagon's area is 3 r²
    assert mask_boundary_vertices(make_plane(5)).sum() == 16
    assert not mask_boundary_vertices(closed).any()


def test_segment_argmin_returns_the_first_minimum_of_each_label():
    assert segment_argmin(np.array([3, 0, 3, 0, 3]), np.array([2.0, 5, 1, 5, 1])).tolist() == [1, 2]


def test_lbfgs_minimizes_rosenbrock():
    iterates = minimize_lbfgs(
        lambda x: (rosen(x), rosen_der(x)), lambda gradient: gradient / 100, np.zeros(2)
    )
    np.testing.assert_allclose(list(islice(iterates, 200))[-1], 1, atol=1e-4)


def test_arap_residuals_match_the_singular_values():
    tangents = np.random.default_rng(0).normal(size=(2, 3, 50))
    residuals = compute_arap_residuals(*tangents, compute_unit_normals(*tangents)[0])
    expected = np.square(np.linalg.svd(tangents.T, compute_uv=False) - 1).sum(1)
    np.testing.assert_allclose(np.square(residuals).sum((0, 1)), expected, atol=1e-6)


def test_persistence_is_the_height_above_the_saddle():
    edges = np.c_[np.arange(4), np.arange(1, 5)]
    assert compute_persistence(edges, np.array([3.0, 1, 5, 3.5, 4])).tolist() == [2, 0, 5, 0, 0.5]


def test_exponentials_and_left_jacobians_match_scipy():
    vectors, steps = np.random.default_rng(0).normal(size=(2, 20, 3))
    matrices, jacobians = compute_exponential_maps(vectors)
    np.testing.assert_allclose(matrices, Rotation.from_rotvec(vectors).as_matrix(), atol=1e-12)
    changes = Rotation.from_rotvec(vectors + 1e-6 * steps) * Rotation.from_rotvec(vectors).inv()
    np.testing.assert_allclose(changes.as_rotvec() / 1e-6, np.matvec(jacobians, steps), atol=1e-4)


def test_forward_kinematics_folds_a_chain_into_a_square():
    kinematics = ForwardKinematics(np.outer(np.arange(4), [1.0, 0, 0]), np.arange(4) - 1)
    rotations = np.tile(Rotation.from_euler("z", 90, degrees=True).as_matrix(), (4, 1, 1))
    transforms = kinematics.compute_transforms(rotations, np.zeros((4, 3)))
    np.testing.assert_allclose(transforms[3] @ [4, 0, 0, 1], [0, 0, 0, 1], atol=1e-12)


def test_medial_spheres_and_joints_of_a_rod_lie_on_its_axis(precomputation):
    spheres = compute_medial_spheres(precomputation.clusters)
    is_inner = (
        np.abs(precomputation.frame.decanonicalize_points(precomputation.clusters.centers)[:, 0] - 2) < 1.2
    )
    assert np.median(spheres.radii[is_inner]) * precomputation.frame.scale == pytest.approx(0.5, rel=0.1)
    heads = precomputation.frame.decanonicalize_points(precomputation.rig.skeleton.heads)
    assert compute_norms(heads[np.abs(heads[:, 0] - 2) < 1.2, 1:]).max() < 0.15


def test_skin_weights_are_a_partition_of_unity(precomputation):
    assert precomputation.rig.weights.data.min() >= 0
    np.testing.assert_allclose(precomputation.rig.weights.sum(1), 1)


def test_graph_reproduces_a_rigid_motion_at_zero_energy(precomputation):
    rotation = Rotation.from_rotvec([0.4, 1.1, -0.7])
    jacobians = np.tile(rotation.as_matrix(), (precomputation.graph.node_count, 1, 1))
    coefficients = precomputation.graph.compute_coefficients(
        jacobians, rotation.apply(precomputation.graph.centers) + 3
    )
    positions = precomputation.clusters.centers + precomputation.operators.cluster_matrix @ coefficients
    assert compute_norms(positions - rotation.apply(precomputation.clusters.centers) - 3).max() < 1e-5
    energy = build_rest_energy(precomputation, rotation.apply(precomputation.points.positions) + 3)
    assert abs(energy(coefficients)[0]) < 1e-5


@pytest.mark.parametrize("scale", [0.004, 0.06])
def test_energy_gradient_matches_finite_differences(precomputation, scale):
    energy = build_rest_energy(precomputation, precomputation.points.positions)
    energy.quadratic *= 0  # it would outweigh the nonlinear terms
    rng = np.random.default_rng(0)
    coefficients = scale * rng.normal(size=(4 * precomputation.graph.node_count, 3))
    gradient = energy(coefficients)[1]
    step = 2e-4 * (gradient / np.abs(gradient).max() + 0.1 * rng.normal(size=gradient.shape))
    difference = (energy(coefficients + step)[0] - energy(coefficients - step)[0]) / 2
    assert difference == pytest.approx(np.vdot(gradient, step), rel=0.01)


def test_rig_is_computed_once_for_any_motion():
    precomputer = Precomputer(make_capped_tube(), settings=COARSE_SETTINGS)
    constraints = [build_constraints(make_capped_tube(), translate=[-0.5, y, 0]) for y in (1, -1)]
    first = precomputer.build_precomputation(constraints[0], Hints())
    second = precomputer.build_precomputation(constraints[1], Hints())
    assert first.rig is second.rig
    assert first.operators is second.operators
    expected = solve_graph(second, constraints[1]).coefficients
    np.testing.assert_array_equal(solve_graph(first, constraints[1]).coefficients, expected)


def test_patch_operator_is_bounded_for_nearly_coincident_surfaces():
    mesh = make_capped_tube(radius=0.5)
    mesh.vertices[:, 2] *= np.interp(mesh.vertices[:, 0], [1, 2], [1, 1e-4])
    precomputation = Precomputer(mesh, settings=COARSE_SETTINGS).build_precomputation(
        build_constraints(mesh), Hints()
    )
    assert abs(precomputation.operators.patches.matrix).max() < 100 / precomputation.clusters.sizes.max()


@pytest.mark.slow
def test_solver_does_not_import_torch():
    modules = ", ".join(f"iarap.solvers.graph.{name}" for name in ("surface_map", "preview", "articulation"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )
