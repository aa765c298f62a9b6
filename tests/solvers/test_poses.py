"""Tests of the default solver on synthetic shapes with a known ground-truth pose."""

import numpy as np
import pytest
import trimesh
import yaml
from scipy.spatial.transform import Rotation
from support.shapes import (
    compute_trimesh_volume,
    concatenate_meshes,
    make_capped_tube,
    make_icosphere,
    make_plane,
    make_slab_handle,
    translate_mesh,
)

import iarap
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh
from iarap.shapes import demo

COARSE_OVERRIDE = "model.cells=1500"
RING_SIZE = 16  # vertices in each ring of `make_capped_tube`
BASE_HANDLE = make_slab_handle(-1, 0.4)
RIGHT_ANGLE_ROTATION = {"axis": [0, 0, 1], "degrees": 90, "about": [3.6, 0, 0]}
ARC_HANDLES = [
    BASE_HANDLE,
    make_slab_handle(3.6, 5, rotate=RIGHT_ANGLE_ROTATION, translate=[-1.163, 2.037, 0]),
]
COMPRESSION_HANDLES = [BASE_HANDLE, make_slab_handle(3.6, 5, translate=[-0.9, 0, 0])]


def compute_edge_stretches(mesh, posed, faces=None):
    """Return the ratios (F, 3) of `posed` to rest edge lengths on `faces`, by default `mesh.faces`."""
    starts = mesh.faces if faces is None else faces
    ends = np.roll(starts, 1, 1)
    return compute_norms(posed[starts] - posed[ends]) / compute_norms(
        mesh.vertices[starts] - mesh.vertices[ends]
    )


def compute_ring_centers(tube_vertices, ring_count=41):
    return tube_vertices[: ring_count * RING_SIZE].reshape(ring_count, RING_SIZE, 3).mean(1)


def make_leg():
    """Return a tube of 81 rings that tapers along x, and is bent slightly toward +y in the middle."""
    vertices, faces = make_capped_tube(81, radius=1.0)
    vertices[:, 1:] *= np.interp(vertices[:, 0], [0, 3.6], [0.3, 0.15])[:, None]
    vertices[:, 1] += np.interp(vertices[:, 0], [0.4, 2, 3.6], [0, 0.12, 0])
    return Mesh(vertices, faces)


@pytest.fixture(scope="module")
def arc_result():
    return iarap.deform(make_capped_tube(), ARC_HANDLES, COARSE_OVERRIDE)


def test_uniform_rod_bends_into_an_arc_preserving_length_and_volume(arc_result):
    centers = compute_ring_centers(arc_result.vertices)[4:37]
    radius = 3.2 / (np.pi / 2)
    np.testing.assert_allclose(compute_norms(centers - [0.4, radius, 0]), radius, atol=0.04)
    assert compute_norms(np.diff(centers, axis=0)).sum() == pytest.approx(3.2, rel=0.01)
    volume = compute_trimesh_volume(Mesh(arc_result.vertices, arc_result.faces))
    assert volume == pytest.approx(compute_trimesh_volume(make_capped_tube()), rel=0.005)
    assert arc_result.warning is None
    assert arc_result.metrics["handle_max"] < 1e-3


@pytest.mark.parametrize("sign", [1, -1])
def test_compressed_limb_hinges_toward_its_rest_bend_with_rigid_bones(sign):
    mesh = make_leg().transform_vertices(lambda vertices: vertices * [1, sign, sign])
    centers = compute_ring_centers(iarap.deform(mesh, COMPRESSION_HANDLES).vertices, 81)
    assert sign * centers[40, 1] == pytest.approx(np.sqrt(1.6**2 - 1.15**2), abs=0.2)
    for first, last in ((16, 30), (50, 64)):
        assert compute_norms(centers[last] - centers[first]) == pytest.approx(0.7, rel=0.015)


@pytest.mark.slow
def test_invertible_map_follows_the_graph_on_a_limb():
    result = iarap.deform(make_leg(), COMPRESSION_HANDLES, "model=invertible", "steps=150", "data.pool=1000")
    expected = iarap.deform(make_leg(), COMPRESSION_HANDLES).vertices
    assert compute_norms(result.vertices - expected).mean() < 0.02
    assert not result.warning
    assert "guide" in result.history[-1]


