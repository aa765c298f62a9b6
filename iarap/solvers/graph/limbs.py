"""The anatomy of a curve skeleton: its trunk, its pairs of limbs, and its forward and down axes."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import dijkstra

from iarap.geometry.arrays import Array, compute_norms, normalize_rows
from iarap.solvers.graph.curve_skeleton import CurveSkeleton
from iarap.solvers.graph.settings import GraphSettings

MIN_LIMB_LENGTH = 4.0  # in clusters
MAX_ROOT_POSITION = 0.36  # as a fraction of the branch
LIMB_SAMPLE_COUNT = 51
ROOT_POSITION_STD = 0.06
HINGE_POSITION_STD = 0.06  # the standard deviation of `hinge_position`
WRIST_POSITION_STD = 0.09  # and that of `wrist_position`
FOOT_LENGTH = 0.15  # as a fraction of the limb
MIN_EXTRA_HINGE_EXCESS = 0.025  # the path's excess over its chord, as a fraction of the limb
MAX_PAIR_AREA = 0.75  # as a fraction of the whole surface
MAX_BONE_CURVATURE = 0.04
MIN_ASPECT_RATIO = 8.0  # length over radius, of a limb that is the whole shape
MIN_TAPER = 1.25  # of a limb that is the whole shape


@dataclass(frozen=True, eq=False)
class Branch:
    """A path of the curve skeleton. Its first node belongs to the parent branch."""

    nodes: Array  # (N,)
    positions: Array  # (N, 3)
    radii: Array  # (N,)
    arc_lengths: Array  # (N,) from 0
    area: float  # of the surface on it and on its descendants
    is_terminal: bool  # false for a section of the trunk, which ends at a fork

    @property
    def length(self) -> float:
        """The arc length, up to the surface if the branch is terminal."""
        return float(self.arc_lengths[-1] + self.is_terminal * self.radii[-1])

    def interpolate_position(self, arc_lengths: Array | float) -> Array:
        return np.stack([np.interp(arc_lengths, self.arc_lengths, column) for column in self.positions.T], -1)

    def interpolate_radius(self, arc_lengths: Array | float) -> Array:
        return np.interp(arc_lengths, self.arc_lengths, self.radii)


@dataclass(frozen=True, eq=False)
class Limb:
    """A branch with long bones. A position along it runs from 0 at the shoulder or hip to 1 at the tip."""

    branch: Branch
    root_arc_length: float
    radius: float
    hinge: float  # the position of the elbow or knee
    wrist: float  # and of the wrist or ankle

    @property
    def length(self) -> float:
        return self.branch.length - self.root_arc_length

    def compute_arc_length(self, positions: Array | float) -> Array:
        return self.root_arc_length + self.length * positions

    def interpolate_position(self, positions: Array | float) -> Array:
        return self.branch.interpolate_position(self.compute_arc_length(positions))


class BodyAxes(NamedTuple):
    """The body's `forward` and `down` unit vectors (3,), or zero where the limbs do not determine them."""

    forward: Array
    down: Array


def compute_vector_rejection(vector: Array, axis: Array) -> Array:
    """Return the component of `vector` (3,) perpendicular to the unit `axis` (3,)."""
    return vector - axis * (vector @ axis)


def _compute_excess_lengths(points: Array, start: Array, end: Array) -> Array:
    """Return the excess length (N,) of the path from `start` to `end` through each of `points` (N, 3)."""
    return compute_norms(points - start) + compute_norms(points - end) - compute_norms(end - start)


