"""Evaluation of a GLB's animation as the specification defines it, independently of the code under test."""

import numpy as np
from scipy.spatial.transform import Rotation
from support.gltf_builder import ACCESSOR_TYPES, COMPONENT_TYPES, GltfBuilder, read_glb

COMPONENT_DTYPES = {code: dtype for dtype, code in COMPONENT_TYPES.items()}
COMPONENT_COUNTS = {name: count for count, name in ACCESSOR_TYPES.items()}


def compute_local_matrix(node):
    if "matrix" in node:
        return np.reshape(node["matrix"], (4, 4)).T
    rotation = Rotation.from_quat(node.get("rotation", [0, 0, 0, 1]))
    matrix = np.eye(4)
    matrix[:3, :3] = rotation.as_matrix() * node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


class GltfPlayer:
    """An evaluator of the first animation in the GLB at `path`.

    The methods' `time` argument is in seconds, and None selects the rest pose.
    """

    def __init__(self, path):
        self.document, self.binary = read_glb(path)

    def read_buffer_view(self, index):
        view = self.document["bufferViews"][index]
        return self.binary[view["byteOffset"] : view["byteOffset"] + view["byteLength"]]

    def _read_components(self, view_index, component_type):
        return np.frombuffer(self.read_buffer_view(view_index), COMPONENT_DTYPES[component_type])

    def read_accessor(self, index):
        """Return the float64 values (N, C) of accessor `index`, which must span its whole buffer view."""
        accessor = self.document["accessors"][index]
        component_type = accessor["componentType"]
        component_count = COMPONENT_COUNTS[accessor["type"]]
        values = np.zeros((accessor["count"], component_count))
        if "bufferView" in accessor:
            values[:] = self._read_components(accessor["bufferView"], component_type).reshape(values.shape)
        if sparse := accessor.get("sparse"):
            rows = self._read_components(sparse["indices"]["bufferView"], sparse["indices"]["componentType"])
            sparse_values = self._read_components(sparse["values"]["bufferView"], component_type)
            values[rows] = sparse_values.reshape(-1, component_count)
        return values

    def _evaluate_sampler(self, sampler, time):
        """Interpolate `sampler` linearly at `time`. For CUBICSPLINE, this is exact only at the keyframes."""
        times = self.read_accessor(sampler["input"])[:, 0]
        keyframes = self.read_accessor(sampler["output"]).reshape(len(times), -1)
        if sampler.get("interpolation") == "CUBICSPLINE":
            _, keyframes, _ = np.split(keyframes, 3, 1)
        return [np.interp(time, times, component) for component in keyframes.T]

    def evaluate_nodes(self, time):
        """Return copies of the nodes with their animated properties at `time`."""
        nodes = [dict(node) for node in self.document["nodes"]]
        if time is None:
            return nodes
        animation = self.document["animations"][0]
        for channel in animation["channels"]:
            sampler = animation["samplers"][channel["sampler"]]
            target = channel["target"]
            nodes[target["node"]][target["path"]] = self._evaluate_sampler(sampler, time)
        return nodes

    def compute_world_matrices(self, time=None):
        """Return the world matrices (N, 4, 4) of the nodes at `time`."""
        nodes = self.evaluate_nodes(time)
        parents = {child: index for index, node in enumerate(nodes) for child in node.get("children", [])}

        def compute_world_matrix(index):
            local_matrix = compute_local_matrix(nodes[index])
            return compute_world_matrix(parents[index]) @ local_matrix if index in parents else local_matrix

        return np.array([compute_world_matrix(index) for index in range(len(nodes))])

    def _apply_morph_targets(self, node, name):
        mesh = self.document["meshes"][node["mesh"]]
        primitive = mesh["primitives"][0]
        targets = primitive.get("targets", [])
        weights = node.get("weights", mesh.get("weights", [0] * len(targets)))
        values = self.read_accessor(primitive["attributes"][name])
        for weight, target in zip(weights, targets, strict=True):
            values += weight * self.read_accessor(target[name])
        return values

    def _compute_skinning_matrices(self, node, world_matrices):
        attributes = self.document["meshes"][node["mesh"]]["primitives"][0]["attributes"]
        skin = self.document["skins"][node["skin"]]
        inverse_bind_matrices = self.read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4).mT
        joint_matrices = world_matrices[skin["joints"]] @ inverse_bind_matrices
        joint_indices = self.read_accessor(attributes["JOINTS_0"]).astype(int)
        weights = self.read_accessor(attributes["WEIGHTS_0"])
        return np.einsum("nk,nkij->nij", weights, joint_matrices[joint_indices])

    def evaluate_attribute(self, time=None, name="POSITION"):
        """Return the world-space attribute `name` (V, 3) at `time`, for each mesh's first primitive."""
        world_matrices = self.compute_world_matrices(time)
        value_arrays = []
        for node, matrices in zip(self.evaluate_nodes(time), world_matrices, strict=True):
            if "mesh" not in node:
                continue
            if "skin" in node:
                matrices = self._compute_skinning_matrices(node, world_matrices)
            values = self._apply_morph_targets(node, name)
            homogeneous_values = np.c_[values, np.full(len(values), name == "POSITION")]
            value_arrays.append((matrices @ homogeneous_values[..., None])[:, :3, 0])
        return np.vstack(value_arrays)


