"""The classical ARAP baselines: local-global solvers on the vertices of a repaired mesh."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import igl
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree

from iarap.errors import DivergedError
from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.mesh.core import Mesh, compute_face_areas, remove_unreferenced_vertices
from iarap.geometry.mesh.decimation import compute_decimation_indices
from iarap.geometry.mesh.topology import weld_vertices
from iarap.geometry.transforms.rigid import fit_rigid_motion
from iarap.metrics.history import ERROR_PROXY_FACE_COUNT, add_error_columns
from iarap.models.maps.deformation import Deformation
from iarap.models.maps.vertices import VertexMap
from iarap.settings import UnitInterval, Weight
from iarap.solvers.problem import Problem, Solution

ITERATIONS_PER_YIELD = 10
MIN_RELATIVE_FACE_AREA = 1e-6  # of the mean area; a smaller face is degenerate

# A mesh is retriangulated if one cotangent weight is very negative, or if many are slightly negative.
MIN_COTANGENT_WEIGHT = -1.0
NEGATIVE_WEIGHT_THRESHOLD = -1e-6
MAX_NEGATIVE_FRACTION = 0.01


def iterate_libigl_arap(
    mesh: Mesh, constrained_indices: Array, targets: Array, initial_vertices: Array, energy: Any
) -> Iterator[Array]:
    """Yield libigl's iterates for `energy`. `Arap.generate_iterates` documents the other arguments."""
    data = igl.ARAPData()
    data.max_iter = ITERATIONS_PER_YIELD
    data.energy = energy
    igl.arap_precomputation(mesh.vertices, mesh.faces, 3, constrained_indices.astype(np.int32), data)
    vertices = initial_vertices
    while True:
        vertices = igl.arap_solve(targets, data, vertices)
        yield vertices


def _fit_rotations(covariances: Array) -> Array:
    """Return the rotations (V, 3, 3) closest to `covariances` (V, 3, 3), by libigl's fast local step."""
    scaled = covariances / np.abs(covariances).max((1, 2), keepdims=True).clip(1e-300)
    # libigl takes an array (3 V, 3) and returns an array (3, 3 V).
    rotations = igl.fit_rotations(scaled.transpose(2, 0, 1).reshape(-1, 3), True)
    return rotations.reshape(3, -1, 3).transpose(1, 0, 2)


def _build_covariance_operators(vertices: Array, edge_weights: Any) -> list[Any]:
    """Return one sparse matrix (V, V) for each axis, given the sparse `edge_weights` w (V, V).

    Row i of `matrix @ x` sums w_ij (x_i - x_j) (rest_i - rest_j) over the neighbors j of vertex i, where
    `rest` is that coordinate of `vertices` (V, 3).
    """
    spokes = sparse.coo_array(edge_weights)
    weighted_edges = spokes.data[:, None] * (vertices[spokes.row] - vertices[spokes.col])
    operators = []
    for values in weighted_edges.T:
        off_diagonal = sparse.csr_array((values, (spokes.row, spokes.col)), edge_weights.shape)
        operators.append(sparse.diags_array(off_diagonal.sum(1)) - off_diagonal)
    return operators


def iterate_smooth_rotation_arap(
    mesh: Mesh, constrained_indices: Array, targets: Array, initial_vertices: Array, smoothing: float
) -> Iterator[Array]:
    """Yield the iterates of SR-ARAP (Levi and Gotsman 2015).

    It is the spokes energy, with the neighbors' rotations added to each covariance. `smoothing` is the
    paper's alpha, and `Arap.generate_iterates` documents the other arguments.
    """
    laplacian = -sparse.csr_array(igl.cotmatrix(*mesh))
    edge_weights = sparse.diags_array(laplacian.diagonal()) - laplacian
    operators = _build_covariance_operators(mesh.vertices, edge_weights)
    free_indices = np.setdiff1d(np.arange(len(initial_vertices)), constrained_indices)
    factorization = splu(laplacian[free_indices][:, free_indices].tocsc())
    constraint_term = laplacian[free_indices][:, constrained_indices] @ targets
    coupling = 2 * smoothing * compute_face_areas(mesh).sum() * edge_weights

    vertices = initial_vertices.copy()
    vertices[constrained_indices] = targets
    rotations = np.zeros((len(vertices), 3, 3))
    while True:
        for _ in range(ITERATIONS_PER_YIELD):
            covariances = np.stack([operator @ vertices for operator in operators], 2)
            covariances += (coupling @ rotations.reshape(-1, 9)).reshape(-1, 3, 3)
            rotations = _fit_rotations(covariances)
            forces = np.sum([operators[axis].T @ rotations[..., axis] for axis in range(3)], 0) / 2
            vertices[free_indices] = factorization.solve(forces[free_indices] - constraint_term)
        yield vertices.copy()


