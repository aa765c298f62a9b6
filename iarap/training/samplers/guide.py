"""Guide points: samples of the graph solver's pose, which supervise a network that cannot find joints."""

import numpy as np
import torch

from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.mesh.core import sample_faces
from iarap.geometry.patches.disks import DiskSettings
from iarap.solvers.graph.solver import skin_clusters, solve_skeleton
from iarap.solvers.graph_solver import GraphSolver, solve_precomputed_problem
from iarap.solvers.problem import Problem
from iarap.training.samplers.patches import PatchSampler, PatchSettings

GUIDE_POOL_SIZE = 8192
GRAPH_SOLVER_STEPS = 100
HANDLE_BLEND = 2.0  # wider than the default, because a network cannot form a sharp crease next to a handle
# If limbs and marked joints explain less than this fraction of the motion, an unguided network is better.
MIN_ARTICULATED_FRACTION = 0.5


def _solve_articulated_pose(problem: Problem) -> Array | None:
    """Return the graph solver's posed vertices (V, 3) for `problem`.

    The result is None if at most `MIN_ARTICULATED_FRACTION` of the motion is articulated.
    """
    problem = problem._replace(steps=GRAPH_SOLVER_STEPS, data=DiskSettings(), record_errors=False)
    precomputer = GraphSolver(handle_blend=HANDLE_BLEND).create_precomputer(problem)
    precomputation = precomputer.build_precomputation(problem.constraints, problem.hints)
    targets = precomputation.points.compute_targets(problem.constraints, precomputation.frame)
    skeleton_pose = solve_skeleton(precomputation, problem.constraints)
    skinned = skin_clusters(precomputation, skeleton_pose, targets)
    clusters = precomputation.clusters
    weighted_displacements = compute_norms(skinned.positions - clusters.centers) * clusters.areas
    if (
        weighted_displacements @ skinned.confidences
        <= MIN_ARTICULATED_FRACTION * weighted_displacements.sum()
    ):
        return None
    posed_vertices = solve_precomputed_problem(problem, precomputation).mapped
    assert posed_vertices is not None
    return posed_vertices


def compute_guide_pairs(problem: Problem) -> torch.Tensor | None:
    """Return random surface points and their positions in the graph solver's pose, as pairs (N, 2, 3).

    Both are normalized, and the handles' rigid motion is removed from the posed positions. The result is
    None if at most `MIN_ARTICULATED_FRACTION` of the motion in `problem` is articulated.
    """
    posed_vertices = _solve_articulated_pose(problem)
    if posed_vertices is None:
        return None
    shape = problem.shape
    rng = np.random.default_rng(problem.seed)
    faces = sample_faces(shape.mesh, GUIDE_POOL_SIZE, rng)
    barycentric_weights = rng.dirichlet(np.ones(3), GUIDE_POOL_SIZE)[..., None]
    rest_points = shape.normalization.normalize_points(
        (shape.mesh.vertices[faces] * barycentric_weights).sum(1)
    )
    posed_points = shape.normalization.normalize_points((posed_vertices[faces] * barycentric_weights).sum(1))
    target_points = (posed_points - problem.handles.translation) @ problem.handles.rotation
    return torch.from_numpy(np.stack([rest_points, target_points], 1)).float()


def build_patch_sampler(problem: Problem, settings: PatchSettings) -> PatchSampler:
    """Return the sampler for `problem`.

    It has guide points if `settings.guide` is nonzero and the motion is articulated, not rigid.
    """
    handles = problem.handles
    if settings.guide and not handles.is_solved_rigidly:
        guide_pairs = compute_guide_pairs(problem)
        if guide_pairs is not None:
            handles = handles._replace(guide_pairs=guide_pairs)
    return PatchSampler.from_shape_surface(problem.shape, settings, problem.seed, handles, problem.hints)