def build_animation(model, keyframes_by_target, interpolation):
    """Add the accessors of a 1-second animation to `model`, and return the animation's JSON object.

    `keyframes_by_target` maps (node index, target path) to two keyframes. All samplers use `interpolation`.
    """
    input_accessor = model.add_accessor([0, 1], min=[0], max=[1])
    samplers = []
    channels = []
    for (node_index, path), keyframes in keyframes_by_target.items():
        if interpolation == "CUBICSPLINE":
            keyframes = np.kron(keyframes, [[0], [1], [0]])  # zero in-tangents and out-tangents
        channels.append({"sampler": len(samplers), "target": {"node": node_index, "path": path}})
        output_accessor = model.add_accessor(keyframes)
        samplers.append({"input": input_accessor, "output": output_accessor, "interpolation": interpolation})
    return {"samplers": samplers, "channels": channels}


def build_rigged_arm(mesh, interpolation="LINEAR"):
    """Rig `mesh`, which spans x from 0 to 4, with an elbow at 2, a wrist at 3.5, and a ring on the wrist.

    Within one second the elbow rotates by 90 degrees about z, and the shoulder translates by 1 along y. The
    armature node is scaled and rotated, as is typical of exported files.
    """
    model = GltfBuilder()
    vertices = mesh.vertices
    x = vertices[:, 0]
    beyond_elbow = np.clip((x - 1.8) / 0.4, 0, 1)
    beyond_wrist = np.clip((x - 3.4) / 0.2, 0, 1)
    weights = np.c_[1 - beyond_elbow, beyond_elbow - beyond_wrist, beyond_wrist, np.zeros_like(x)]
    attributes = {
        "POSITION": model.add_accessor(vertices, min=vertices.min(0).tolist(), max=vertices.max(0).tolist()),
        "JOINTS_0": model.add_accessor([[0, 1, 2, 0]] * len(x), "u1"),
        "WEIGHTS_0": model.add_accessor(weights),
    }
    armature_rotation = Rotation.from_euler("x", -90, degrees=True)
    armature_quaternion = armature_rotation.as_quat().tolist()
    nodes = [
        {"mesh": 0, "skin": 0},
        {"name": "armature", "scale": [0.01] * 3, "rotation": armature_quaternion, "children": [2]},
        {"name": "shoulder", "children": [3]},
        {"name": "elbow", "translation": [200, 0, 0], "children": [4]},
        {"name": "wrist", "translation": [150, 0, 0], "children": [5]},
        {"name": "ring", "mesh": 1, "translation": [20, 0, 20], "scale": [10] * 3},
    ]
    inverse_bind_matrices = np.tile(np.eye(4), (3, 1, 1))
    inverse_bind_matrices[:, :3, :3] = 100 * armature_rotation.inv().as_matrix()
    inverse_bind_matrices[:, 0, 3] = [0, -200, -350]
    elbow_axis = armature_rotation.inv().apply([0, 0, 1])
    keyframes_by_target = {
        (3, "rotation"): Rotation.from_rotvec(np.outer([0, np.pi / 2], elbow_axis)).as_quat(),
        (3, "translation"): [[200, 0, 0]] * 2,
        (2, "translation"): [[0, 0, 0], [0, 0, 100]],
    }
    animation = build_animation(model, keyframes_by_target, interpolation)
    model.set_scene(
        [{"attributes": attributes, "indices": model.add_accessor(mesh.faces.ravel(), "<u4")}],
        nodes,
        scenes=[{"nodes": [0, 1]}],
        skins=[{"joints": [2, 3, 4], "inverseBindMatrices": model.add_accessor(inverse_bind_matrices.mT)}],
        animations=[animation],
    )
    ring_positions = model.add_accessor(np.eye(3), min=[0, 0, 0], max=[1, 1, 1])
    model.document["meshes"].append({"primitives": [{"attributes": {"POSITION": ring_positions}}]})
    return model
