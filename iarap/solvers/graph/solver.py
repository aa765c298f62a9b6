"""The solve of one pose: inverse kinematics, skinning, then L-BFGS on the surface energy."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from iarap.geometry.arrays import (
    Array,
    compute_norms,
    find_mixed_labels,
    segment_max,
    segment_mean,
    segment_sum,
)
from iarap.geometry.graphs import compute_edge_lengths
from iarap.solvers.graph.clusters import SurfaceClusters
from iarap.solvers.graph.energy import PointTerm, SurfaceEnergy
from iarap.solvers.graph.kinematics import compute_bone_transforms
from iarap.solvers.graph.precomputation import MAX_SURFACE_STIFFNESS, Precomputation
from iarap.solvers.graph.rig import Rig, skin_points
from iarap.solvers.graph.settings import GraphSettings
from iarap.solvers.lbfgs import minimize_lbfgs

if TYPE_CHECKING:
    from iarap.handles.constraints import Constraint


# The confidence in the skinned pose
RESIDUAL_FACTOR = 15.0  # on the residual of a bone's pins, which counts as a translation of its joint
REST_MOTION = 0.03  # of the largest motion; a cluster that moves less is at rest
MARKED_ANGLE_FACTOR = 4.0  # on the rotation of a marked joint
ARTICULATED_AREA_FRACTION = 0.25  # of the surface on bent limbs, at which the whole pose is articulated

# The weights of the energy's terms
SKELETON_LENGTH = 0.025  # the distance from the skinned pose that counts as a strain of 1
REGION_WEIGHT = 4.0  # of a whole region, in points
CREASE_STRAIN = 0.1  # of the skinned pose, at which a cluster is fully softened
VOLUME_STRAIN = 0.05  # of the skinned pose, at which a cluster counts fully toward its volume term
MIN_KERNEL_SUM = 0.1  # a handle point with less lies off the surface

# The minimization
CONVERGENCE_WINDOW = 5  # steps
MAX_PASSES = 3
MAX_WEIGHT_FACTOR = 100.0  # on a handle point, from one pass to the next
RELATIVE_TOLERANCE = 0.012  # of the largest motion of a handle


type EnergyTerms = dict[str, float]


class SkinnedPose(NamedTuple):
    """The surface clusters under linear blend skinning, in canonical coordinates."""

    rotations: Array  # (C, 3, 3)
    positions: Array  # (C, 3)
    confidences: Array  # (C,) from 0 to 1: how closely the surface should follow
    strains: Array  # (C,) the relative change of the edges around each cluster


class GraphSolution(NamedTuple):
    """The result of `solve_graph`."""

    pose: Array  # (B, 6) of the skeleton
    iterates: list[Array]  # the graph's coefficients (4 J, 3) at the start and after each step
    history: list[EnergyTerms]  # the energy's terms after each step

    @property
    def coefficients(self) -> Array:
        return self.iterates[-1]


def _apply_smoothstep(values: Array) -> Array:
    """Map `values` smoothly to 0 below 1/3 and to 1 above 1."""
    ramp = np.clip(1.5 * values - 0.5, 0, 1)
    return ramp * ramp * (3 - 2 * ramp)


def _compute_confidences(
    rig: Rig, clusters: SurfaceClusters, pose: Array, residuals: Array, settings: GraphSettings
) -> Array:
    """Return the weight (C,) of the skinned `pose` (B, 6) at each of `clusters`.

    On a limb it increases with the joint rotations, up to `settings.articulation`, and decreases with the
    joint translations and the pin `residuals` (B,). Elsewhere it increases with the fraction of the surface
    that lies on articulated limbs.
    """
    skeleton = rig.skeleton
    branches = skeleton.branches
    angle_weights = skeleton.is_limb + MARKED_ANGLE_FACTOR * skeleton.is_marked
    angles = np.bincount(branches, compute_norms(pose[:, :3]) * angle_weights)
    translations = compute_norms(pose[:, 3:]) * (skeleton.parents >= 0)
    dislocations = segment_max(branches, (translations + RESIDUAL_FACTOR * residuals) / skeleton.radii)
    fits = 1 - _apply_smoothstep(dislocations / settings.joint_gap)
    confidences = (_apply_smoothstep(angles / settings.articulation) * fits)[branches]
    articulation = np.average(confidences[rig.labels], weights=clusters.areas) / ARTICULATED_AREA_FRACTION
    trunk = settings.trunk_skeleton * _apply_smoothstep(articulation) * fits[branches]
    # Separate components have no continuous surface to carry a deformation, so they depend on the skeleton.
    component_areas = np.bincount(clusters.component_labels, clusters.areas)
    fragmentation = _apply_smoothstep(2 * (1 - component_areas.max() / component_areas.sum()))
    floor = settings.trunk_skeleton * fragmentation
    return floor + rig.tubularity * (rig.weights @ np.maximum(confidences, trunk))


def skin_clusters(data: Precomputation, pose: Array, targets: Array) -> SkinnedPose:
    """Skin `data.clusters` with `pose` (B, 6), which was solved for the handle points' `targets` (N, 3)."""
    rig = data.rig
    clusters = data.clusters
    transforms = compute_bone_transforms(rig.skeleton, pose)
    rotations, positions = skin_points(transforms, rig.weights, clusters.centers)
    # A handle may cover a part of a bone that it does not pin. The skin must meet it continuously.
    skinned_points = skin_points(transforms, rig.weights[data.points.clusters], data.points.positions)[1]
    positions += data.extend_residuals(targets - skinned_points)
    rest_lengths = compute_edge_lengths(clusters.centers, clusters.edges)
    changes = np.abs(compute_edge_lengths(positions, clusters.edges) - rest_lengths)
    totals = segment_sum(
        clusters.edges.ravel(), np.c_[changes, rest_lengths].repeat(2, 0), clusters.cluster_count
    )
    strains = totals[:, 0] / (totals[:, 1] + 1e-30)
    residuals = data.kinematics.compute_residuals(transforms, targets[data.pin_indices])
    confidences = _compute_confidences(rig, clusters, pose, residuals, data.settings)
    # Anchor the clusters that skinning does not move, to prevent drift.
    motions = compute_norms(positions - clusters.centers)
    confidences += data.settings.rest_skeleton * np.interp(motions, [0, REST_MOTION * motions.max()], [1, 0])
    return SkinnedPose(rotations, positions, confidences, strains)