def _select_nondegenerate_faces(mesh: Mesh) -> Array:
    areas = compute_face_areas(mesh)
    return mesh.faces[areas > MIN_RELATIVE_FACE_AREA * areas.mean()]


def _repair_mesh(mesh: Mesh, notes: list[str]) -> Mesh:
    """Weld `mesh` and drop its degenerate and duplicate faces. Each change is appended to `notes`."""
    welded = weld_vertices(mesh)
    if len(welded.vertices) < len(mesh.vertices):
        notes.append(f"Welded {len(mesh.vertices) - len(welded.vertices)} coincident vertices.")
    faces = _select_nondegenerate_faces(welded)
    first_occurrences = np.unique(np.sort(faces, 1), axis=0, return_index=True)[1]
    faces = faces[np.sort(first_occurrences)]
    if len(faces) < len(mesh.faces):
        notes.append(f"Dropped {len(mesh.faces) - len(faces)} degenerate or duplicate faces.")
    return remove_unreferenced_vertices(Mesh(welded.vertices, faces))[0]


def _remove_negative_weights(mesh: Mesh, notes: list[str]) -> Mesh:
    """Return `mesh`, Delaunay-retriangulated if it has very negative or many negative cotangent weights.

    Negative weights cause spikes under the spokes energy. The outcome is appended to `notes`.
    """
    weights = sparse.triu(igl.cotmatrix(*mesh), 1).data
    negative_fraction = (weights < NEGATIVE_WEIGHT_THRESHOLD).mean()
    if weights.min() > MIN_COTANGENT_WEIGHT and negative_fraction < MAX_NEGATIVE_FRACTION:
        return mesh
    faces = igl.intrinsic_delaunay_triangulation(igl.edge_lengths(*mesh), mesh.faces)[1]
    faces = _select_nondegenerate_faces(Mesh(mesh.vertices, faces))
    if not np.array_equal(igl.vertex_components(faces), igl.vertex_components(mesh.faces)):
        notes.append("Some cotangent weights are negative, which may cause spikes. Remesh the shape.")
        return mesh
    notes.append("Solved on the Delaunay triangulation of the same vertices, to remove negative weights.")
    return Mesh(mesh.vertices, faces)


def _snap_constraints(vertices: Array, problem: Problem) -> tuple[Array, Array]:
    """Snap each handle source point of `problem` to the nearest of the normalized `vertices` (V, 3).

    A vertex follows the nearest source that snaps to it, and keeps its offset from that source in the
    handle's rotating frame. A handle's surface samples are used only if it has no points or vertices.

    Returns:
        The sorted indices (C,) of the constrained vertices, and their normalized targets (C, 3).
    """
    normalize_points = problem.shape.normalization.normalize_points
    tree = KDTree(vertices)
    matches = []
    for constraint in problem.constraints:
        count = constraint.explicit_point_count or len(constraint.sources)
        sources = normalize_points(constraint.sources[:count])
        targets = normalize_points(constraint.targets[:count])
        distances, indices = tree.query(sources)
        rotation, _ = fit_rigid_motion(sources, targets)
        offsets = (vertices[indices] - sources) @ rotation.T
        matches.append((distances, indices, targets + offsets))
    distances, indices, targets = map(np.concatenate, zip(*matches, strict=True))
    order = np.argsort(distances, kind="stable")
    constrained_indices, first_rows = np.unique(indices[order], return_index=True)
    return constrained_indices, targets[order[first_rows]]


def _extract_constrained_components(
    mesh: Mesh, constrained_indices: Array, notes: list[str]
) -> tuple[Mesh, Array]:
    """Return the components of `mesh` with a vertex in `constrained_indices`, and their vertex indices."""
    labels = igl.vertex_components(mesh.faces)
    has_handle = np.isin(labels, labels[constrained_indices])
    if not has_handle.all():
        component_count = len(np.unique(labels[~has_handle]))
        notes.append(f"Left {component_count} connected components without a handle at rest.")
    return remove_unreferenced_vertices(Mesh(mesh.vertices, mesh.faces[has_handle[mesh.faces[:, 0]]]))


class _SolverTrace(NamedTuple):
    vertices: Array  # (V, 3) the last iterate
    history: list[dict[str, float]]  # one row for each iterate
    proxy_iterates: list[Array]  # for each iterate, the vertices of the decimated proxy mesh


