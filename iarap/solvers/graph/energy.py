"""The surface energy as a function of the deformation graph's coefficients, with its gradient.

Its terms are patch ARAP, normals, thickness, volume, node agreement and point springs. The patch terms store
vectors as columns, (3, N), which is faster.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, triu, vstack

from iarap.geometry.arrays import Array, compute_norms, segment_mean
from iarap.geometry.graphs import factorize_matrix
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.topology import build_boundary_caps
from iarap.solvers.graph.clusters import SurfaceClusters
from iarap.solvers.graph.deformation_graph import DeformationGraph
from iarap.solvers.graph.patches import PatchVectors
from iarap.solvers.graph.settings import GraphSettings

COLLAPSE_AREA = 0.5  # as a fraction of a patch's rest area
MAX_HOLE_FRACTION = 0.1  # of a component's area; with more it is a sheet and has no volume
MIN_THICKNESS = 0.4  # volume over area, in clusters; the clusters do not resolve a thinner shell
SHELL_THICKNESS = 1.1  # in clusters; the nodes' agreement resists bending as a shell this thick would


def compute_column_cross_products(a: Array, b: Array) -> Array:
    """Return the cross products (3, N) of the columns of `a` and `b` (3, N)."""
    return np.stack([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def compute_column_dot_products(a: Array, b: Array) -> Array:
    """Return the dot products (N,) of the columns of `a` and `b` (3, N)."""
    return np.einsum("in,in->n", a, b)


def compute_unit_normals(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the unit normals (3, N) of tangents `first` and `second` (3, N), and their areas (N,)."""
    products = compute_column_cross_products(first, second)
    areas = np.sqrt(compute_column_dot_products(products, products) + 1e-12)
    return products / areas, areas


def compute_arap_residuals(first: Array, second: Array, normals: Array) -> tuple[Array, Array]:
    """Subtract the nearest rotation from the images `first` and `second` (3, N) of two orthonormal tangents.

    `normals` (3, N) are their unit normals. Half the sum of the squared residuals is Eq. 7 on a flat
    patch, and the residuals are its gradient.
    """
    tangents = first + compute_column_cross_products(second, normals)
    tangents /= np.sqrt(compute_column_dot_products(tangents, tangents) + 1e-24)
    return first - tangents, second - compute_column_cross_products(normals, tangents)


def attenuate_normals(normals: Array, areas: Array) -> Array:
    """Scale unit `normals` (3, N) to zero as their `areas` (N,) vanish, so that they flip continuously."""
    return normals * np.minimum(areas / COLLAPSE_AREA, 1)


def backpropagate_normals(
    first: Array, second: Array, normals: Array, areas: Array, gradients: Array
) -> tuple[Array, Array]:
    """Backpropagate `gradients` (3, N) through `attenuate_normals` to the tangents `first` and `second`."""
    projected = gradients - normals * (
        compute_column_dot_products(normals, gradients) * (areas > COLLAPSE_AREA)
    )
    projected /= np.maximum(areas, COLLAPSE_AREA)
    return compute_column_cross_products(second, projected), compute_column_cross_products(projected, first)


def compute_cone_volumes(points: Array, faces: Array) -> tuple[Array, Array]:
    """Return the signed volume (F,) between each of `faces` and the origin, and its area vector (3, F).

    `points` are (3, V) and `faces` are (3, F). On a closed mesh, the gradient of the total volume at a vertex
    is a third of the area vectors around it.
    """
    a, b, c = (points.take(corners, 1) for corners in faces)
    area_vectors = compute_column_cross_products(b - a, c - a) / 2
    return compute_column_dot_products(area_vectors, a) / 3, area_vectors