def compute_volume_factors(clusters: SurfaceClusters, skinned: SkinnedPose) -> Array:
    """Return the area-weighted mean (K,) of `skinned.strains / VOLUME_STRAIN`, capped at 1, per component.

    It scales the volume term, so that a local volume change is not compensated by the whole component.
    """
    return segment_mean(
        clusters.component_labels, np.minimum(1, skinned.strains / VOLUME_STRAIN), clusters.areas
    )


def solve_skeleton(data: Precomputation, constraints: Sequence[Constraint]) -> Array:
    """Return the skeleton's pose (B, 6) for `constraints`, which have the selections of `data`."""
    targets = data.points.compute_targets(constraints, data.frame)
    rotations = np.array([constraint.rotation_vector for constraint in constraints]) @ data.frame.axes.T
    return data.kinematics.solve_pose(targets[data.pin_indices], rotations)


def find_detached_points(data: Precomputation) -> Array:
    """Return a mask (N,) of `data.points` whose kernel sum is below `MIN_KERNEL_SUM`."""
    return data.graph.evaluate_kernels(data.points.positions, data.points.clusters).sum(1) < MIN_KERNEL_SUM


def build_handle_term(data: Precomputation, targets: Array) -> PointTerm:
    """Return the quadratic penalty on the distance of `data.points` from `targets` (N, 3).

    A point off the surface is rigidly attached to its cluster.
    """
    positions, clusters = data.points[:2]
    carriers = np.where(find_detached_points(data)[:, None], data.clusters.centers[clusters], positions)
    matrix = data.graph.build_displacement_matrix(carriers, clusters, positions - carriers)
    weights = data.settings.handle * np.sqrt(data.stiffness[clusters].clip(1, MAX_SURFACE_STIFFNESS))
    # A region's weight is split among its points. At full weight, two regions in contact would buckle.
    counts = np.bincount(data.points.handle_indices)[data.points.handle_indices]
    weights *= np.where(data.points.source_indices < 0, np.minimum(1, REGION_WEIGHT / counts), 1)
    return PointTerm(matrix, targets - positions, weights / data.clusters.areas.sum())


def _build_skeleton_term(data: Precomputation, skinned: SkinnedPose) -> PointTerm:
    clusters = data.clusters
    weights = clusters.areas / clusters.areas.sum() * clusters.sizes.max() / clusters.sizes
    weights *= data.settings.skeleton * skinned.confidences / SKELETON_LENGTH**2
    return PointTerm(data.operators.cluster_matrix, skinned.positions - clusters.centers, weights)


def _build_attachment_term(data: Precomputation, skinned: SkinnedPose) -> PointTerm:
    """Return springs for `data.attachments`, whose weights decay with their extension in `skinned`."""
    clusters = data.clusters
    pairs = data.attachments
    midpoints = clusters.centers[pairs].mean(1)
    matrices = []
    positions = []
    for indices in pairs.T:
        offsets = midpoints - clusters.centers[indices]
        matrices.append(data.graph.build_displacement_matrix(clusters.centers[indices], indices, offsets))
        positions.append(
            skinned.positions[indices] + np.einsum("nij,nj->ni", skinned.rotations[indices], offsets)
        )
    size = clusters.sizes.max()
    extensions = compute_norms(positions[0] - positions[1]) / size
    weights = data.settings.attachment * clusters.areas[pairs].min(1) / clusters.areas.sum()
    return PointTerm(
        (matrices[0] - matrices[1]) / size, np.zeros_like(midpoints), weights / (1 + extensions**4)
    )


