"""Precomputation and caching of the solver data that is independent of the handles' motions."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from iarap.geometry.arrays import Array
from iarap.geometry.bounds import MAX_NORMALIZED_COORDINATE
from iarap.geometry.mesh.core import Armature, Mesh
from iarap.geometry.mesh.remeshing import TrackedMesh
from iarap.geometry.patches.disks import DiskSettings
from iarap.solvers.graph.attachments import find_attachments
from iarap.solvers.graph.clusters import (
    SurfaceClusters,
    cluster_surface,
    compute_cluster_size,
    subdivide_proxy,
)
from iarap.solvers.graph.curve_skeleton import extract_curve_skeleton
from iarap.solvers.graph.deformation_graph import DeformationGraph, build_deformation_graph, find_creases
from iarap.solvers.graph.energy import SurfaceOperators, VolumeTerm, build_agreement_matrix
from iarap.solvers.graph.handle_points import (
    HandlePoints,
    Refinement,
    compute_graded_sizing,
    locate_handles,
    refine_clusters,
)
from iarap.solvers.graph.hints import (
    collect_marked_joints,
    compute_cluster_stiffness,
    compute_point_stiffness,
    find_rigid_components,
    scale_joint_stiffness,
)
from iarap.solvers.graph.imported_rig import import_rig
from iarap.solvers.graph.joints import MarkedJoints
from iarap.solvers.graph.kinematics import InverseKinematics, Pins
from iarap.solvers.graph.medial_spheres import MedialSpheres, compute_medial_spheres
from iarap.solvers.graph.patches import build_patch_vectors
from iarap.solvers.graph.proxy import CanonicalFrame, build_proxy, canonicalize_mesh, select_foreground
from iarap.solvers.graph.rig import (
    Rig,
    build_residual_extension,
    build_rig,
    select_pins,
    select_shared_attachments,
)
from iarap.solvers.graph.settings import GraphSettings
from iarap.solvers.graph.skeleton import Anatomy, analyze_unrooted_anatomy

if TYPE_CHECKING:
    from iarap.handles.constraints import Constraint
    from iarap.handles.hints import Hints

CACHE_SIZE = 2  # results of each stage
MAX_PROXY_FACES = 60_000
WELD_DISTANCE = 0.01  # of the median edge length
MAX_SURFACE_STIFFNESS = 1000.0


class Foreground(NamedTuple):
    """The posed components in their canonical frame, and the remaining ones in input coordinates."""

    frame: CanonicalFrame
    clusters: SurfaceClusters
    spheres: MedialSpheres
    background: Mesh


@dataclass(frozen=True, eq=False)
class Precomputation:
    """The input of `solve_graph`, valid for any motions of handles with the same selections."""

    settings: GraphSettings
    frame: CanonicalFrame
    background: Mesh
    is_unreferenced: Array  # (V,) the input vertices that belong to no face
    clusters: SurfaceClusters
    attachments: Array  # (E, 2) clusters of different components that move together
    rig: Rig
    graph: DeformationGraph
    operators: SurfaceOperators
    stiffness: Array  # (C,) the user's factors
    is_rigid: Array  # (K,) the components that get one rigid motion after the solve
    points: HandlePoints
    pin_indices: Array  # the handle points that constrain the skeleton
    kinematics: InverseKinematics

    @cached_property
    def extend_residuals(self) -> Callable[[Array], Array]:
        """The function that extends residuals (N, 3) at the handle points to the nearby clusters (C, 3)."""
        cluster_handles = self.points.label_clusters(self.clusters.cluster_count)
        is_shared = select_shared_attachments(self.rig, self.attachments, cluster_handles)
        edges = np.vstack([self.clusters.edges, self.attachments[is_shared]])
        radii = np.maximum(self.rig.weights @ self.rig.skeleton.radii, self.clusters.sizes)
        return build_residual_extension(
            self.clusters, edges, self.points.clusters, self.settings.handle_blend * radii
        )

    @cached_property
    def vertex_clusters(self) -> Array:
        """(V,) the cluster of each input vertex, or -1 if it is in the background or in no face."""
        return self.clusters.fine.gather_source_values(self.clusters.labels)


def _build_foreground(proxy: TrackedMesh, is_foreground: Array, cluster_count: int) -> Foreground:
    selected = proxy.select_vertices(np.flatnonzero(is_foreground))
    frame = CanonicalFrame.from_points(selected.mesh.vertices)
    selected = canonicalize_mesh(selected, frame)
    size = compute_cluster_size(selected.mesh, cluster_count)
    fine = subdivide_proxy(selected, lambda points: np.full(len(points), size))
    clusters = cluster_surface(fine, np.full(len(fine.mesh.vertices), size))
    background = proxy.select_vertices(np.flatnonzero(~is_foreground)).mesh
    return Foreground(frame, clusters, compute_medial_spheres(clusters), background)


def _build_surface_operators(
    clusters: SurfaceClusters, graph: DeformationGraph, stiffness: Array, disks: DiskSettings, seed: int
) -> SurfaceOperators:
    weights = clusters.areas / clusters.areas.sum() * np.minimum(stiffness, MAX_SURFACE_STIFFNESS)
    cluster_matrix = graph.build_displacement_matrix(clusters.centers, np.arange(clusters.cluster_count))
    centroid = np.average(clusters.centers, 0, clusters.areas)
    unit_length = np.abs(clusters.centers - centroid).max() / MAX_NORMALIZED_COORDINATE + 1e-9
    patches = build_patch_vectors(clusters, graph, disks, unit_length, seed)
    agreement = build_agreement_matrix(clusters, graph, weights)
    return SurfaceOperators(
        csr_array(cluster_matrix), patches, VolumeTerm(clusters, cluster_matrix), agreement, weights
    )


class Precomputer:
    """Builds the `Precomputation` of one mesh, and caches the result of each stage by its inputs."""

    def __init__(
        self,
        mesh: Mesh,
        armature: Armature | None = None,
        settings: GraphSettings | None = None,
        disks: DiskSettings | None = None,
        seed: int = 0,
    ) -> None:
        """Build the proxy of `mesh`, which all stages start from.

        Args:
            mesh: The shape, in input coordinates.
            armature: The input file's skeleton and skin weights, which replace the computed ones.
            settings: The solver's settings, or None for the defaults.
            disks: The patch settings, or None for the defaults.
            seed: Seeds the patches.
        """
        self.mesh = mesh
        self.armature = armature
        self.settings = settings or GraphSettings()
        self.disks = disks or DiskSettings()
        self.seed = seed
        self.proxy = build_proxy(mesh, MAX_PROXY_FACES, WELD_DISTANCE)
        self._caches: defaultdict[str, dict[Hashable, Any]] = defaultdict(dict)

    def _run_stage[T](self, name: str, inputs: Sequence[Any], compute: Callable[[], T]) -> T:
        """Return the cached result of stage `name` for `inputs`. On a cache miss, call `compute`."""
        key = tuple(value.tobytes() if isinstance(value, np.ndarray) else value for value in inputs)
        cache = self._caches[name]
        cache[key] = cache.pop(key) if key in cache else compute()
        if len(cache) > CACHE_SIZE:
            del cache[next(iter(cache))]
        return cache[key]

    def _get_anatomy(self, foreground: Foreground, attachments: Array) -> Anatomy:
        clusters = foreground.clusters

        def compute_anatomy() -> Anatomy:
            curves = extract_curve_skeleton(clusters, foreground.spheres, attachments, self.settings)
            return analyze_unrooted_anatomy(curves, clusters.areas, clusters.sizes.max(), self.settings)

        return self._run_stage("anatomy", [clusters, attachments], compute_anatomy)

    def _get_rig(
        self, foreground: Foreground, refinement: Refinement, attachments: Array, marks: MarkedJoints
    ) -> Rig:
        """Return the imported or the computed rig. `attachments` (E, 2) refer to the unrefined clusters."""
        clusters = refinement.clusters

        def compute_rig() -> Rig:
            edges = np.vstack([clusters.edges, refinement.children[attachments]])
            if self.armature:
                imported = import_rig(
                    self.armature, self.mesh, clusters, edges, foreground.frame, marks, self.settings
                )
                if imported:
                    return imported
            anatomy = self._get_anatomy(foreground, attachments)
            cluster_nodes = anatomy.curves.cluster_nodes[refinement.parents]
            return build_rig(clusters, edges, anatomy, cluster_nodes, marks, self.settings)

        return self._run_stage("rig", [clusters, attachments, *marks], compute_rig)

    def _get_graph_and_operators(
        self, foreground: Foreground, refinement: Refinement, rig: Rig, attachments: Array, stiffness: Array
    ) -> tuple[DeformationGraph, SurfaceOperators]:
        """Return the deformation graph and its energy operators. Nodes extend across `attachments` (E, 2)."""
        settings = self.settings
        clusters = refinement.clusters

        def build_graph_and_operators() -> tuple[DeformationGraph, SurfaceOperators]:
            is_crease = find_creases(clusters, foreground.spheres.normals[refinement.parents])
            factors = np.select(
                [is_crease, rig.is_on_joint], [settings.crease_spacing, settings.joint_spacing], 1
            )
            spacings = settings.spacing * factors * clusters.sizes
            graph = build_deformation_graph(clusters, attachments, spacings)
            return graph, _build_surface_operators(clusters, graph, stiffness, self.disks, self.seed)

        return self._run_stage("surface", [rig, attachments, stiffness], build_graph_and_operators)

    def build_precomputation(self, constraints: Sequence[Constraint], hints: Hints) -> Precomputation:
        """Return the input of `solve_graph` for the selections of `constraints`, and for `hints`."""
        settings = self.settings
        mask = select_foreground(self.proxy, constraints, settings.attachment_gap, settings.scenery_size)
        foreground = self._run_stage(
            "foreground", [mask], lambda: _build_foreground(self.proxy, mask, settings.cells)
        )
        frame, coarse, spheres, background = foreground
        is_moving = np.array([constraint.is_moving for constraint in constraints])
        points = locate_handles(coarse, frame, constraints)
        attachments = find_attachments(coarse, spheres, points, is_moving)

        sizing = compute_graded_sizing(coarse, points, np.flatnonzero(is_moving), settings.handle_resolution)
        refinement = self._run_stage("refinement", [coarse, sizing], lambda: refine_clusters(coarse, sizing))
        clusters = refinement.clusters
        if clusters is not coarse:
            points = locate_handles(clusters, frame, constraints)
        marks = collect_marked_joints(constraints, hints, frame, spheres)
        rig = self._get_rig(foreground, refinement, attachments, marks)
        attachments = refinement.children[attachments]

        stiffness = compute_cluster_stiffness(clusters, frame, hints)
        is_rigid = find_rigid_components(clusters, points, stiffness, settings.rigid_size)
        stiffness[is_rigid[clusters.component_labels]] = 1
        is_shared = select_shared_attachments(rig, attachments, points.label_clusters(clusters.cluster_count))
        surface_stiffness = stiffness * compute_point_stiffness(clusters, points)
        graph, operators = self._get_graph_and_operators(
            foreground, refinement, rig, attachments[is_shared], surface_stiffness
        )

        pin_indices, pin_bones = select_pins(rig, clusters, attachments, points)
        pins = Pins(
            bones=pin_bones,
            positions=points.positions[pin_indices],
            handle_indices=points.handle_indices[pin_indices],
            is_rigid=np.array([constraint.handle.targets is None for constraint in constraints]),
        )
        return Precomputation(
            settings=settings,
            frame=frame,
            background=background,
            is_unreferenced=self.proxy.vertex_map < 0,
            clusters=clusters,
            attachments=attachments,
            rig=rig,
            graph=graph,
            operators=operators,
            stiffness=stiffness,
            is_rigid=is_rigid,
            points=points,
            pin_indices=pin_indices,
            kinematics=InverseKinematics(scale_joint_stiffness(rig, clusters, stiffness), pins, settings),
        )
