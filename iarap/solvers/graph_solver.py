"""`model=graph`: the adapter from a `Problem` to the default solver, and from its result to a torch map."""

from dataclasses import dataclass

import numpy as np

from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.decimation import compute_decimation_indices
from iarap.metrics.history import ERROR_PROXY_FACE_COUNT, add_error_columns
from iarap.models.maps.deformation import Deformation
from iarap.models.maps.graph import PADDING_KERNEL, GraphMap
from iarap.solvers.graph.articulation import Articulation
from iarap.solvers.graph.precomputation import Precomputation, Precomputer
from iarap.solvers.graph.settings import GraphSettings
from iarap.solvers.graph.solver import GraphSolution, solve_graph
from iarap.solvers.graph.surface_map import (
    SurfaceMap,
    build_point_locator,
    build_surface_map,
    transform_vertices,
)
from iarap.solvers.problem import Problem, Solution


def _add_error_curves(data: Precomputation, solution: GraphSolution) -> None:
    """Add the distortion errors of a decimated proxy mesh to a subset of the rows of `solution.history`."""
    fine = data.clusters.fine.mesh
    indices, faces = compute_decimation_indices(fine, ERROR_PROXY_FACE_COUNT)
    points = fine.vertices[indices]
    matrix = data.graph.build_displacement_matrix(points, data.clusters.labels[indices])
    add_error_columns(
        solution.history, Mesh(points, faces), lambda row: points + matrix @ solution.iterates[row + 1]
    )


def _normalize_node_matrices(
    problem: Problem, data: Precomputation, surface_map: SurfaceMap, rotation: Array, translation: Array
) -> Array:
    """Return the displacement matrices (J, 4, 3) of the nodes of `surface_map`, in normalized coordinates.

    The rigid motion `rotation` (3, 3), `translation` (3,) is factored out.
    """
    normalization = problem.shape.normalization
    frame = data.frame
    to_canonical = np.zeros((4, 4))
    to_canonical[:3, :3] = frame.axes.T * normalization.scale / frame.scale
    to_canonical[3, :3] = frame.canonicalize_points(np.array(normalization.centre))
    to_canonical[3, 3] = 1
    to_normalized = frame.axes * frame.scale / normalization.scale
    canonical_matrices = surface_map.graph.compute_node_matrices(surface_map.coefficients)
    affine_maps = to_canonical @ canonical_matrices @ to_normalized + np.eye(4, 3)
    affine_maps[:, 3] -= translation
    return affine_maps @ rotation - np.eye(4, 3)


def _build_deformation(problem: Problem, data: Precomputation, surface_map: SurfaceMap) -> Deformation:
    """Convert `surface_map` to a torch `Deformation`.

    Far from the shape, the map is the identity. If every handle of `problem` moves, it is their best-fit
    rigid motion instead.
    """
    normalization = problem.shape.normalization
    is_free = all(constraint.is_moving for constraint in problem.constraints)
    rotation = problem.handles.rotation if is_free else np.eye(3)
    translation = problem.handles.translation if is_free else np.zeros(3)
    graph = surface_map.graph
    locator = build_point_locator(data, surface_map, problem.shape.mesh)
    node_centers = normalization.normalize_points(data.frame.decanonicalize_points(graph.centers))
    inverse_squared_radii = (normalization.scale / data.frame.scale / graph.radii) ** 2
    matrices = _normalize_node_matrices(problem, data, surface_map, rotation, translation)
    network = GraphMap.from_arrays(
        matrices=np.vstack([matrices, np.zeros((1, 4, 3))]),  # the last node pads the cells' lists
        balls=np.vstack([np.c_[node_centers, inverse_squared_radii], PADDING_KERNEL]),
        centres=normalization.normalize_points(data.frame.decanonicalize_points(surface_map.cell_centers)),
        lists=graph.cluster_nodes,
        contested=locator.is_ambiguous,
        corners=normalization.normalize_points(locator.surface.vertices),
        triangles=locator.surface.faces,
        labels=locator.labels,
    )
    network.requires_grad_(False)
    return Deformation(network, *normalization, rotation.tolist(), translation.tolist())


@dataclass(frozen=True)
class GraphSolver(GraphSettings):
    """The default model for meshes and point clouds. docs/method.md describes it."""

    def create_precomputer(self, problem: Problem) -> Precomputer:
        """Return a precomputer for the shape of `problem`, which later solves on that shape can reuse."""
        return Precomputer(problem.shape.mesh, problem.shape.armature, self, problem.data, problem.seed)

    def solve(self, problem: Problem, precomputer: Precomputer | None = None) -> Solution:
        """Solve `problem`. A `precomputer` from an earlier solve on the same shape provides cached data."""
        if problem.handles.is_solved_rigidly:
            note = "One rigid motion satisfies all handles, so there was nothing to solve."
            return Solution(Deformation(GraphMap.create_identity(), **problem.handles.placement), {}, [note])
        precomputer = precomputer or self.create_precomputer(problem)
        data = precomputer.build_precomputation(problem.constraints, problem.hints)
        return solve_precomputed_problem(problem, data)


def solve_precomputed_problem(problem: Problem, data: Precomputation) -> Solution:
    """Solve `problem` with the precomputation `data`."""

    def report_step() -> None:
        if problem.on_progress:
            problem.on_progress(None)

    solution = solve_graph(data, problem.constraints, problem.steps, report_step)
    if problem.record_errors:
        _add_error_curves(data, solution)
    surface_map = build_surface_map(data, solution.coefficients)
    deformation = _build_deformation(problem, data, surface_map)
    vertices = problem.shape.mesh.vertices
    posed = transform_vertices(data, surface_map, vertices)
    unreferenced = np.flatnonzero(data.is_unreferenced)
    if len(unreferenced):
        posed[unreferenced] = deformation.apply_to(vertices[unreferenced])
    patches = data.operators.patches
    metrics = {
        "patch_error_mean": data.frame.scale * patches.mean_error,
        "patch_error_max": data.frame.scale * patches.max_error,
        "iterations": len(solution.history),
        "nodes": data.graph.node_count,
    }
    centers = data.clusters.centers
    matrix = surface_map.graph.build_displacement_matrix(centers, np.arange(len(centers)))
    names = [constraint.handle.name for constraint in problem.constraints]
    posed_centers = centers + matrix @ surface_map.coefficients
    articulation = Articulation(data, solution.pose, posed_centers, names)
    return Solution(deformation, metrics, [], posed, solution.history, articulation)