def extract_branches(
    skeleton: CurveSkeleton, cluster_areas: Array, fork_ratio: float, unbroken: Container[int] = ()
) -> list[Branch]:
    """Decompose `skeleton` into paths, parents first.

    A path continues into the largest subtree. It ends at a fork whose second subtree has more than
    `fork_ratio` of the path's size, so a leg ends at the pelvis but an arm does not end at the thumb. A path
    whose second node is in `unbroken` continues to a leaf. A subtree's size combines its length with its sum
    of `cluster_areas` (C,).
    """
    count = len(skeleton.radii)
    steps = compute_norms(skeleton.positions - skeleton.positions[skeleton.parents])
    heights = skeleton.radii.copy()
    areas = np.bincount(skeleton.cluster_nodes, cluster_areas, count)
    children: list[list[int]] = [[] for _ in range(count)]
    for node, parent in skeleton.edges[::-1].tolist():
        heights[parent] = max(heights[parent], heights[node] + steps[node])
        areas[parent] += areas[node]
        children[parent].append(node)
    sizes = np.sqrt(heights * np.sqrt(areas))
    for siblings in children:
        siblings.sort(key=lambda node: -sizes[node])

    branches = []
    starts = [child for root in np.flatnonzero(skeleton.parents < 0) for child in children[root]]
    for start in starts:
        path = [skeleton.parents[start], start]
        while following := children[path[-1]]:
            is_fork = len(following) > 1 and sizes[following[1]] > fork_ratio * sizes[start]
            if is_fork and start not in unbroken:
                break
            starts.extend(following[1:])
            path.append(following[0])
        starts.extend(following)
        nodes = np.array(path)
        arc_lengths = np.append(0, (steps[nodes[1:]] + 1e-9).cumsum())
        positions = skeleton.positions[nodes]
        branches.append(
            Branch(nodes, positions, skeleton.radii[nodes], arc_lengths, areas[start], not following)
        )
    return branches


def _fit_polyline(points: Array, settings: GraphSettings) -> tuple[float, float]:
    """Return the most probable positions of the hinge and the wrist along evenly spaced `points` (N, 3).

    The likelihood is that of three straight bones, and the prior is that of a limb's usual proportions.
    """
    positions = np.linspace(0, 1, len(points))
    hinges, wrists = np.nonzero(np.subtract.outer(positions, positions) < -0.15)
    is_valid = (positions[hinges] > 0.2) & (positions[wrists] < 0.9)
    hinges = hinges[is_valid]
    wrists = wrists[is_valid]
    knots = np.c_[0 * hinges, hinges, wrists, 0 * hinges + len(points) - 1]
    segments = (np.arange(len(points)) >= knots[:, 1:3, None]).sum(1)
    starts = np.take_along_axis(knots, segments, 1)
    ends = np.take_along_axis(knots, segments + 1, 1)
    offsets = np.cross(points - points[starts], normalize_rows(points[ends] - points[starts]))
    deviations = np.sqrt((offsets**2).sum(2).mean(1)) / (compute_norms(np.diff(points, axis=0)).sum() + 1e-9)
    hinge_terms = ((hinges / wrists - settings.hinge_position) / HINGE_POSITION_STD) ** 2 / 2
    wrist_terms = ((positions[wrists] - settings.wrist_position) / WRIST_POSITION_STD) ** 2 / 2
    data_terms = settings.bend_evidence * np.log(deviations + settings.rest_bend / 3)
    best = (data_terms + hinge_terms + wrist_terms).argmin()
    return positions[hinges[best]], positions[wrists[best]]


def _build_limb(branch: Branch, settings: GraphSettings) -> Limb:
    """Return `branch` as a `Limb`, with estimated root, hinge and wrist positions.

    The arc length of the root (shoulder or hip) increases with the ratio of trunk radius to limb radius.
    """
    trunk_radius = branch.radii[0]
    radius = float(branch.interpolate_radius(branch.length / 3))
    offset = settings.root_offset + settings.root_offset_gain * np.log(max(trunk_radius / radius, 1))
    root_arc_length = min(offset * trunk_radius, MAX_ROOT_POSITION * branch.length)
    # If the path has a corner near there, as it does into a hanging arm, the corner is the joint.
    candidates = root_arc_length + np.linspace(-0.05, 0.15, 21) * branch.length
    start, end = branch.interpolate_position(np.array([0, root_arc_length + 0.3 * branch.length]))
    points = branch.interpolate_position(candidates)
    excess = _compute_excess_lengths(points, start, end) / branch.length
    penalties = ((candidates - root_arc_length) / branch.length / ROOT_POSITION_STD) ** 2 / 2
    scores = settings.bend_evidence * np.log(excess + 0.01) - penalties
    root_arc_length = max(candidates[scores.argmax()], root_arc_length / 2)
    samples = np.linspace(root_arc_length, branch.length, LIMB_SAMPLE_COUNT)
    points = branch.interpolate_position(samples)
    return Limb(branch, root_arc_length, radius, *_fit_polyline(points, settings))


