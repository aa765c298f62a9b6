"""Encoding a vertex animation in a glTF asset, as morph targets with animated weights.

The displacement of each vertex follows a Bézier curve that starts at zero, over a time from 0 to 1. The morph
targets are the other control points and their weights are the Bernstein polynomials. The last target is
therefore the final pose, and the weights stay within [0, 1], as some tools require.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from iarap.formats.attributes import JacobianFunction, transform_vectors
from iarap.formats.gltf.asset import (
    COMPONENT_TYPE_FLOAT,
    COMPONENT_TYPE_UNSIGNED_INT,
    GltfAsset,
    compute_accessor_bounds,
)
from iarap.formats.gltf.pose import (
    BASE_TARGET_INDEX,
    AttributeValues,
    copy_with_unique_meshes,
    deform_attributes,
    read_deformable_attributes,
)
from iarap.formats.gltf.scene import GltfScene, PrimitiveGroup
from iarap.formats.gltf.validation import ANY, NUMBER, JsonObject, Reference, Schema, validate_document
from iarap.formats.output_writer import OutputWriter
from iarap.geometry.arrays import Array, compute_norms, subsample_rows
from iarap.geometry.bounds import compute_bbox_diagonal

FRAMES_PER_SECOND = 24
MIN_KEYFRAME_COUNT = 120  # Viewers interpolate the weights linearly between keyframes.
MAX_BEZIER_DEGREE = 10
MAX_DEGREE_FIT_VERTICES = 20_000  # sample size for choosing the degree
BEZIER_FIT_TOLERANCE = 2.5e-4  # relative to the bounding box diagonal
MIN_RELATIVE_DISPLACEMENT = 1e-4  # relative to the bounding box diagonal; a smaller one counts as no motion
MIN_DIRECTION_CHANGE = 0.01  # of a unit normal or tangent; a smaller one counts as no motion
MAX_SPARSE_FRACTION = 0.7  # If a smaller fraction of the vertices moves, the targets are sparse.

_MESH_WEIGHTS_SCHEMA: Schema = {
    "weights?": [NUMBER],
    "extras?": lambda extras, document: {"targetNames?": [ANY]} if isinstance(extras, dict) else ANY,
}
_MESH_NODE_SCHEMA: Schema = {"weights?": [NUMBER], "mesh": Reference("meshes", _MESH_WEIGHTS_SCHEMA)}
_MORPH_WEIGHTS_SCHEMA: Schema = {
    "nodes": [lambda node, document: _MESH_NODE_SCHEMA if "mesh" in node else ANY]
}


class AnimationClip(NamedTuple):
    """A deformation as a function of a time from 0 to 1.

    Attributes:
        compute_vertices: Returns the vertex positions (V, 3) at a time.
        get_jacobian_function: Returns the Jacobian function of the deformation at a time.
        frame_count: The duration in frames, at least 2.
    """

    compute_vertices: Callable[[float], np.ndarray]
    get_jacobian_function: Callable[[float], JacobianFunction]
    frame_count: int


def compute_bernstein_basis(degree: int, times: Array) -> Array:
    """Return the Bernstein polynomials (T, `degree`) of orders 1 to `degree` at `times` (T,)."""
    orders = np.arange(1, degree + 1)
    binomials = [math.comb(degree, order) for order in orders]
    times = times[:, None]
    return binomials * times**orders * (1 - times) ** (degree - orders)


def compute_chebyshev_nodes(degree: int) -> Array:
    """Return the Chebyshev-Lobatto nodes (`degree`,) in (0, 1], at which a curve is interpolated."""
    return (1 - np.cos(np.linspace(0, np.pi, degree + 1)[1:])) / 2


def fit_control_points(times: Array, values: Array, degree: int) -> Array:
    """Return the least-squares control points (`degree`, ...) for `values` (T, ...) at `times` (T,)."""
    pseudoinverse = np.linalg.pinv(compute_bernstein_basis(degree, times))
    return np.tensordot(pseudoinverse.astype(values.dtype), values, 1)


def find_min_degree(times: Array, displacements: Array, tolerance: float) -> int:
    """Return the lowest degree that fits `displacements` (T, N, 3) at `times` (T,) within `tolerance`.

    The result is at most T - 2.
    """
    max_degree = len(times) - 2
    for degree in range(1, max_degree):
        control_points = fit_control_points(times, displacements, degree)
        fitted = np.tensordot(compute_bernstein_basis(degree, times), control_points, 1)
        if compute_norms(fitted - displacements).max() <= tolerance:
            return degree
    return max_degree


def _select_degree(clip: AnimationClip, rest: np.ndarray, diagonal: float) -> int:
    """Return the Bézier degree that fits `clip`, estimated on a sample of the vertices `rest` (V, 3)."""
    times = compute_chebyshev_nodes(MAX_BEZIER_DEGREE + 2)
    displacements = [
        subsample_rows(clip.compute_vertices(time) - rest, MAX_DEGREE_FIT_VERTICES).copy()
        for time in times.tolist()
    ]
    return find_min_degree(times, np.stack(displacements), BEZIER_FIT_TOLERANCE * diagonal)


def _read_base_attributes(scene: GltfScene, group: PrimitiveGroup) -> AttributeValues:
    attributes = read_deformable_attributes(scene, group)
    return {key: values for key, values in attributes.items() if key.target_index == BASE_TARGET_INDEX}


def _sample_offsets(
    scene: GltfScene, source_indices: np.ndarray, clip: AnimationClip, times: np.ndarray
) -> list[dict[str, np.ndarray]]:
    """Return the local offsets (T, N, 3) of `clip` at `times` (T,), by primitive group and attribute name."""
    rest = clip.compute_vertices(0)
    groups = scene.primitive_groups
    group_attributes = [_read_base_attributes(scene, group) for group in groups]
    group_offsets = [
        {key.name: np.empty((len(times), group.vertex_count, 3), "<f4") for key in attributes}
        for group, attributes in zip(groups, group_attributes, strict=True)
    ]
    for time_index, time in enumerate(times.tolist()):
        posed = clip.compute_vertices(time)
        jacobians = clip.get_jacobian_function(time)
        for group, attributes, offsets in zip(groups, group_attributes, group_offsets, strict=True):
            rows = source_indices[group.vertex_slice]
            transforms = scene.compute_vertex_transforms(group)
            deformed, _ = deform_attributes(
                attributes, transforms, transforms, rest[rows], posed[rows], jacobians
            )
            del transforms  # (N, 3, 4) for a skinned mesh
            for key, values in deformed.items():
                offsets[key.name][time_index] = (values - attributes[key])[:, :3]
    return group_offsets


def _find_moving_vertices(
    scene: GltfScene, group: PrimitiveGroup, offsets: dict[str, np.ndarray], diagonal: float
) -> np.ndarray:
    """Return the indices of the vertices of `group` whose `offsets` exceed a threshold.

    The threshold is `MIN_RELATIVE_DISPLACEMENT * diagonal` for positions, and `MIN_DIRECTION_CHANGE` for
    directions. The vertex with the largest displacement is always included.
    """
    matrices = scene.compute_vertex_transforms(group)[..., :3]
    max_distances = compute_norms(transform_vectors(matrices, offsets["POSITION"])).max(0)
    is_moving = max_distances > MIN_RELATIVE_DISPLACEMENT * diagonal
    is_moving[max_distances.argmax()] = True
    for name in offsets.keys() - {"POSITION"}:
        is_moving |= compute_norms(offsets[name]).max(0) > MIN_DIRECTION_CHANGE
    return np.flatnonzero(is_moving)


def _add_sparse_accessor(asset: GltfAsset, values: np.ndarray, indices: np.ndarray, indices_view: int) -> int:
    """Add an accessor that stores only the rows `indices` of `values` (N, 3), and return its index.

    `indices_view` is the buffer view that contains `indices` as uint32.
    """
    stored_values = values[indices]
    sparse = {
        "count": len(indices),
        "indices": {"bufferView": indices_view, "componentType": COMPONENT_TYPE_UNSIGNED_INT},
        "values": {"bufferView": asset.add_buffer_view(stored_values.tobytes())},
    }
    accessor = {"componentType": COMPONENT_TYPE_FLOAT, "count": len(values), "type": "VEC3", "sparse": sparse}
    bounds = compute_accessor_bounds(np.vstack([stored_values, np.zeros(3, "<f4")]))
    return asset.add_item("accessors", accessor | bounds)


def _add_morph_targets(
    asset: GltfAsset, group: PrimitiveGroup, control_points: dict[str, np.ndarray], moving_indices: np.ndarray
) -> None:
    """Append one morph target to the primitives of `group` for each of the `control_points` (K, N, 3).

    If `moving_indices` contains less than `MAX_SPARSE_FRACTION` of the vertices, the accessors are sparse.
    """
    indices_view = None
    if len(moving_indices) < MAX_SPARSE_FRACTION * group.vertex_count:
        indices_view = asset.add_buffer_view(moving_indices.astype("<u4").tobytes())
    targets = []
    for target_index in range(len(control_points["POSITION"])):
        target = {}
        for name, values in control_points.items():
            if indices_view is None:
                target[name] = asset.add_accessor(values[target_index], set_bounds=True)
            else:
                target[name] = _add_sparse_accessor(asset, values[target_index], moving_indices, indices_view)
        targets.append(target)
    for primitive in group.get_primitives(asset):
        primitive["targets"] = [*primitive.get("targets", []), *targets]


def _extend_morph_weights(asset: GltfAsset, node_index: int, degree: int) -> list[float]:
    """Add default weights and names for the last `degree` morph targets of the mesh of node `node_index`.

    Returns:
        The weights of the morph targets that the input already had.
    """
    node = asset.get_item("nodes", node_index)
    mesh = asset.get_item("meshes", node["mesh"])
    existing_count = max(len(primitive.get("targets", [])) for primitive in mesh["primitives"]) - degree
    existing_weights = node.pop("weights", mesh.get("weights", [0.0] * existing_count))
    mesh["weights"] = existing_weights + [0.0] * degree
    extras = mesh.setdefault("extras", {})
    if isinstance(extras, dict):
        existing_names = extras.get("targetNames", [f"target {index}" for index in range(existing_count)])
        intermediate_names = [f"on the way {order}" for order in range(1, degree)]
        extras["targetNames"] = [*existing_names, *intermediate_names, "pose"]
    return existing_weights


def _make_node_animatable(asset: GltfAsset, node_index: int) -> int:
    """Return `node_index` if that node has no `matrix`, and otherwise the index of a new child node.

    glTF forbids animating a node that has a `matrix`, so its mesh and skin are moved to the child.
    """
    node = asset.get_item("nodes", node_index)
    if "matrix" not in node:
        return node_index
    child: JsonObject = {name: node.pop(name) for name in ("mesh", "skin") if name in node}
    child_index = asset.add_item("nodes", child)
    node.setdefault("children", []).append(child_index)
    return child_index


def _add_weight_animation(asset: GltfAsset, mesh_nodes: list[int], degree: int, frame_count: int) -> None:
    """Add an animation of `frame_count` frames for the last `degree` morph weights of `mesh_nodes`."""
    interval_count = frame_count - 1
    keyframes_per_interval = math.ceil(MIN_KEYFRAME_COUNT / interval_count)
    times = np.linspace(0, 1, 1 + interval_count * keyframes_per_interval)
    seconds = (times[:, None] * interval_count / FRAMES_PER_SECOND).astype("<f4")
    input_accessor = asset.add_accessor(seconds, set_buffer_target=False, set_bounds=True)

    # The existing targets keep constant weights, so nodes with equal weights use the same sampler.
    sampler_indices: dict[tuple[float, ...], int] = {}
    channels = []
    for node_index in mesh_nodes:
        existing_weights = tuple(_extend_morph_weights(asset, node_index, degree))
        sampler_index = sampler_indices.setdefault(existing_weights, len(sampler_indices))
        target = {"node": _make_node_animatable(asset, node_index), "path": "weights"}
        channels.append({"sampler": sampler_index, "target": target})

    samplers: list[JsonObject] = []
    basis = compute_bernstein_basis(degree, times)
    for existing_weights in sampler_indices:
        weights = np.c_[np.tile(existing_weights, (len(times), 1)), basis]
        output_accessor = asset.add_accessor(weights.reshape(-1, 1).astype("<f4"), set_buffer_target=False)
        samplers.append({"input": input_accessor, "output": output_accessor})
    asset.add_item("animations", {"name": "pose", "samplers": samplers, "channels": channels})


def build_animated_asset(
    scene: GltfScene, source_indices: np.ndarray, clip: AnimationClip, writer: OutputWriter
) -> GltfAsset:
    """Return a copy of `scene.asset` with `clip` as its only animation.

    Args:
        scene: The shape at rest.
        source_indices: For each vertex of `scene`, the index (N,) of the corresponding vertex of `clip`.
        clip: The vertex animation to encode.
        writer: The output, which receives a note if the input's animations are removed.
    """
    validate_document(scene.asset.document, _MORPH_WEIGHTS_SCHEMA)
    asset = copy_with_unique_meshes(scene)
    if asset.document.pop("animations", None):
        writer.record_data_loss("the input's animations")
    rest = clip.compute_vertices(0)
    diagonal = compute_bbox_diagonal(rest)
    degree = _select_degree(clip, rest, diagonal)
    times = compute_chebyshev_nodes(degree)
    group_offsets = _sample_offsets(scene, source_indices, clip, times)
    for group, offsets in zip(scene.primitive_groups, group_offsets, strict=True):
        control_points = {name: fit_control_points(times, values, degree) for name, values in offsets.items()}
        moving_indices = _find_moving_vertices(scene, group, offsets, diagonal)
        _add_morph_targets(asset, group, control_points, moving_indices)
    _add_weight_animation(asset, scene.list_mesh_nodes(), degree, clip.frame_count)
    return asset
