"""Tests of the default solver on procedurally generated, clothed humanoid meshes."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.figures import BONE_NAMES, EXTREMITIES, build_figure, sample_rotations

import iarap
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh

SITTING_POSE = {"thigh.L": (-70, 0, 0), "shin.L": (80, 0, 0), "thigh.R": (-70, 0, 0), "shin.R": (80, 0, 0)}
STEP_POSE = {"thigh.L": (-45, 0, 0), "shin.L": (70, 0, 0), "upper_arm.R": (-30, 0, 0)}


@pytest.fixture(scope="module")
def figure():
    return build_figure(0)


@pytest.fixture(scope="module")
def step_result(figure):
    return iarap.deform(figure.mesh, figure.build_handles(STEP_POSE))


@pytest.mark.parametrize(("has_marks", "max_error"), [(False, 20), (True, 8.5)])
def test_random_poses_match_the_ground_truth_rig(has_marks, max_error):
    errors = []
    for seed in range(4):
        figure = build_figure(seed)
        rotations = sample_rotations(figure, np.random.default_rng(seed))
        joints = [{"center": figure.joints[name]} for name in BONE_NAMES[1:] if has_marks]
        result = iarap.deform(figure.mesh, {"handles": figure.build_handles(rotations), "joints": joints})
        errors.append(figure.compute_relative_pose_error(rotations, result.vertices))
        for name in ("unmet", "torn", "separated"):
            assert not result.metrics[name]
    assert np.mean(errors) < max_error


def test_knee_matches_ground_truth_and_shin_moves_rigidly(figure, step_result):
    expected = figure.compute_pose(STEP_POSE)
    knees = [
        figure.compute_joint_position("shin.L", vertices) for vertices in (step_result.vertices, expected)
    ]
    assert compute_norms(knees[0] - knees[1]) < 0.04
    shin = np.flatnonzero(compute_norms(figure.mesh.vertices - figure.joints["shin.L"] + [0, 0.22, 0]) < 0.1)
    rest = figure.mesh.vertices[shin] - figure.mesh.vertices[shin].mean(0)
    posed = step_result.vertices[shin] - step_result.vertices[shin].mean(0)
    assert compute_norms(Rotation.align_vectors(posed, rest)[0].apply(rest) - posed).max() < 0.01


def test_crease_at_a_joint_reports_no_warning(figure):
    assert iarap.deform(figure.mesh, figure.build_handles(SITTING_POSE)).warning is None


@pytest.mark.parametrize("direction", [(0, 0, 1), (0, 0, -1), (1, 0, 0)])
def test_marked_joint_moves_in_its_bend_direction(figure, direction):
    handles = figure.build_handles({})
    handles[EXTREMITIES.index("foot.L")]["translate"] = [0, 0.2, 0]
    joints = [{"center": figure.joints["shin.L"], "bend": direction}]
    posed = iarap.deform(figure.mesh, {"handles": handles, "joints": joints}).vertices
    motion = figure.compute_joint_position("shin.L", posed - figure.mesh.vertices)
    assert motion @ direction > 0.18


def test_pivot_inside_the_body_is_a_joint(figure):
    pivot = (figure.joints["forearm.L"] + figure.joints["hand.L"]) / 2
    handles = figure.build_handles({})
    handles[EXTREMITIES.index("hand.L")]["rotate"] = {"axis": [0, 0, 1], "degrees": 50, "about": pivot}
    posed = iarap.deform(figure.mesh, handles).vertices
    assert compute_norms(figure.compute_joint_position("forearm.L", posed - figure.mesh.vertices)) < 0.01


def test_head_rotation_does_not_displace_the_hands(figure):
    handles = figure.build_handles({"neck": (0, 50, 0)}, ["pelvis", "head"])
    motions = compute_norms(iarap.deform(figure.mesh, handles).vertices - figure.mesh.vertices)
    for hand in ("hand.L", "hand.R"):
        assert motions[figure.get_vertex_indices(hand)].max() < 0.02


def test_pinning_a_stationary_part_does_not_change_the_pose(figure):
    bones = ["pelvis", "head", "foot.L", "hand.R"]
    unpinned = iarap.deform(figure.mesh, figure.build_handles(STEP_POSE, bones)).vertices
    pinned = iarap.deform(figure.mesh, figure.build_handles(STEP_POSE, [*bones, "foot.R"])).vertices
    assert compute_norms(pinned - unpinned).max() < 0.005


def test_pose_is_independent_of_vertex_order_and_placement(figure, step_result):
    order = np.random.default_rng(0).permutation(len(figure.mesh.vertices))
    ranks = order.argsort()
    rotation = Rotation.from_rotvec([0.4, -1.3, 2.0])

    def transform_points(points):
        return 250 * rotation.apply(points) + [900, -40, 7]

    handles = figure.build_handles(STEP_POSE)
    for handle in handles:
        handle["select"] = {"vertices": ranks[handle["select"]["vertices"]]}
        if "rotate" in handle:
            handle["rotate"]["axis"] = rotation.apply(handle["rotate"]["axis"])
            handle["rotate"]["about"] = transform_points([0, 0, 0])
            handle["translate"] = 250 * rotation.apply(handle["translate"])
    mesh = Mesh(transform_points(figure.mesh.vertices[order]), ranks[figure.mesh.faces[::-1]])
    posed = iarap.deform(mesh, handles).vertices
    assert compute_norms(posed[ranks] - transform_points(step_result.vertices)).max() < 250 * 0.002


def test_pose_is_continuous_in_the_handles(figure, step_result):
    rotations = STEP_POSE | {"shin.L": (71, 0, 0)}
    handles = figure.build_handles(rotations)
    handle_motion = compute_norms(figure.compute_pose(rotations) - figure.compute_pose(STEP_POSE))
    motions = compute_norms(iarap.deform(figure.mesh, handles).vertices - step_result.vertices)
    assert motions.max() < 1.5 * handle_motion.max()


def test_inverse_handle_motion_approximates_the_rest_pose(figure):
    posed = figure.compute_pose(SITTING_POSE)
    handles = []
    for name in EXTREMITIES:
        indices = figure.get_vertex_indices(name)
        handles.append({"select": {"vertices": indices}, "targets": figure.mesh.vertices[indices]})
    vertices = iarap.deform((posed, figure.mesh.faces), handles).vertices
    total_error = compute_norms(vertices - figure.mesh.vertices).sum()
    total_motion = compute_norms(posed - figure.mesh.vertices).sum()
    assert total_error < 0.33 * total_motion


def test_result_contains_the_rest_and_posed_skeleton(figure, step_result):
    rest, posed = step_result.bones
    knee = figure.joints["shin.L"]
    index = compute_norms(rest[:, 0] - knee).argmin()
    assert compute_norms(rest[index, 0] - knee) < 0.06
    assert (
        compute_norms(posed[index, 0] - figure.compute_joint_position("shin.L", step_result.vertices)) < 0.06
    )
