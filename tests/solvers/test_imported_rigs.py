"""Posing a glTF file with the skeleton and skin weights that it contains."""

import numpy as np
import pytest
from support.figures import BONE_NAMES, BONE_PARENTS, build_figure, sample_rotations
from support.gltf_builder import GltfBuilder
from support.gltf_player import build_rigged_arm
from support.shapes import make_capped_tube

import iarap
from iarap.geometry.arrays import compute_norms
from iarap.handles.constraints import bind_handles
from iarap.handles.parsing import load_handles
from iarap.shapes.loading import load_shape


def write_rigged_figure(figure, path):
    model = GltfBuilder()
    indices = np.argsort(-figure.weights, 1)[:, :4]
    weights = np.take_along_axis(figure.weights, indices, 1)
    attributes = {
        "POSITION": model.add_accessor(figure.mesh.vertices),
        "JOINTS_0": model.add_accessor(indices, "u1"),
        "WEIGHTS_0": model.add_accessor(weights / weights.sum(1, keepdims=True)),
    }
    nodes = []
    for name, parent in BONE_PARENTS.items():
        translation = figure.joints[name] - figure.joints.get(parent, 0)
        children = [index for index, child in enumerate(BONE_NAMES) if BONE_PARENTS[child] == name]
        nodes.append({"name": name, "translation": translation.tolist(), "children": children})
    inverse_binds = np.tile(np.eye(4), (len(BONE_NAMES), 1, 1))
    inverse_binds[:, 3, :3] = [-figure.joints[name] for name in BONE_NAMES]
    skin = {"joints": list(range(len(BONE_NAMES))), "inverseBindMatrices": model.add_accessor(inverse_binds)}
    primitive = {"attributes": attributes, "indices": model.add_accessor(figure.mesh.faces.ravel(), "<u4")}
    path.write_bytes(model.set_scene([primitive], [*nodes, {"mesh": 0, "skin": 0}], skins=[skin]).to_glb())


@pytest.fixture
def arm_path(tmp_path):
    path = tmp_path / "arm.glb"
    path.write_bytes(build_rigged_arm(make_capped_tube()).to_glb())
    return path


def test_figure_is_posed_with_the_imported_joints(tmp_path):
    figure = build_figure(1)
    write_rigged_figure(figure, tmp_path / "figure.glb")
    rotations = sample_rotations(figure, np.random.default_rng(1))
    handles = figure.build_handles(rotations)
    for handle in handles[1:]:
        handle["select"] = {"bone": handle["name"]}
    result = iarap.deform(tmp_path / "figure.glb", handles)
    heads = result.bones[0][:, 0]
    assert all(compute_norms(heads - joint).min() < 1e-5 for joint in figure.joints.values())
    assert figure.compute_relative_pose_error(rotations, result.vertices) < 7


def test_uniform_rod_bends_at_the_joint_of_its_rig(arm_path):
    lift = {"select": {"bone": "wrist"}, "translate": [-1.5, 1.5, 0]}
    lift["rotate"] = {"axis": [0, 0, 1], "degrees": 90, "about": [3.5, 0, 0]}
    pin = {"select": {"box": [[-1, -1, -1], [0.4, 1, 1]]}}
    axis = iarap.deform(arm_path, [pin, lift]).vertices[: 41 * 16].reshape(41, 16, 3).mean(1)
    assert np.abs(axis[:16, 1]).max() < 0.03
    assert np.abs(axis[25:, 0] - 2).max() < 0.03


def test_bone_selects_its_descendants_and_their_meshes(arm_path):
    shape = load_shape(arm_path)
    (constraint,) = bind_handles(load_handles([{"select": {"bone": "elbow"}}]).handles, shape)
    np.testing.assert_array_equal(constraint.indices, np.flatnonzero(shape.mesh.vertices[:, 0] > 2.15))


def test_unknown_bone_is_rejected_with_the_closest_names(arm_path):
    with pytest.raises(iarap.InputError, match=r"no bone 'Elbow'\. It has 'elbow'"):
        iarap.deform(arm_path, [{"select": {"bone": "Elbow"}}])


def test_bone_is_rejected_without_a_skin():
    with pytest.raises(iarap.InputError, match="needs a glTF file with a skin"):
        iarap.deform(make_capped_tube(), [{"select": {"bone": "elbow"}}])
