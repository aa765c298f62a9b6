"""The rig, a skeleton with skin weights on the clusters: construction, skinning and handle binding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, diags_array

from iarap.geometry.arrays import (
    Array,
    compute_dot_products,
    compute_norms,
    find_mixed_labels,
    normalize_rows,
    segment_max,
    segment_mean,
)
from iarap.geometry.graphs import build_laplacian, factorize_matrix, label_components
from iarap.solvers.graph.clusters import SurfaceClusters
from iarap.solvers.graph.handle_points import HandlePoints
from iarap.solvers.graph.joints import MarkedJoints, merge_marked_joints, place_joints
from iarap.solvers.graph.settings import GraphSettings
from iarap.solvers.graph.skeleton import Anatomy, Skeleton, build_skeleton

DIRICHLET_PENALTY = 1e4
MIN_WEIGHT = 2e-3  # as a fraction of a cluster's largest skin weight
EDGE_CONDUCTANCE = 0.4  # of one edge between clusters, which approximates the cotangent Laplacian
MAX_SHARED_WEIGHT_DIFFERENCE = 0.6  # in the 1-norm, which is 2 for disjoint weights
MAX_ADJACENT_HOPS = 3  # between the bones of adjacent clusters; with more, two parts only touch
MIN_REGION_FRACTION = 0.2  # of the largest part of a handle's region; a smaller part is mislabeled


@dataclass(frozen=True, eq=False)
class Rig:
    """A skeleton of B bones, with skin weights on C surface clusters."""

    skeleton: Skeleton
    weights: csr_array  # (C, B) skin weights
    labels: Array  # (C,) the bone that each cluster belongs to
    tubularity: Array  # (C,) from 1 where the surface encloses its bone to 0 on a sheet far from it
    bone_names: Sequence[str] = ()  # of a rig from the input file

    @cached_property
    def is_on_joint(self) -> Array:
        """(C,) whether each cluster blends several bones and belongs to a limb bone or a marked bone."""
        is_blended = self.weights.multiply(self.weights).sum(1) < 0.7
        return is_blended & (self.skeleton.is_limb | self.skeleton.is_marked)[self.labels]


def refine_bone_labels(skeleton: Skeleton, points: Array, labels: Array) -> Array:
    """Correct the bone `labels` (N,) of `points` (N, 3) on limbs by the plane that bisects each joint.

    This is needed because the curve skeleton's nodes can be farther apart than the joints of a finger.
    """
    parents = skeleton.parents
    is_consecutive = (skeleton.tails[parents] == skeleton.heads).all(1) & (parents >= 0)
    is_consecutive &= skeleton.is_limb & is_consecutive[parents]
    children = np.full(skeleton.bone_count, -1)
    children[parents[is_consecutive]] = np.flatnonzero(is_consecutive)
    normals = normalize_rows(skeleton.axes + skeleton.axes[parents])
    for _ in range(2):
        following = children[labels]
        head_offsets = compute_dot_products(points - skeleton.heads[labels], normals[labels])
        tail_offsets = compute_dot_products(points - skeleton.heads[following], normals[following])
        is_before = is_consecutive[labels] & (head_offsets < 0)
        is_after = (following >= 0) & (tail_offsets > 0)
        labels = np.select(
            [is_before & ~is_after, is_after & ~is_before], [parents[labels], following], labels
        )
    return labels


def diffuse_skin_weights(
    clusters: SurfaceClusters, edges: Array, labels: Array, widths: Array, bone_count: int
) -> csr_array:
    """Smooth the indicator of each bone in `labels` by a screened Poisson solve (Baran and Popović 2007).

    Args:
        clusters: The surface.
        edges: (E, 2) adjacent clusters, including attachments.
        labels: (C,) the bone of each cluster.
        widths: (C,) the distance over which the weights blend.
        bone_count: B.

    Returns:
        (C, B) weights, whose rows sum to 1.
    """
    screening = clusters.areas / widths**2
    laplacian = build_laplacian(edges, clusters.cluster_count, np.full(len(edges), EDGE_CONDUCTANCE))
    indicators = np.zeros((clusters.cluster_count, bone_count), order="F")
    indicators[np.arange(clusters.cluster_count), labels] = screening
    weights = factorize_matrix(laplacian + diags_array(screening))(indicators)
    weights = (weights - MIN_WEIGHT * weights.max(1, keepdims=True)).clip(0)
    return csr_array(weights / weights.sum(1, keepdims=True))


def build_rig(
    clusters: SurfaceClusters,
    edges: Array,
    anatomy: Anatomy,
    cluster_nodes: Array,
    marks: MarkedJoints,
    settings: GraphSettings,
) -> Rig:
    """Build a skeleton on `anatomy`, and compute its skin weights on `clusters`.

    Args:
        clusters: The surface, which may be finer than the one that the anatomy was found on.
        edges: (E, 2) adjacent clusters, including attachments.
        anatomy: The curve skeleton and its limbs.
        cluster_nodes: (C,) the node of the curve skeleton that each cluster belongs to.
        marks: The user's joints.
        settings: The solver's settings.
    """
    joints = place_joints(anatomy.branches, anatomy.limbs, clusters.sizes.max(), settings)
    joints = merge_marked_joints(joints, anatomy.limbs, anatomy.paired_branches, marks, settings)
    skeleton, node_bones = build_skeleton(anatomy, joints, marks, settings)
    labels = refine_bone_labels(skeleton, clusters.centers, node_bones[cluster_nodes])
    radii = np.maximum(anatomy.curves.radii[cluster_nodes], clusters.sizes)
    weights = diffuse_skin_weights(clusters, edges, labels, settings.skin_blend * radii, skeleton.bone_count)
    distances = compute_norms(clusters.centers - anatomy.curves.positions[cluster_nodes])
    ratios = segment_mean(labels, distances / radii, clusters.areas, skeleton.bone_count)
    return Rig(skeleton, weights, labels, weights @ (1 / (1 + (ratios / settings.sheet_ratio) ** 6)))


def build_residual_extension(
    clusters: SurfaceClusters, edges: Array, point_clusters: Array, widths: Array
) -> Callable[[Array], Array]:
    """Return a function that extends vectors (N, 3) at handle points to all clusters (C, 3).

    The result takes their mean on each of `point_clusters` (N,), and decays over `widths` (C,) along `edges`.
    """
    penalties = np.where(np.bincount(point_clusters, minlength=clusters.cluster_count), DIRICHLET_PENALTY, 0)
    laplacian = build_laplacian(edges, clusters.cluster_count, np.full(len(edges), EDGE_CONDUCTANCE))
    solve = factorize_matrix(laplacian + diags_array(clusters.areas / widths**2 + penalties))
    return lambda vectors: solve(
        penalties[:, None] * segment_mean(point_clusters, vectors, count=clusters.cluster_count)
    )


def skin_points(transforms: Array, weights: csr_array, points: Array) -> tuple[Array, Array]:
    """Apply linear blend skinning.

    Args:
        transforms: (B, 4, 4) the bones' rigid motions.
        weights: (N, B) skin weights.
        points: (N, 3) rest positions.

    Returns:
        The blended rotation matrices (N, 3, 3), and the positions (N, 3).
    """
    blends = (weights @ transforms[:, :3].reshape(-1, 12)).reshape(-1, 3, 4)
    return blends[..., :3], np.einsum("nij,nj->ni", blends[..., :3], points) + blends[..., 3]


def _find_mislabeled_clusters(
    rig: Rig, clusters: SurfaceClusters, edges: Array, cluster_handles: Array
) -> Array:
    """Return a mask (C,) of the small parts of a handle's region that are bound to a distant bone.

    The regions of `cluster_handles` (C,) are split at the `edges` whose bones are more than
    `MAX_ADJACENT_HOPS` apart. A part is small below `MIN_REGION_FRACTION` of the largest part's area. Pinning
    it would move an unrelated bone, such as that of a belt in contact with a fingertip.
    """
    first, second = cluster_handles[edges.T]
    edges = edges[(first == second) & (first >= 0)]
    regions = label_components(edges, clusters.cluster_count)
    hop_counts = rig.skeleton.hop_counts[*rig.labels[edges.T]]
    parts = label_components(edges[hop_counts <= MAX_ADJACENT_HOPS], clusters.cluster_count)
    part_areas = np.bincount(parts, clusters.areas)[parts]
    return part_areas < MIN_REGION_FRACTION * segment_max(regions, part_areas)[regions]


def _assign_bones(rig: Rig, points: HandlePoints) -> Array:
    """Return the bone (N,) of `rig` that each of `points` constrains.

    A handle that spans a fork, as at the pelvis, constrains the fork instead of the first bone of each limb.
    """
    skeleton = rig.skeleton
    bones = rig.labels[points.clusters]
    is_first = skeleton.is_limb & (skeleton.branches != skeleton.branches[skeleton.parents])
    forks = np.where(is_first, skeleton.parents, np.arange(skeleton.bone_count))[bones]
    groups = points.handle_indices * skeleton.bone_count + forks
    is_spanning = find_mixed_labels(groups, bones)
    return np.where(is_spanning[groups], forks, bones)


def select_pins(
    rig: Rig, clusters: SurfaceClusters, attachments: Array, points: HandlePoints
) -> tuple[Array, Array]:
    """Return the indices (P,) of the `points` that constrain the skeleton of `rig`, and their bones (P,).

    A bone is skipped if the same handle covers twice as large a fraction of an adjacent bone. The forearm
    thus remains unconstrained when a handle on the hand overlaps its end.
    """
    skeleton = rig.skeleton
    handles, constrained_clusters = np.unique(np.c_[points.handle_indices, points.clusters], axis=0).T
    coverage = np.zeros((handles.max() + 1, skeleton.bone_count))
    np.add.at(coverage, (handles, rig.labels[constrained_clusters]), clusters.areas[constrained_clusters])
    coverage /= np.bincount(rig.labels, clusters.areas, skeleton.bone_count) + 1e-30
    parents = np.where(skeleton.parents < 0, np.arange(skeleton.bone_count), skeleton.parents)
    adjacent = np.maximum(coverage[:, parents], segment_max(parents, coverage.T, skeleton.bone_count).T)
    is_covered = (coverage >= adjacent / 2)[points.handle_indices, rig.labels[points.clusters]]
    edges = np.vstack([clusters.edges, attachments])
    is_mislabeled = _find_mislabeled_clusters(
        rig, clusters, edges, points.label_clusters(clusters.cluster_count)
    )
    indices = np.flatnonzero(is_covered & ~is_mislabeled[points.clusters])
    return indices, _assign_bones(rig, points)[indices]


def select_shared_attachments(rig: Rig, attachments: Array, cluster_handles: Array) -> Array:
    """Return a mask (E,) of the `attachments` (E, 2) across which the deformation graph may share nodes.

    Shared nodes move a garment exactly with the body. They must not span two parts that can move apart: those
    with different skin weights, or with different handles in `cluster_handles` (C,).
    """
    first, second = attachments.T
    differences = abs(rig.weights[first] - rig.weights[second]).sum(1)
    return (differences < MAX_SHARED_WEIGHT_DIFFERENCE) & (cluster_handles[first] == cluster_handles[second])