class VolumeTerm:
    """The sum over closed components of weight * area * (volume / rest volume - 1)². Holes are capped."""

    def __init__(self, clusters: SurfaceClusters, displacement_matrix: csr_array) -> None:
        """`displacement_matrix` (C, 4 J) maps the graph's coefficients to displacements of `clusters`."""
        labels = clusters.component_labels
        cap_faces, extension = build_boundary_caps(Mesh(clusters.centers, clusters.faces))
        faces = np.vstack([clusters.faces, cap_faces])
        self.faces = faces.T
        self.face_labels = labels[faces[:, 0]]
        self.component_count = labels.max() + 1
        self.rest_points = extension @ (clusters.centers - segment_mean(labels, clusters.centers)[labels])
        self.matrix = extension @ displacement_matrix
        entries = faces.ravel(), np.arange(faces.size) // 3
        self.corner_matrix = csr_array(
            (np.full(faces.size, 1 / 3), entries), (len(self.rest_points), len(faces))
        )

        self.rest_volumes, area_vectors = self._compute_volumes(self.rest_points)
        face_areas = compute_norms(area_vectors.T)
        areas = self._sum_face_values(face_areas)
        hole_areas = self._sum_face_values(face_areas * (np.arange(len(faces)) >= len(clusters.faces)))
        is_closed = hole_areas < MAX_HOLE_FRACTION * areas
        is_closed &= np.abs(self.rest_volumes) > MIN_THICKNESS * clusters.sizes.max() * areas
        self.scales = np.divide(areas, self.rest_volumes**2, out=np.zeros(len(areas)), where=is_closed)

    def _sum_face_values(self, values: Array) -> Array:
        return np.bincount(self.face_labels, values, self.component_count)

    def _compute_volumes(self, points: Array) -> tuple[Array, Array]:
        """Return the components' volumes (K,) and the faces' area vectors (3, F) at `points`."""
        volumes, area_vectors = compute_cone_volumes(np.ascontiguousarray(points.T), self.faces)
        return self._sum_face_values(volumes), area_vectors

    def _backpropagate_volumes(self, volume_gradients: Array, area_vectors: Array) -> Array:
        return self.matrix.T @ (self.corner_matrix @ (volume_gradients[self.face_labels] * area_vectors).T)

    def evaluate_with_gradient(self, coefficients: Array, weights: Array) -> tuple[float, Array]:
        """Return the energy and its gradient (4 J, 3) at `coefficients`, with component `weights` (K,)."""
        volumes, area_vectors = self._compute_volumes(self.rest_points + self.matrix @ coefficients)
        changes = volumes - self.rest_volumes
        factors = weights * self.scales
        return float(factors @ changes**2), self._backpropagate_volumes(2 * factors * changes, area_vectors)

    def compute_hessian_factor(self, coefficients: Array, weights: Array) -> Array:
        """Return v (4 J, 3) such that v vᵀ is the Gauss-Newton Hessian of the largest component's term."""
        factors = weights * self.scales
        is_largest = np.arange(len(factors)) == (factors * self.rest_volumes**2).argmax()
        area_vectors = self._compute_volumes(self.rest_points + self.matrix @ coefficients)[1]
        return self._backpropagate_volumes(is_largest * np.sqrt(2 * factors), area_vectors)


class SurfaceOperators(NamedTuple):
    """The matrices, patches and weights of the surface energy that do not depend on the handles."""

    cluster_matrix: csr_array  # (C, 4 J) from coefficients to the displacements of the clusters
    patches: PatchVectors
    volume: VolumeTerm
    agreement: csr_array  # (4 J, 4 J) a quadratic form
    weights: Array  # (C,) the fraction of the area, times the user's stiffness


class PointTerm(NamedTuple):
    """The sum of weights * |matrix @ coefficients - displacements|²."""

    matrix: csr_array  # (N, 4 J)
    displacements: Array  # (N, 3)
    weights: Array  # (N,)