def _compute_dissimilarity(first: Branch, second: Branch) -> float:
    """Return the squared Mahalanobis distance between the branches `first` and `second`.

    Its features are pose-invariant: length, area, radii and origin.
    """
    fractions = np.linspace(0.25, 0.8, 6)
    first_radii = first.interpolate_radius(first.length * fractions)
    second_radii = second.interpolate_radius(second.length * fractions)
    separation = compute_norms(first.positions[0] - second.positions[0]) / min(first.length, second.length)
    length_term = (np.log(first.length / second.length) / 0.3) ** 2
    area_term = (np.log((first.area + 1e-9) / (second.area + 1e-9)) / 0.5) ** 2
    radius_term = np.mean((np.log(first_radii / second_radii) / 0.4) ** 2)
    return float(length_term + area_term + radius_term + (separation / 0.5) ** 2)


def _match_branches(
    branches: list[Branch], total_area: float, tolerance: float
) -> list[tuple[Branch, Branch]]:
    """Greedily pair the `branches` whose dissimilarity is below `tolerance`.

    A pair must cover less than `MAX_PAIR_AREA` of `total_area`, which excludes the two halves of a rod.
    """
    scored = [(_compute_dissimilarity(*pair), pair) for pair in combinations(branches, 2)]
    unmatched = set(branches)
    pairs = []
    for dissimilarity, (first, second) in sorted(scored, key=lambda item: item[0]):
        has_trunk = first.area + second.area < MAX_PAIR_AREA * total_area
        is_disjoint = first.nodes[-1] != second.nodes[-1]
        if dissimilarity < tolerance and has_trunk and is_disjoint and {first, second} <= unmatched:
            unmatched -= {first, second}
            pairs.append((first, second))
    return pairs


def find_forked_limbs(skeleton: CurveSkeleton, cluster_areas: Array, settings: GraphSettings) -> set[int]:
    """Return the first nodes of the limbs of `skeleton` that have a side branch above `fork_ratio`.

    These are the non-terminal branches that, extended to a leaf, match another branch within a quarter of
    `settings.pair_tolerance`.
    """
    branches = extract_branches(skeleton, cluster_areas, settings.fork_ratio)
    starts = {branch.nodes[1] for branch in branches if not branch.is_terminal}
    candidates = [branch for branch in branches if branch.is_terminal]
    for start in sorted(starts):
        extended = extract_branches(skeleton, cluster_areas, settings.fork_ratio, {start})
        candidates += [branch for branch in extended if branch.nodes[1] == start]
    pairs = _match_branches(candidates, cluster_areas.sum(), settings.pair_tolerance / 4)
    return starts & {branch.nodes[1] for pair in pairs for branch in pair}


def _compute_path_excess(limb: Limb, positions: Array, start: float, end: float) -> Array:
    """Return the excess path length (N,) from `start` to `end` via `positions`, over `limb.length`."""
    first, last = limb.interpolate_position(np.array([start, end]))
    points = limb.interpolate_position(positions)
    return (_compute_excess_lengths(points, first, last) / limb.length).clip(0)


def locate_extra_hinges(limb: Limb) -> list[float]:
    """Return the positions along `limb` of additional hinges, as in the leg of a bird or a spider.

    Each is a bend at rest whose path excess is above `MIN_EXTRA_HINGE_EXCESS`.
    """
    hinges = []
    for start, end in ((0.0, limb.hinge), (limb.hinge, limb.wrist)):
        positions = start + (end - start) * np.linspace(0.25, 0.75, 11)
        excess = _compute_path_excess(limb, positions, start, end)
        if excess.max() > MIN_EXTRA_HINGE_EXCESS:
            hinges.append(float(positions[excess.argmax()]))
    return hinges


