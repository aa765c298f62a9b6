"""Conversion of the input file's skeleton and skin weights to a rig."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, segment_mean
from iarap.geometry.mesh.core import Armature, Mesh
from iarap.geometry.mesh.queries import compute_barycentric_coordinates
from iarap.solvers.graph.clusters import SurfaceClusters
from iarap.solvers.graph.curve_skeleton import CurveSkeleton
from iarap.solvers.graph.joints import Joint, JointRole, MarkedJoints, infer_joint_role
from iarap.solvers.graph.limbs import Branch, Limb
from iarap.solvers.graph.proxy import CanonicalFrame
from iarap.solvers.graph.rig import Rig
from iarap.solvers.graph.settings import GraphSettings
from iarap.solvers.graph.skeleton import analyze_anatomy, build_skeleton

MIN_SKINNED_FRACTION = 0.5  # of the area; a file with less gets a computed rig
PAIR_TOLERANCE_FACTOR = 0.2  # the limbs of an authored skeleton match closely


def _sample_skin_weights(
    armature: Armature, mesh: Mesh, clusters: SurfaceClusters, frame: CanonicalFrame
) -> csr_array:
    """Return `armature.weights` interpolated at `clusters.centers`, as a sparse matrix (C, B)."""
    corners = mesh.faces[clusters.fine.find_vertex_faces()[clusters.center_vertices]]
    coordinates = compute_barycentric_coordinates(
        clusters.centers, frame.canonicalize_points(mesh.vertices[corners])
    )
    rows = np.arange(clusters.cluster_count).repeat(3)
    interpolation = csr_array(
        (coordinates.ravel(), (rows, corners.ravel())), (clusters.cluster_count, len(mesh.vertices))
    )
    return csr_array(interpolation @ armature.weights)


def _find_parent_bones(armature: Armature, bones: Array, labels: Array, edges: Array) -> Array:
    """Return the parent index of each of `bones`: its nearest ancestor in `bones`.

    Rigs often parent the feet to an unskinned control bone. A subtree without an ancestor in `bones` is
    parented to the bone that shares the most `edges` (E, 2) with its root's clusters. `labels` (C,) are
    indices into `bones`.
    """
    nearest = np.full(len(armature.parents) + 1, -1)  # at or above each bone
    for bone, parent in enumerate(armature.parents):
        nearest[bone] = np.searchsorted(bones, bone) if bone in bones else nearest[parent]
    parents = nearest[armature.parents[bones]]
    roots = np.arange(len(bones))
    for index, parent in enumerate(parents):
        roots[index] = index if parent < 0 else roots[parent]
    pairs = labels[np.vstack([edges, edges[:, ::-1]])]
    for root in sorted(np.flatnonzero(parents < 0), key=lambda root: (roots[labels] == root).sum()):
        neighbors = pairs[(pairs[:, 0] == root) & (roots[pairs[:, 1]] != root), 1]
        sizes = np.bincount(roots[labels], minlength=len(bones))
        neighbors = neighbors[sizes[roots[neighbors]] >= sizes[root]]
        if len(neighbors):
            parents[root] = np.bincount(neighbors).argmax()
            roots[roots == root] = roots[parents[root]]
    return parents


def _build_curve_skeleton(
    heads: Array, parents: Array, clusters: SurfaceClusters, labels: Array
) -> tuple[CurveSkeleton, Array]:
    """Return a curve skeleton of the bones with `heads` and `parents`, and the node (B,) of each bone.

    A tip node is added beyond each leaf bone.
    """
    count = len(heads)
    has_parent = parents >= 0
    leaves = np.setdiff1d(np.arange(count), parents)
    tails = heads.copy()
    if has_parent.any():
        tails = segment_mean(parents[has_parent], heads[has_parent], count=count)
    centroids = segment_mean(
        np.append(labels, np.arange(count)),
        np.vstack([clusters.centers, heads]),
        np.append(clusters.areas, np.full(count, 1e-12)),
    )
    tails[leaves] = 2 * centroids[leaves] - heads[leaves]

    axes = (tails - heads)[labels]
    offsets = clusters.centers - heads[labels]
    fractions = (compute_dot_products(offsets, axes) / (compute_dot_products(axes, axes) + 1e-12)).clip(0, 1)
    radii = segment_mean(labels, compute_norms(offsets - fractions[:, None] * axes), clusters.areas, count)
    radii = np.maximum(radii, clusters.sizes.max() / 2)
    node_labels = np.append(labels, np.arange(count))  # so that reordering also tracks the bones
    curves = CurveSkeleton(
        np.vstack([heads, tails[leaves]]),
        np.append(radii, radii[leaves] / 2),
        np.append(parents, leaves),
        node_labels,
    )
    curves = curves.change_roots(np.flatnonzero(~has_parent))
    return curves._replace(cluster_nodes=curves.cluster_nodes[:-count]), curves.cluster_nodes[-count:]


def _assign_joint_roles(
    branch: Branch, limb: Limb | None, arc_lengths: Array, settings: GraphSettings
) -> list[JointRole]:
    """Return the roles of the joints at `arc_lengths` on `branch`.

    The hinge of `limb` is the joint that maximizes the product of its two bone lengths.
    """
    roles = [infer_joint_role(branch, limb, arc_length, settings) for arc_length in arc_lengths]
    if limb and len(roles) > 1:
        bone_lengths = np.diff(arc_lengths, append=branch.length)
        hinge = 1 + int((bone_lengths[:-1] * bone_lengths[1:]).argmax())
        roles[:hinge] = [role if role is JointRole.GIRDLE else JointRole.ROOT for role in roles[:hinge]]
        roles[hinge - 1] = JointRole.ROOT
        roles[hinge] = JointRole.HINGE
    return roles


def import_rig(
    armature: Armature,
    mesh: Mesh,
    clusters: SurfaceClusters,
    edges: Array,
    frame: CanonicalFrame,
    marks: MarkedJoints,
    settings: GraphSettings,
) -> Rig | None:
    """Build a rig from `armature`, or return None if it skins under 2 bones or `MIN_SKINNED_FRACTION`.

    Args:
        armature: The file's skeleton.
        mesh: The input mesh, which `armature.weights` refer to.
        clusters: The surface.
        edges: (E, 2) adjacent clusters, including attachments.
        frame: The canonical frame.
        marks: The user's joints. Each replaces the position and the direction of the nearest file joint.
        settings: The solver's settings.
    """
    weights = _sample_skin_weights(armature, mesh, clusters, frame)
    is_skinned = weights.sum(1) > 0.5
    bones = np.flatnonzero(weights.max(0).toarray() > 0.1)
    if len(bones) < 2 or np.average(is_skinned, weights=clusters.areas) < MIN_SKINNED_FRACTION:
        return None
    weights = weights[:, bones]
    skinned = np.flatnonzero(is_skinned & (weights.sum(1) > 0))
    weights = weights[skinned[KDTree(clusters.centers[skinned]).query(clusters.centers)[1]]]
    weights = csr_array(diags_array(1 / weights.sum(1)) @ weights)
    labels = weights.argmax(1)

    heads = frame.canonicalize_points(armature.heads[bones])
    bends = np.zeros_like(heads)
    nearest = KDTree(heads).query(marks.positions)[1]
    heads[nearest] = marks.positions
    bends[nearest] = marks.bend_directions
    curves, nodes = _build_curve_skeleton(
        heads, _find_parent_bones(armature, bones, labels, edges), clusters, labels
    )
    strict = replace(settings, pair_tolerance=PAIR_TOLERANCE_FACTOR * settings.pair_tolerance)
    anatomy = analyze_anatomy(curves, clusters.areas, clusters.sizes.max(), strict)

    node_marks = dict(zip(nodes.tolist(), range(len(nodes)), strict=True))
    joints = []
    for branch in anatomy.branches:
        ranks = [rank for rank, node in enumerate(branch.nodes) if rank and node in node_marks]
        roles = _assign_joint_roles(branch, anatomy.limbs.get(branch), branch.arc_lengths[ranks], settings)
        for rank, role in zip(ranks, roles, strict=True):
            mark_index = node_marks[branch.nodes[rank]]
            joints.append(Joint(branch, branch.arc_lengths[rank], branch.positions[rank], role, mark_index))
    skeleton, node_bones = build_skeleton(anatomy, joints, MarkedJoints(heads, bends), settings)
    order = node_bones[nodes].argsort()
    names = [armature.names[bone] for bone in bones[order]]
    return Rig(skeleton, weights[:, order], node_bones[nodes][labels], np.ones(clusters.cluster_count), names)