def build_agreement_matrix(clusters: SurfaceClusters, graph: DeformationGraph, weights: Array) -> csr_array:
    """Return the quadratic form (4 J, 4 J) that penalizes differences between overlapping nodes.

    A difference of their displacements at the midpoint counts as a strain, and a difference of their
    Jacobians as bending. Each pair is weighted by the `weights` (C,) of the clusters that both cover.
    """
    blend = graph.compute_weights(clusters.centers, np.arange(clusters.cluster_count))
    overlaps = triu(blend.T @ diags_array(weights) @ blend, 1).tocoo()
    pairs = np.column_stack(overlaps.coords)
    midpoints = graph.centers[pairs].mean(1)
    scales = 1 / graph.radii[pairs].min(1)
    thickness = SHELL_THICKNESS * clusters.sizes.max()
    blocks = np.zeros((len(pairs), 4, 2, 4))
    for side, sign in enumerate((1, -1)):
        nodes = pairs[:, side]
        blocks[:, :3, side, :3] = (sign * thickness * scales / graph.radii[nodes])[:, None, None] * np.eye(3)
        offsets = (midpoints - graph.centers[nodes]) / graph.radii[nodes, None]
        blocks[:, 3, side] = (sign * scales)[:, None] * np.c_[offsets, np.ones(len(pairs))]
    columns = (4 * pairs[:, None, :, None] + np.arange(4)).repeat(4, 1)
    shape = 4 * len(pairs), 4 * graph.node_count
    differences = csr_array((blocks.ravel(), columns.ravel(), 8 * np.arange(shape[0] + 1)), shape)
    differences.eliminate_zeros()
    return csr_array(differences.T @ diags_array(overlaps.data.repeat(4)) @ differences)


def transform_patch_vectors(patches: PatchVectors, coefficients: Array) -> list[Array]:
    """Return the vectors of `patches` under `coefficients` (4 J, 3).

    They are the first tangents (3, P), second tangents (3, P), normals (3, D) and chords (3, D).
    """
    changes = np.stack([patches.matrix @ column for column in coefficients.T.astype(np.float32, order="C")])
    vectors = patches.rest.T.astype(np.float32, order="C") + changes
    count = len(patches.clusters)
    return np.split(vectors, [count, 2 * count, 2 * count + len(patches.chord_weights)], 1)


