"""Updating the joints and animations of a glTF file when its vertices are deformed."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.gltf_builder import GltfBuilder
from support.gltf_player import GltfPlayer, build_rigged_arm
from support.round_trips import ROTATION_Z_90, make_affine_map, write_and_deform_file, write_file
from support.shapes import make_capped_tube, make_icosphere

ELBOW = np.array([2.0, 0, 0])


def bend_elbow(points):
    """Return `points` rotated about y at `ELBOW`, and their rotation matrices as Jacobians.

    The angle increases linearly from 0 at x = 1.8 to 90 degrees at x = 2.2.
    """
    blend = np.clip((points[:, 0] - 1.8) / 0.4, 0, 1)
    rotations = Rotation.from_rotvec(np.outer(blend, [0, np.pi / 2, 0]))
    return rotations.apply(points - ELBOW) + ELBOW, rotations.as_matrix()


def create_players(directory, model, deformation):
    """Write `model` to `directory`, and return its `GltfPlayer` before and after `deformation`."""
    content = model.to_glb()
    original_path = write_file(directory / "original.glb", content)
    posed_path = write_and_deform_file(directory, ".glb", content, deformation)
    return GltfPlayer(original_path), GltfPlayer(posed_path)


@pytest.mark.parametrize("interpolation", ["LINEAR", "CUBICSPLINE"])
def test_joints_follow_skin_and_animation_starts_from_new_pose(tmp_path, interpolation):
    original, posed = create_players(
        tmp_path, build_rigged_arm(make_capped_tube(), interpolation), bend_elbow
    )
    rest = original.evaluate_attribute()
    assert np.allclose(posed.evaluate_attribute(), bend_elbow(rest)[0], atol=1e-5)
    assert np.allclose(posed.evaluate_attribute(0), posed.evaluate_attribute(), atol=1e-5)
    joint_positions = posed.compute_world_matrices()[2:5, :3, 3]
    assert np.allclose(joint_positions, [[0, 0, 0], ELBOW, [2, 0, -1.5]], atol=0.03)

    # The forearm and the ring perform the original motion about the elbow axis, which rotated with them.
    original_end = original.evaluate_attribute(1)
    posed_end = posed.evaluate_attribute(1)
    raised_elbow = ELBOW + np.array([0, 1, 0])
    expected = Rotation.from_rotvec([0, np.pi / 2, 0]).apply(original_end - raised_elbow) + raised_elbow
    is_forearm = rest[:, 0] > 2.2
    is_upper_arm = rest[:, 0] < 1.8
    assert np.allclose(posed_end[is_forearm], expected[is_forearm], atol=0.05)
    assert np.allclose(posed_end[is_upper_arm], original_end[is_upper_arm], atol=0.01)


def test_identity_deformation_leaves_rig_unchanged(tmp_path):
    original, posed = create_players(tmp_path, build_rigged_arm(make_capped_tube()), make_affine_map())
    assert posed.document == original.document
    assert posed.binary == original.binary


def test_animated_node_rotates_about_its_deformed_origin(tmp_path):
    model = GltfBuilder()
    vertices, faces = make_icosphere(1)
    primitive = {
        "attributes": {"POSITION": model.add_accessor(vertices)},
        "indices": model.add_accessor(faces.ravel(), "<u2"),
    }
    sampler = {
        "input": model.add_accessor([0, 1]),
        "output": model.add_accessor([[0, 0, 0, 1], [1, 0, 0, 0]]),
    }
    channels = [{"sampler": 0, "target": {"node": node, "path": "rotation"}} for node in (0, 1)]
    nodes = [{"mesh": 0, "translation": [x, 0, 0]} for x in (3, -3)]
    model.set_scene([primitive], nodes, animations=[{"samplers": [sampler], "channels": channels}])
    rigid_motion = make_affine_map(ROTATION_Z_90, [0, 0, 5])
    original, posed = create_players(tmp_path, model, rigid_motion)
    expected, _ = rigid_motion(original.evaluate_attribute(1))
    assert np.allclose(posed.evaluate_attribute(1), expected, atol=1e-5)