def build_energy(data: Precomputation, handle_term: PointTerm, skinned: SkinnedPose) -> SurfaceEnergy:
    """Return the surface energy for the handles in `handle_term`, around a `skinned` pose."""
    # At a joint the skin must stretch and compress. At full stiffness it would buckle instead.
    creases = np.minimum(1, skinned.strains / CREASE_STRAIN) * skinned.confidences
    point_terms = [handle_term, _build_skeleton_term(data, skinned)]
    volume_factors = compute_volume_factors(data.clusters, skinned) / data.clusters.areas.sum()
    return SurfaceEnergy(
        data.operators,
        point_terms,
        _build_attachment_term(data, skinned),
        data.settings.crease_softness**creases,
        volume_factors,
        data.settings,
    )


def _compute_feasibilities(data: Precomputation, handle_term: PointTerm, start: Array) -> Array:
    """Return weight factors (N,) that relax conflicting handle points, where two regions are fused.

    A point conflicts if it shares nodes with another handle, and its error at the coefficients `start`
    exceeds `conflict_distance`. Enforcing it would tear the surface around it.
    """
    points = data.points
    rows, nodes = data.graph.compute_weights(points.positions, points.clusters).tocoo().coords
    is_shared_node = find_mixed_labels(nodes, points.handle_indices[rows])
    is_shared = np.bincount(rows, is_shared_node[nodes]) > 0
    errors = compute_norms(handle_term.matrix @ start - handle_term.displacements)
    ratios = errors / (data.settings.conflict_distance * data.clusters.sizes.max())
    return np.where(is_shared & (points.source_indices < 0), 1 / (1 + ratios**8), 1)


def _compute_weight_factors(handle_term: PointTerm, coefficients: Array, max_error: float) -> Array:
    """Return the weight factor (N,) of each point of `handle_term`, from its error at `coefficients`.

    The factor is 1 up to the smaller of `max_error` and `RELATIVE_TOLERANCE` of the largest displacement.
    """
    motions = handle_term.displacements
    tolerance = min(max_error, RELATIVE_TOLERANCE * compute_norms(motions).max()) + 1e-9
    errors = compute_norms(handle_term.matrix @ coefficients - motions)
    return np.clip((errors / tolerance) ** 3, 1, MAX_WEIGHT_FACTOR)


def _minimize_energy(
    energy: SurfaceEnergy, start: Array, tolerance: float
) -> Iterator[tuple[Array, EnergyTerms]]:
    """Yield L-BFGS iterates with `energy.terms`, until the relative decrease is below `tolerance`."""
    losses = []
    for coefficients in minimize_lbfgs(energy, energy.build_preconditioner(start), start):
        losses.append(sum(energy.terms.values()))
        yield coefficients, {"loss": losses[-1]} | energy.terms
        is_window_full = len(losses) > CONVERGENCE_WINDOW
        if is_window_full and losses[-1 - CONVERGENCE_WINDOW] < (1 + tolerance) * losses[-1]:
            return


def solve_graph(
    data: Precomputation,
    constraints: Sequence[Constraint],
    max_steps: int = 100,
    on_step: Callable[[], None] = lambda: None,
) -> GraphSolution:
    """Solve for the skeleton pose and the graph coefficients that satisfy `constraints`.

    Args:
        data: The precomputation for handles with the same selections.
        constraints: The handles with their motions.
        max_steps: The maximum number of L-BFGS steps.
        on_step: Called before each step. It may raise to cancel the solve.
    """
    pose = solve_skeleton(data, constraints)
    targets = data.points.compute_targets(constraints, data.frame)
    skinned = skin_clusters(data, pose, targets)
    on_step()
    handle_term = build_handle_term(data, targets)
    nodes = data.graph.node_clusters
    iterates = [data.graph.compute_coefficients(skinned.rotations[nodes], skinned.positions[nodes])]
    feasibilities = _compute_feasibilities(data, handle_term, iterates[0])
    handle_term = handle_term._replace(weights=handle_term.weights * feasibilities)
    history: list[EnergyTerms] = []
    for _ in range(MAX_PASSES):
        energy = build_energy(data, handle_term, skinned)
        steps = _minimize_energy(energy, iterates[-1], data.settings.tolerance)
        for coefficients, terms in islice(steps, max_steps - len(history)):
            on_step()
            iterates.append(coefficients)
            history.append({"step": len(history) + 1} | terms)
        factors = _compute_weight_factors(handle_term, iterates[-1], data.settings.handle_tolerance)
        factors **= feasibilities
        if factors.max() < 2 or len(history) == max_steps:
            break
        handle_term = handle_term._replace(weights=handle_term.weights * factors)
    return GraphSolution(pose, iterates, history)
