"""Geodesic, component and difference selections, default pivots, and rotations above 180 degrees."""

import numpy as np
import pytest
import torch
import trimesh
from support.shapes import (
    concatenate_meshes,
    make_icosphere,
    make_plane,
    make_slab_handle,
    make_tube,
    translate_mesh,
)

from iarap import InputError
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.geodesics import compute_geodesic_distances
from iarap.geometry.transforms.rotations import interpolate_arcs
from iarap.handles.constraints import bind_handles
from iarap.handles.parsing import load_handles
from iarap.handles.sampler import HandleSampler
from iarap.shapes.loading import load_shape


def make_parallel_planes(resolution=12):
    return concatenate_meshes(make_plane(resolution), translate_mesh(make_plane(resolution), [0, 0, 0.01]))


def build_constraints(mesh, *handles):
    return bind_handles(load_handles(handles).handles, load_shape(mesh))


def test_geodesic_distances_on_a_sphere_match_arc_lengths():
    mesh = make_icosphere(3)
    start = mesh.vertices[mesh.faces[0, 0]]
    expected = np.arccos((mesh.vertices @ start).clip(-1, 1))
    distances = compute_geodesic_distances(mesh, 0, start, 2)
    assert distances[expected < 1.9] == pytest.approx(expected[expected < 1.9], rel=0.05, abs=1e-6)
    assert np.isinf(distances[expected > 2.05]).all()


def test_geodesic_distances_exceed_euclidean_ones_and_stay_in_their_component():
    mesh = make_parallel_planes()
    start = mesh.vertices[mesh.faces[60]].mean(0)
    lower, upper = np.split(compute_geodesic_distances(mesh, 60, start, 9), 2)
    assert (lower >= compute_norms(make_plane().vertices - start) - 1e-9).all()
    assert np.isinf(upper).all()


@pytest.mark.parametrize("resolution", [2, 12, 60])
def test_geodesic_selection_is_a_disk_on_one_plane_at_any_resolution(resolution):
    handle = {"select": {"around": {"point": [0.1, 0.2, -1], "distance": 0.5}}}
    (disk,) = build_constraints(make_parallel_planes(resolution), handle)
    radii = compute_norms(disk.sources - [0.1, 0.2, 0])
    assert not disk.sources[:, 2].any()
    assert 0.48 < radii.max() <= 0.5 + 1e-9
    assert radii[disk.explicit_point_count :].mean() == pytest.approx(2 / 3 * 0.5, rel=0.08)


def test_component_selection_welds_a_triangle_soup():
    vertices, faces = make_parallel_planes()
    corners = vertices[faces].reshape(-1, 3)
    soup = Mesh(corners, np.arange(len(corners)).reshape(-1, 3))
    (component,) = build_constraints(soup, {"select": {"piece": [0.3, 0.3, 1]}})
    assert component.indices.tolist() == list(range(len(corners) // 2, len(corners)))
    assert np.allclose(component.centroid, [0, 0, 0.01])


def test_minus_subtracts_each_listed_selection():
    minus = [make_slab_handle(-2, 0)["select"], {"box": [[-2, -2, -1], [2, 0.5, 1]]}]
    (corner,) = build_constraints(make_parallel_planes(), {"select": {"piece": [0, 0, -1], "minus": minus}})
    assert (corner.sources[:, :2] >= [0, 0.5]).all()
    assert not corner.sources[:, 2].any()
    assert np.allclose(corner.centroid, [0.5, 0.75, 0], atol=1e-4)


def test_samples_lie_on_their_recorded_faces():
    mesh = make_icosphere(2)
    (cap,) = build_constraints(mesh, make_slab_handle(0.3, 2))
    samples = cap.sources[cap.explicit_point_count :]
    closest_points = trimesh.triangles.closest_point(mesh.vertices[mesh.faces[cap.faces]], samples)
    assert len(samples) > 1000
    assert np.allclose(closest_points, samples)


def test_default_pivot_is_independent_of_vertex_density():
    vertices, faces = make_plane()
    graded_plane = Mesh(np.c_[(vertices[:, 0] + 1) ** 3, vertices[:, 1:]], faces)
    (constraint,) = build_constraints(graded_plane, make_slab_handle(-1, 9))
    assert np.abs(constraint.pivot - [4, 0, 0]).max() < 1e-12


def test_default_pivot_is_the_centroid_of_the_clipped_faces():
    (constraint,) = build_constraints(make_plane(2), make_slab_handle(0.2, 9))
    assert np.abs(constraint.pivot - [0.6, 0, 0]).max() < 1e-6


@pytest.mark.parametrize("degrees", [270, 360, -270])
def test_arcs_follow_the_signed_rotation_angle(degrees):
    rotating_handle = make_slab_handle(3.5, 5, rotate={"axis": [1, 0, 0], "degrees": degrees})
    constraints = build_constraints(make_tube(), make_slab_handle(-1, 0.5), rotating_handle)
    sampler = HandleSampler.from_constraints(constraints, load_shape(make_tube()).normalization)
    assert not sampler.is_solved_rigidly
    is_moving = sampler.moving_mask > 0
    interpolated = interpolate_arcs(sampler.sources, sampler.targets, sampler.arcs, 0.25)
    before = torch.complex(*sampler.sources[is_moving, 1:].T)
    after = torch.complex(*interpolated[is_moving, 1:].T)
    mean_angle = (after / before).angle().mean().item()
    assert np.degrees(mean_angle) == pytest.approx(degrees / 4, abs=1)


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"around": {"point": [0, 0, 0]}}, "missing the required key 'distance'"),
        ({"around": {"point": [0, 0, 0], "distance": 0}}, "distance must be positive, got 0"),
        ({"piece": [0, 0]}, "piece must be 3 numbers"),
        ({"minus": {"piece": [0, 0, 0]}}, "exactly one of"),
        ({"piece": [0, 0, 0], "minus": {"piece": [0, 0, 0]}}, "selection is empty"),
        ({"piece": [0, 0, 0], "minus": {"points": [[0, 0, 0]]}}, "no extent"),
    ],
)
def test_invalid_selection_is_rejected_with_the_handle_name(selection, message):
    with pytest.raises(InputError, match=f"handle '#1'.*{message}"):
        build_constraints(make_plane(), {"select": selection})
