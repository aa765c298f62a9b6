"""Queries on the rig of a solved pose, for the defect report and the preview image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import dijkstra

from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.bounds import compute_bbox_diagonal
from iarap.geometry.graphs import build_adjacency_matrix, compute_edge_lengths, label_components
from iarap.solvers.graph.kinematics import compute_bone_transforms
from iarap.solvers.graph.precomputation import Precomputation

SEPARATION_DISTANCE = 0.02  # of the diagonal
FRAGMENT_AREA = 0.003  # of the surface; a hand has several times as much
CREASE_RADIUS = 3.5  # in radii of the joint
CREASE_ANGLE = 0.2  # radians
CREASE_HOPS = 3  # the largest number of joints between a crease and the parent bone
FUSION_RADIUS = 3.0  # in clusters
FUSION_DISTANCE = 3.5  # in radii: how far from a contact the skeleton must join its two parts
TEAR_STRETCH = 2.0  # of the edges between clusters
LOOP_RATIO = 2.5  # of the detour around a loop to the size of its tear
MAX_RIM_CLUSTERS = 256


class Separation(NamedTuple):
    """Two attached components that are separated in the pose. Positions are in input coordinates."""

    rest_position: Array  # (3,)
    posed_position: Array  # (3,)
    distance: float
    part_names: tuple[str, str]


@dataclass(frozen=True, eq=False)
class Articulation:
    """A posed rig. Its methods take indices of input vertices, and return input coordinates."""

    data: Precomputation
    pose: Array  # (B, 6)
    posed_centers: Array  # (C, 3) of the clusters, in canonical coordinates
    handle_names: Sequence[str]

    def compute_bone_segments(self) -> tuple[Array, Array]:
        """Return the bones and their links to their parents as segments (N, 2, 3), at rest and posed."""
        skeleton = self.data.rig.skeleton
        children, parents = skeleton.edges.T
        bones = np.append(np.arange(skeleton.bone_count), parents)
        rest = np.stack([skeleton.heads[bones], np.vstack([skeleton.tails, skeleton.heads[children]])], 1)
        transforms = compute_bone_transforms(skeleton, self.pose)[bones]
        posed = rest @ transforms[:, :3, :3].mT + transforms[:, None, :3, 3]
        return self.data.frame.decanonicalize_points(rest), self.data.frame.decanonicalize_points(posed)

    def _describe_bone(self, bone: int) -> str:
        rig = self.data.rig
        if rig.bone_names:
            return f"bone {rig.bone_names[bone]!r}"
        pins = self.data.kinematics.pins
        branches = rig.skeleton.branches
        handles = np.unique(pins.handle_indices[branches[pins.bones] == branches[bone]])
        kind = "limb" if rig.skeleton.is_limb[bone] else "part"
        if len(handles) == 1:
            return f"the {kind} with handle {self.handle_names[handles[0]]!r}"
        return "a limb" if rig.skeleton.is_limb[bone] else "the body"

    def describe_part(self, vertex: int) -> str:
        """Return a name for the part that the input `vertex` belongs to."""
        cluster = self.data.vertex_clusters[vertex]
        return "the background" if cluster < 0 else self._describe_bone(self.data.rig.labels[cluster])

    def find_creases(self, first: Array, second: Array) -> Array:
        """Return a mask (N,) of the vertex pairs `first` (N,), `second` (N,) in a rotated joint's crease.

        Both vertices must be within `CREASE_RADIUS` and `CREASE_HOPS` of a joint that rotates by more than
        `CREASE_ANGLE`.
        """
        data = self.data
        skeleton = data.rig.skeleton
        joints = np.flatnonzero((compute_norms(self.pose[:, :3]) > CREASE_ANGLE) & (skeleton.parents >= 0))
        is_near = np.ones((len(first), len(joints)), bool)
        for clusters in (data.vertex_clusters[first], data.vertex_clusters[second]):
            distances = compute_norms(data.clusters.centers[clusters, None] - skeleton.heads[joints])
            is_near &= (distances < CREASE_RADIUS * skeleton.radii[joints]) & (clusters >= 0)[:, None]
            hop_counts = skeleton.hop_counts[data.rig.labels[clusters]][:, skeleton.parents[joints]]
            is_near &= hop_counts <= CREASE_HOPS
        return is_near.any(1)

    def _find_adjacent_limbs(self, cluster: int) -> Array | None:
        """Return two bones (2,) adjacent on the surface at `cluster` but not in the skeleton, or None.

        The skeleton path between them must pass a limb joint at least `FUSION_DISTANCE` from `cluster`.
        """
        data = self.data
        clusters = data.clusters
        skeleton = data.rig.skeleton
        graph = build_adjacency_matrix(clusters.edges, clusters.cluster_count)
        is_near = dijkstra(graph, indices=cluster, unweighted=True, limit=FUSION_RADIUS) < np.inf
        bones = np.unique(data.rig.labels[is_near])
        # A detour leaves the contact along one part and returns along the other, via their common ancestor.
        distances = compute_norms(skeleton.heads - clusters.centers[cluster]) / skeleton.radii
        hops = skeleton.hop_counts
        is_on_path = hops[bones][:, None] + hops[bones] == hops[np.ix_(bones, bones)][..., None]
        is_on_path &= np.isfinite(hops[bones])[:, None] & skeleton.is_limb
        is_on_path &= (skeleton.branches[bones, None] != skeleton.branches[bones])[..., None]
        detours = (is_on_path * distances).max(2)
        if detours.max() < FUSION_DISTANCE:
            return None
        return bones[list(np.unravel_index(detours.argmax(), detours.shape))]

    def _find_loop_ends(self, cluster: int) -> Array | None:
        """Return the bones (2,) on both sides of a tear at `cluster` that cuts a surface loop, or None.

        The geodesic path between the sides must be at least `LOOP_RATIO` times the tear's diagonal. This
        detects a hand fused to a hip, wherever the skeleton cuts that loop.
        """
        clusters = self.data.clusters
        edges = clusters.edges
        rest_lengths = compute_edge_lengths(clusters.centers, edges) + 1e-9
        is_torn = compute_edge_lengths(self.posed_centers, edges) > TEAR_STRETCH * rest_lengths
        regions = label_components(edges[is_torn], clusters.cluster_count)
        is_in_tear = regions[edges] == regions[cluster]
        rim = np.unique(edges[is_in_tear[:, ::-1] & ~is_in_tear])[:MAX_RIM_CLUSTERS]
        is_outside = ~is_in_tear.any(1)
        graph = build_adjacency_matrix(edges[is_outside], clusters.cluster_count, rest_lengths[is_outside])
        detours = np.nan_to_num(dijkstra(graph, indices=rim)[:, rim], posinf=0)
        if not len(rim) or detours.max() < LOOP_RATIO * compute_bbox_diagonal(clusters.centers[rim]):
            return None
        return self.data.rig.labels[rim[list(np.unravel_index(detours.argmax(), detours.shape))]]

    def find_fused_parts(self, vertex: int) -> tuple[str, str] | None:
        """Return the names of two distinct parts whose surfaces are fused at the torn `vertex`, or None."""
        cluster = self.data.vertex_clusters[vertex]
        for find_bones in (self._find_adjacent_limbs, self._find_loop_ends):
            if cluster >= 0 and (bones := find_bones(cluster)) is not None:
                return self._describe_bone(bones[0]), self._describe_bone(bones[1])
        return None

    def find_separation(self) -> Separation | None:
        """Return the largest separation that disconnects attached components, or None.

        An attachment counts as broken if it lengthens by at least `SEPARATION_DISTANCE`.
        """
        data = self.data
        clusters = data.clusters
        pairs = data.attachments
        separations = compute_edge_lengths(self.posed_centers, pairs) - compute_edge_lengths(
            clusters.centers, pairs
        )
        groups = label_components(
            np.vstack([clusters.edges, pairs[separations < SEPARATION_DISTANCE]]), clusters.cluster_count
        )
        # A small fragment that has a handle was separated on purpose.
        is_handled_fragment = np.bincount(groups, clusters.areas) < FRAGMENT_AREA * clusters.areas.sum()
        is_handled_fragment &= np.isin(np.arange(len(is_handled_fragment)), groups[data.points.clusters])
        is_broken = groups[pairs[:, 0]] != groups[pairs[:, 1]]
        broken = np.flatnonzero(is_broken & ~is_handled_fragment[groups[pairs]].any(1))
        if not len(broken):
            return None
        index = broken[separations[broken].argmax()]
        first, second = data.rig.labels[pairs[index]]
        return Separation(
            data.frame.decanonicalize_points(clusters.centers[pairs[index]].mean(0)),
            data.frame.decanonicalize_points(self.posed_centers[pairs[index]].mean(0)),
            float(separations[index] * data.frame.scale),
            (self._describe_bone(first), self._describe_bone(second)),
        )