class SurfaceEnergy:
    """The sum of the terms in docs/method.md. After a call, `terms` holds their values."""

    def __init__(
        self,
        operators: SurfaceOperators,
        point_terms: list[PointTerm],
        springs: PointTerm,
        patch_factors: Array,
        volume_factors: Array,
        settings: GraphSettings,
    ) -> None:
        """Assemble the energy.

        Args:
            operators: The parts that do not depend on the handles.
            point_terms: The quadratic terms: the handles and the skinned pose.
            springs: The attachments, whose cost is linear above the knee.
            patch_factors: (C,) factors on each cluster's ARAP term.
            volume_factors: (K,) factors on each component's volume term.
            settings: The weights of the terms.
        """
        self.settings = settings
        self.springs = springs
        self.patches = operators.patches
        self.volume = operators.volume
        self.volume_weights = settings.volume * volume_factors
        clusters = self.patches.clusters
        self.patch_weights = (operators.weights * patch_factors)[clusters].astype(np.float32)
        depth_count = len(self.patches.chord_weights)
        depth_weights = operators.weights[clusters[:depth_count]] * len(clusters) / max(depth_count, 1)
        self.normal_weights = (settings.normal * depth_weights).astype(np.float32)
        chord_weights = settings.thickness * depth_weights * self.patches.chord_weights
        self.chord_weights = chord_weights.astype(np.float32)

        matrix = vstack([term.matrix for term in point_terms], "csr")
        displacements = np.vstack([term.displacements for term in point_terms])
        weights = np.concatenate([term.weights for term in point_terms])
        weighted = csr_array((diags_array(weights) @ matrix).T)
        self.quadratic = csr_array(weighted @ matrix + settings.agreement * operators.agreement)
        self.linear = weighted @ displacements
        self.constant = weights @ compute_norms(displacements) ** 2
        self.terms: dict[str, float] = {}
        self._residual_weights = self.patch_weights

    def _evaluate_patches(self, coefficients: Array) -> Array:
        """Store the patch energies at `coefficients` in `terms`, and return their gradient (4 J, 3)."""
        knee = self.settings.knee
        first, second, mapped_normals, chords = transform_patch_vectors(self.patches, coefficients)
        normals, areas = compute_unit_normals(first, second)
        residuals = compute_arap_residuals(first, second, normals)
        squared_strains = sum(compute_column_dot_products(residual, residual) for residual in residuals) / 2
        roots = np.sqrt(squared_strains + knee**2)
        costs = squared_strains * (2 * knee / (roots + knee) + self.settings.hardening)
        self._residual_weights = self.patch_weights * (knee / roots + self.settings.hardening)
        tangent_gradients = [residual * self._residual_weights for residual in residuals]

        deep = np.s_[..., : len(self.normal_weights)]
        attenuated = attenuate_normals(normals[deep], areas[deep])
        tilts = mapped_normals - attenuated
        swellings = compute_column_dot_products(chords, attenuated) - 1
        tilt_gradients = 2 * self.normal_weights * tilts
        swelling_gradients = 2 * self.chord_weights * swellings
        normal_gradients = swelling_gradients * chords - tilt_gradients
        parts = backpropagate_normals(first[deep], second[deep], normals[deep], areas[deep], normal_gradients)
        for total, part in zip(tangent_gradients, parts, strict=True):
            total[deep] += part

        depth = (tilt_gradients * tilts).sum(dtype=float) + (swelling_gradients * swellings).sum(dtype=float)
        self.terms = {"arap": float((self.patch_weights * costs).sum(dtype=float)), "depth": float(depth) / 2}
        vector_gradients = np.hstack([*tangent_gradients, tilt_gradients, swelling_gradients * attenuated])
        return self.patches.matrix.T @ vector_gradients.T

    def _evaluate_springs(self, coefficients: Array) -> tuple[float, Array, Array]:
        """Return the spring energy at `coefficients`, its gradient (4 J, 3) and the residual weights (N,).

        The energy is linear in extensions above `settings.knee`.
        """
        knee = self.settings.knee
        extensions = self.springs.matrix @ coefficients
        roots = np.hypot(compute_norms(extensions), knee)
        weights = self.springs.weights * 2 * knee / roots
        cost = self.springs.weights @ (2 * knee * (roots - knee))
        return float(cost), self.springs.matrix.T @ (weights[:, None] * extensions), weights

    def __call__(self, coefficients: Array) -> tuple[float, Array]:
        """Return the energy and its gradient (4 J, 3) at `coefficients` (4 J, 3)."""
        gradient = self._evaluate_patches(coefficients)
        volume_cost, volume_gradient = self.volume.evaluate_with_gradient(coefficients, self.volume_weights)
        self.terms["volume"] = volume_cost
        half_gradient = self.quadratic @ coefficients - self.linear
        self.terms["ties"] = float(np.vdot(coefficients, half_gradient - self.linear) + self.constant)
        self.terms["attachment"], spring_gradient, _ = self._evaluate_springs(coefficients)
        return sum(self.terms.values()), gradient + volume_gradient + spring_gradient + 2 * half_gradient

    def build_preconditioner(self, coefficients: Array) -> Callable[[Array], Array]:
        """Return a linear solver for the Hessian at `coefficients`, with the patch rotations held fixed."""
        self._evaluate_patches(coefficients)
        weights = np.r_[self._residual_weights, self._residual_weights, 2 * self.normal_weights]
        rows = diags_array(np.sqrt(weights, dtype=float)) @ self.patches.matrix[: len(weights)]
        spring_weights = diags_array(np.sqrt(self._evaluate_springs(coefficients)[2]))
        rows = vstack([rows, spring_weights @ self.springs.matrix], "csr")
        hessian = rows.T @ rows + 2 * self.quadratic
        diagonal = hessian.diagonal()
        solve = factorize_matrix(hessian + diags_array(1e-7 * (diagonal + np.median(diagonal)) + 1e-12))
        # The volume adds one stiff direction, by the Sherman-Morrison formula.
        direction = self.volume.compute_hessian_factor(coefficients, self.volume_weights)
        response = solve(direction)
        correction = response / (1 + np.vdot(direction, response))
        return lambda gradient: solve(gradient) - np.vdot(response, gradient) * correction