def test_shape_without_limbs_has_no_guide_pairs():
    data_module = iarap.PatchDataModule(make_capped_tube(), ARC_HANDLES, guide=192)
    assert not len(data_module.sampler.handles.guide_pairs)


def test_rod_bends_only_at_a_marked_joint():
    joint = np.array([1.2, 0, 0])
    tip_handle = make_slab_handle(3.6, 5, rotate={"axis": [0, 0, 1], "degrees": 60, "about": joint})
    document = {"handles": [BASE_HANDLE, tip_handle], "joints": [{"center": joint}]}
    centers = compute_ring_centers(iarap.deform(make_capped_tube(), document, COARSE_OVERRIDE).vertices)
    rest_centers = compute_ring_centers(make_capped_tube().vertices)
    rotated_centers = Rotation.from_euler("z", 60, degrees=True).apply(rest_centers - joint) + joint
    assert compute_norms(centers - rest_centers)[:8].max() < 0.02
    assert compute_norms(centers - rotated_centers)[17:].max() < 0.02


def test_joint_in_an_adjacent_component_has_no_effect():
    mesh = concatenate_meshes(make_capped_tube(), translate_mesh(make_capped_tube(radius=0.3), [0, 0, 0.8]))
    handles = []
    for handle in ARC_HANDLES:
        first_tube_box = np.clip(handle["select"]["box"], -9, [9, 9, 0.3])
        handles.append(handle | {"select": {"box": first_tube_box}})
    document = {"handles": handles, "joints": [{"center": [1, 0, 0.8], "radius": 0.7}]}
    centers = compute_ring_centers(iarap.deform(mesh, document, COARSE_OVERRIDE).vertices)
    expected = compute_ring_centers(iarap.deform(mesh, handles, COARSE_OVERRIDE).vertices)
    assert compute_norms(centers - expected).max() < 0.05


def test_tip_rotation_does_not_displace_the_limb():
    mesh = make_leg()
    tip_handle = make_slab_handle(3.7, 5, rotate={"axis": [0, 0, 1], "degrees": 35, "about": [3.55, 0, 0]})
    posed = iarap.deform(mesh, [BASE_HANDLE, tip_handle]).vertices
    assert compute_norms(posed - mesh.vertices)[mesh.vertices[:, 0] < 3].max() < 0.04


def test_rigid_region_moves_without_deforming():
    mesh = make_capped_tube()
    document = {"handles": ARC_HANDLES, "stiffness": [make_slab_handle(1.2, 2.8, times="rigid")]}
    is_rigid = np.abs(mesh.vertices[:, 0] - 2) < 0.79
    posed = iarap.deform(mesh, document, COARSE_OVERRIDE).vertices[is_rigid]
    fitted = trimesh.registration.procrustes(mesh.vertices[is_rigid], posed, scale=False)[1]
    assert compute_norms(fitted - posed).max() < 0.004
    assert posed[:, 1].mean() > 0.3


@pytest.mark.parametrize("degrees", [270, -360])
def test_twist_follows_the_signed_rotation_angle(degrees):
    tip_handle = make_slab_handle(3.6, 5, rotate={"axis": [1, 0, 0], "degrees": degrees})
    posed = iarap.deform(make_capped_tube(), [BASE_HANDLE, tip_handle], COARSE_OVERRIDE).vertices
    radial_vectors = posed[: 41 * RING_SIZE : RING_SIZE] - compute_ring_centers(posed)
    angles = np.unwrap(np.arctan2(radial_vectors[:, 2], radial_vectors[:, 1]))
    assert np.degrees(angles[-1]) == pytest.approx(degrees, abs=1)
    assert compute_norms(radial_vectors).min() > 0.17