def _measure_limb_curvature(limb: Limb) -> float:
    """Return the RMS distance of `limb` from the polyline through its joints, over `limb.length`."""
    knots = np.array(sorted([0, limb.hinge, *locate_extra_hinges(limb), limb.wrist]))
    positions = np.linspace(0, limb.wrist, LIMB_SAMPLE_COUNT)
    knot_points = limb.interpolate_position(knots)
    straight = np.stack([np.interp(positions, knots, column) for column in knot_points.T], 1)
    distances = compute_norms(limb.interpolate_position(positions) - straight)
    return float(np.sqrt(np.mean(distances**2)) / limb.length)


def find_limb_pairs(
    branches: list[Branch], total_area: float, cluster_size: float, settings: GraphSettings
) -> list[tuple[Limb, Limb]]:
    """Return the pairs of similar terminal `branches` with a curvature below `MAX_BONE_CURVATURE`.

    Args:
        branches: The result of `extract_branches`.
        total_area: The area of the whole surface.
        cluster_size: The unit of `MIN_LIMB_LENGTH`.
        settings: The solver's settings.
    """
    candidates = [
        each for each in branches if each.is_terminal and each.length > MIN_LIMB_LENGTH * cluster_size
    ]
    pairs = _match_branches(candidates, total_area, settings.pair_tolerance)
    limb_pairs = [(_build_limb(first, settings), _build_limb(second, settings)) for first, second in pairs]
    return [pair for pair in limb_pairs if min(map(_measure_limb_curvature, pair)) < MAX_BONE_CURVATURE]


def reroot_skeleton_at_thick_end(skeleton: CurveSkeleton) -> CurveSkeleton:
    """Reroot the single tree `skeleton` at the end of its longest path with the larger mean radius."""
    graph = skeleton.build_graph()
    first = dijkstra(graph, indices=0).argmax()
    distances = dijkstra(graph, indices=first)
    is_near = distances < distances.max() / 2
    is_first_thicker = not is_near.any() or skeleton.radii[is_near].mean() > skeleton.radii[~is_near].mean()
    return skeleton.change_roots(np.array([first if is_first_thicker else distances.argmax()]))


def find_single_limb(branch: Branch, settings: GraphSettings) -> Limb | None:
    """Return a shape's only `branch` as a `Limb`, or None unless it has straight, tapering, angled bones."""
    start, middle, end = branch.interpolate_position(branch.length * np.array([0.15, 0.45, 0.75]))
    offset = compute_vector_rejection(middle - start, normalize_rows(end - start))
    bend = compute_norms(offset) / branch.length
    thick, thin = branch.interpolate_radius(branch.length * np.array([0.15, 0.75]))
    if not (branch.is_terminal and thick > MIN_TAPER * thin and bend > settings.rest_bend / 2):
        return None
    limb = _build_limb(branch, settings)
    is_slender = limb.length > MIN_ASPECT_RATIO * limb.radius
    return limb if is_slender and _measure_limb_curvature(limb) < MAX_BONE_CURVATURE / 2 else None


def estimate_body_axes(pairs: list[tuple[Limb, Limb]]) -> BodyAxes:
    """Estimate the body axes from the limb `pairs`: forward along the feet, and down along the legs."""
    if not pairs:
        return BodyAxes(np.zeros(3), np.zeros(3))
    limbs = [limb for pair in pairs for limb in pair]
    weights = np.array([limb.branch.area for limb in limbs]) ** 2
    samples = np.array(
        [limb.interpolate_position(np.array([0.1, limb.hinge, limb.wrist - 0.03, 1])) for limb in limbs]
    )
    roots, hinges, ankles, tips = samples.swapaxes(0, 1)
    shin_axes = normalize_rows(ankles - hinges)
    feet = np.array([compute_vector_rejection(*row) for row in zip(tips - ankles, shin_axes, strict=True)])
    feet /= np.maximum(compute_norms(feet), [FOOT_LENGTH * limb.length for limb in limbs])[:, None]
    forward = normalize_rows(weights @ feet)
    down = (weights * (feet @ forward).clip(0)) @ normalize_rows(ankles - roots)

    spans = normalize_rows(roots[::2] - roots[1::2])
    lateral = np.linalg.eigh((spans.T * (weights[::2] + weights[1::2])) @ spans)[1][:, 2]
    down = normalize_rows(compute_vector_rejection(down, lateral))
    normal = np.cross(lateral, down)
    return BodyAxes(normal * np.sign(normal @ forward), down)