@dataclass
class Arap:
    """ARAP with the spokes energy (Sorkine and Alexa 2007)."""

    tolerance: Annotated[UnitInterval, "convergence threshold on the mean vertex motion per iteration"] = 2e-5

    def generate_iterates(
        self, mesh: Mesh, constrained_indices: Array, targets: Array, initial_vertices: Array
    ) -> Iterator[Array]:
        """Yield the vertices (V, 3) after every `ITERATIONS_PER_YIELD` local-global iterations, indefinitely.

        Args:
            mesh: The rest pose.
            constrained_indices: (C,) the vertices with a prescribed position.
            targets: (C, 3) those positions.
            initial_vertices: (V, 3) the initial guess.
        """
        energy = igl.ARAP_ENERGY_TYPE_SPOKES
        return iterate_libigl_arap(mesh, constrained_indices, targets, initial_vertices, energy)

    def _collect_iterates(
        self,
        iterates: Iterator[Array],
        vertices: Array,
        proxy_indices: Array,
        max_steps: int,
        notes: list[str],
    ) -> _SolverTrace:
        """Consume `iterates` until the mean vertex motion is at most `tolerance`, or `max_steps` is reached.

        `vertices` (V, 3) is the initial guess. The trace records each iterate at `proxy_indices`.
        """
        history: list[dict[str, float]] = []
        proxy_iterates = []
        step = 0
        for new_vertices in iterates:
            step += ITERATIONS_PER_YIELD
            change = compute_norms(new_vertices - vertices).mean() / ITERATIONS_PER_YIELD
            vertices = new_vertices
            history.append({"step": step, "change": float(change)})
            proxy_iterates.append(vertices[proxy_indices])
            if change <= self.tolerance or np.isnan(change):
                break
            if step >= max_steps:
                notes.append(f"Stopped after {max_steps} iterations, before convergence.")
                break
        return _SolverTrace(vertices, history, proxy_iterates)

    def solve(self, problem: Problem) -> Solution:
        """Solve `problem` in normalized coordinates, starting from the handles' common rigid motion."""
        notes = []
        if problem.hints:
            notes.append("This baseline ignores joints and stiffness.")
        normalization = problem.shape.normalization
        vertices, faces = problem.shape.mesh
        rest = _repair_mesh(Mesh(normalization.normalize_points(vertices), faces.astype(np.int64)), notes)
        constrained_indices, targets = _snap_constraints(rest.vertices, problem)
        active, active_indices = _extract_constrained_components(rest, constrained_indices, notes)
        constrained_indices = np.searchsorted(active_indices, constrained_indices)
        initial_vertices = active.vertices @ problem.handles.rotation.T + problem.handles.translation
        proxy_indices, proxy_faces = compute_decimation_indices(active, ERROR_PROXY_FACE_COUNT)
        try:
            triangulation = _remove_negative_weights(active, notes)
            trace = self._collect_iterates(
                self.generate_iterates(triangulation, constrained_indices, targets, initial_vertices),
                initial_vertices,
                proxy_indices,
                problem.steps,
                notes,
            )
        except RuntimeError as error:
            raise DivergedError(
                f"The classical solver failed on this mesh ({error}). Remesh it first."
            ) from None

        if problem.record_errors and np.isfinite(trace.vertices).all():
            proxy = Mesh(active.vertices[proxy_indices], proxy_faces)
            add_error_columns(trace.history, proxy, lambda row: trace.proxy_iterates[row])
        posed = rest.vertices.copy()
        posed[active_indices] = trace.vertices
        deformation = Deformation(VertexMap.of(rest, posed), *normalization)
        metrics = {"iterations": trace.history[-1]["step"]}
        return Solution(deformation, metrics, notes, history=trace.history)


class Elastic(Arap):
    """ARAP with the spokes-and-rims energy (Chao et al. 2010)."""

    def generate_iterates(
        self, mesh: Mesh, constrained_indices: Array, targets: Array, initial_vertices: Array
    ) -> Iterator[Array]:
        energy = igl.ARAP_ENERGY_TYPE_SPOKES_AND_RIMS
        return iterate_libigl_arap(mesh, constrained_indices, targets, initial_vertices, energy)


@dataclass
class SmoothRotationArap(Arap):
    """Smooth-rotation ARAP (Levi and Gotsman 2015)."""

    smoothing: Annotated[Weight, "alpha, the weight of the difference between neighboring rotations"] = 0.01

    def generate_iterates(
        self, mesh: Mesh, constrained_indices: Array, targets: Array, initial_vertices: Array
    ) -> Iterator[Array]:
        return iterate_smooth_rotation_arap(
            mesh, constrained_indices, targets, initial_vertices, self.smoothing
        )