@pytest.mark.parametrize("point", [[4, 0, 0], [3.7, 0, 0], [4, 0.8, 0]], ids=["surface", "inside", "outside"])
def test_point_handle_moves_a_thin_tip_without_stretching_it(point):
    mesh = make_capped_tube(81)
    mesh.vertices[:, 1:] *= np.interp(mesh.vertices[:, :1], [3.3, 3.5], [1, 0.3])
    point_handle = {"select": {"points": [point]}, "translate": [-0.3, 1.0, 0]}
    result = iarap.deform(mesh, [BASE_HANDLE, point_handle], COARSE_OVERRIDE)
    tip_faces = mesh.faces[(mesh.vertices[mesh.faces, 0] > 3.3).all(1)]
    assert np.abs(compute_edge_stretches(mesh, result.vertices, tip_faces) - 1).max() < 0.03
    assert result.metrics["handle_max"] < 0.005
    assert result.vertices[-1, 1] > 0.8


def test_demo_handles_displace_the_hand_but_not_the_body():
    mesh = demo.build_figure_mesh(128)
    result = iarap.deform(mesh, yaml.safe_load(demo.HANDLES_YAML))
    x, y, _ = mesh.vertices.T
    motions = compute_norms(result.vertices - mesh.vertices)
    is_hand = (x > 0.2) & (y < 0.8)
    is_body = (x < -0.03) | (y > 1.55) | ((x < 0.16) & (np.abs(y - 1.08) < 0.06))
    assert motions[is_hand].min() > 0.7
    assert motions[is_body].max() < 0.015
    assert result.warning is None


def test_head_handle_does_not_displace_the_ankles():
    mesh = demo.build_figure_mesh(128)
    feet_handle = {"select": {"box": [[-1, -1, -1], [1, 0.1, 1]]}}
    head_handle = {
        "select": {"around": {"point": [0, 1.77, 0], "distance": 0.2}},
        "rotate": {"axis": [1, 0, 0], "degrees": 30},
        "translate": [0, -0.08, 0.35],
    }
    posed = iarap.deform(mesh, [feet_handle, head_handle]).vertices
    assert compute_norms(posed - mesh.vertices)[mesh.vertices[:, 1] < 0.2].max() < 0.05


def test_pose_is_independent_of_scale_offset_and_distant_components(arc_result):
    scale = 1000.0
    offset = np.array([3e6, -2e6, 1e6])

    def transform_points(points):
        return scale * np.array(points) + offset

    base_handle = {"select": {"box": transform_points(BASE_HANDLE["select"]["box"])}}
    tip_handle = {
        "select": {"box": transform_points(ARC_HANDLES[1]["select"]["box"])},
        "rotate": RIGHT_ANGLE_ROTATION | {"about": transform_points(RIGHT_ANGLE_ROTATION["about"])},
        "translate": scale * np.array(ARC_HANDLES[1]["translate"]),
    }
    distant_sphere = translate_mesh(make_icosphere(1, 0.1), [300, 0, 0])
    scene = concatenate_meshes(make_capped_tube(), distant_sphere).transform_vertices(transform_points)
    posed = iarap.deform(scene, [base_handle, tip_handle], COARSE_OVERRIDE).vertices
    expected = np.vstack([arc_result.vertices, distant_sphere.vertices])
    assert compute_norms((posed - offset) / scale - expected).max() < 0.02


@pytest.mark.parametrize("noise_scale", [0, 1e-5])
def test_triangle_soup_matches_the_pose_of_its_mesh(arc_result, noise_scale):
    vertices, faces = make_capped_tube()
    corners = vertices[faces].reshape(-1, 3)
    corners += noise_scale * np.random.default_rng(0).normal(size=corners.shape)
    soup = Mesh(corners, np.arange(len(corners)).reshape(-1, 3))
    posed = iarap.deform(soup, ARC_HANDLES, COARSE_OVERRIDE).vertices
    assert compute_norms(posed - arc_result.vertices[faces.ravel()]).max() < 0.03


def test_sheets_joined_by_t_junctions_stay_connected():
    left = make_plane(12)
    right = translate_mesh(make_plane(9), [2, 0, 0])
    handles = [
        make_slab_handle(-2, -0.7),
        make_slab_handle(2.7, 4, rotate={"axis": [0, 1, 0], "degrees": -60}, translate=[-0.6, 0, 1.8]),
    ]
    posed = iarap.deform(concatenate_meshes(left, right), handles, COARSE_OVERRIDE).vertices
    posed_left, posed_right = np.split(posed, [len(left.vertices)])
    left_seam = posed_left[left.vertices[:, 0] == 1]
    right_seam = posed_right[right.vertices[:, 0] == 1]
    assert np.abs(left_seam[:, ::2].mean(0) - right_seam[:, ::2]).max() < 0.02
    assert left_seam[:, 2].min() > 0.2


def test_chain_of_disconnected_components_remains_attached():
    link = make_capped_tube(9, length=1.3)
    chain = link
    for start in (1.35, 2.7):
        chain = concatenate_meshes(chain, translate_mesh(link, [start, 0, 0]))
    posed_links = iarap.deform(chain, ARC_HANDLES, COARSE_OVERRIDE).vertices.reshape(3, -1, 3)
    start_caps = posed_links[:, -2]
    end_caps = posed_links[:, -1]
    assert compute_norms(end_caps[:-1] - start_caps[1:]).max() < 0.1


def test_touching_closed_components_can_separate():
    cube = Mesh(np.array(trimesh.creation.box().vertices), np.array(trimesh.creation.box().faces))
    stack = concatenate_meshes(cube, translate_mesh(cube, [0, 1, 0]))
    handles = [
        {"select": {"piece": {"point": [0, -1, 0]}}, "translate": [0, 0, 0]},
        {"select": {"piece": {"point": [0, 2, 0]}}, "translate": [0, 1, 0]},
    ]
    displacements = iarap.deform(stack, handles, COARSE_OVERRIDE).vertices - stack.vertices
    np.testing.assert_allclose(displacements, np.repeat([[0, 0, 0], [0, 1, 0]], 8, 0), atol=1e-4)


def test_attached_sleeve_follows_the_body_and_a_button_stays_rigid(arc_result):
    body = make_capped_tube()
    sleeve = translate_mesh(make_capped_tube(21, length=2, radius=0.23), [1, 0, 0])
    sleeve = Mesh(sleeve.vertices[:-2], sleeve.faces[: -2 * RING_SIZE])  # without its caps
    button = translate_mesh(make_icosphere(1, 0.05), [3, 0.27, 0])
    mesh = concatenate_meshes(concatenate_meshes(body, sleeve), button)
    posed = iarap.deform(mesh, ARC_HANDLES, COARSE_OVERRIDE).vertices
    split_indices = np.cumsum([len(body.vertices), len(sleeve.vertices)])
    posed_body, posed_sleeve, posed_button = np.split(posed, split_indices)
    assert compute_norms(posed_body - arc_result.vertices).max() < 0.02
    covered_vertices = posed_body[10 * RING_SIZE : 31 * RING_SIZE]
    np.testing.assert_allclose(compute_norms(posed_sleeve - covered_vertices), 0.03, atol=0.012)
    assert np.abs(compute_edge_stretches(button, posed_button) - 1).max() < 0.01
    assert compute_norms(posed_button.mean(0) - posed_body[30 * RING_SIZE]) == pytest.approx(0.07, abs=0.02)


def test_component_between_two_separating_parts_is_not_stretched():
    beams = concatenate_meshes(make_capped_tube(), translate_mesh(make_capped_tube(), [0, 1, 0]))
    rod = make_capped_tube(2, length=0.8, radius=0.05)
    rod = translate_mesh(Mesh(rod.vertices[:, [1, 0, 2]], rod.faces), [3, 0, 0])
    tip_handle = {"select": {"box": [[3.6, 0.75, -1], [5, 2, 1]]}, "translate": [-0.3, 0, 1.3]}
    result = iarap.deform(concatenate_meshes(beams, rod), [BASE_HANDLE, tip_handle], COARSE_OVERRIDE)
    assert np.abs(compute_edge_stretches(rod, result.vertices[len(beams.vertices) :]) - 1).max() < 0.02
