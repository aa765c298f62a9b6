"""Pose real characters from their pelvis and extremities, and compare with frames of their animations.

The data directory holds one NAME.npz for each character. docs/benchmarks.md describes them.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import print_header, print_row
from joblib import Parallel, delayed
from scipy.spatial.transform import Rotation

import iarap
from iarap.geometry.arrays import Array, compute_norms, segment_mean
from iarap.geometry.mesh.core import Mesh, sample_faces
from iarap.geometry.transforms.rigid import fit_rotations

METHODS = {"graph": (), "joints": (), "arap": ("model=arap",), "mlp": ("model=mlp",)}
SAMPLE_COUNT = 40_000
MIN_PART_SAMPLES = 20
# A pose counts as broken if it exceeds either limit, in percent.
MAX_ERROR = 75
MAX_DISTORTION = 15


class Case(NamedTuple):
    """A mesh, and the pose that its rig gives it."""

    mesh: Mesh
    expected: Array  # (V, 3)
    joints: Array  # (J, 3)
    handle_labels: Array  # (V,) -1 for a free vertex
    part_labels: Array  # (V,) the dominant bone, or -1


def read_cases(path: Path) -> Iterator[Case]:
    """Yield a case from rest to each frame in `path`, and one from the second frame to rest."""
    data = np.load(path)
    shapes = np.vstack([data["vertices"][None], data["poses"]]).astype(float)
    transitions = [(0, index, 0) for index in range(1, len(shapes))] + [(2, 0, 1)]
    for start, end, joint_set in transitions:
        mesh = Mesh(shapes[start], data["faces"])
        yield Case(mesh, shapes[end], data["joints"][joint_set], data["labels"], data["parts"])


def fit_rigid_motions(labels: Array, source: Array, target: Array) -> tuple[Array, Array]:
    """Return each label's rotation (L, 3, 3) from `source` (N, 3) to `target`, and the residuals (N,)."""
    source = source - segment_mean(labels, source)[labels]
    target = target - segment_mean(labels, target)[labels]
    rotations = fit_rotations(segment_mean(labels, target[:, :, None] * source[:, None]))
    return rotations, compute_norms(np.matvec(rotations[labels], source) - target)


def build_handles(case: Case) -> list[dict]:
    """Return a handle for each label, with the rigid motion that best fits its expected positions."""
    handles = []
    for label in np.setdiff1d(case.handle_labels, -1):
        indices = np.flatnonzero(case.handle_labels == label)
        source = case.mesh.vertices[indices]
        target = case.expected[indices]
        matrix = fit_rigid_motions(np.zeros(len(indices), int), source, target)[0][0]
        rotation_vector = Rotation.from_matrix(matrix).as_rotvec(degrees=True)
        handle = {"select": {"vertices": indices}, "translate": (target - source).mean(0)}
        if rotation_vector.any():
            handle["rotate"] = {"axis": rotation_vector, "degrees": compute_norms(rotation_vector)}
        handles.append(handle)
    return handles


def measure_pose(case: Case, posed: Array) -> tuple[float, float]:
    """Return the error and the distortion of `posed` (V, 3), in percent, on samples of the free surface."""
    rng = np.random.default_rng(0)
    corners = sample_faces(case.mesh, SAMPLE_COUNT, rng)
    corners = corners[(case.handle_labels[corners] < 0).any(1)]
    weights = rng.dirichlet(np.ones(3), len(corners))
    rest = np.vecmat(weights, case.mesh.vertices[corners])
    expected = np.vecmat(weights, case.expected[corners])
    actual = np.vecmat(weights, posed[corners])
    error = compute_norms(actual - expected).sum() / compute_norms(expected - rest).sum()

    nearest_vertices = corners[np.arange(len(corners)), weights.argmax(1)]
    parts = case.part_labels[nearest_vertices] + 1
    is_scored = (parts > 0) & (np.bincount(parts)[parts] >= MIN_PART_SAMPLES)
    parts = parts[is_scored]
    expected = expected[is_scored]
    actual = actual[is_scored]
    radii = segment_mean(parts, compute_norms(expected - segment_mean(parts, expected)[parts]))
    distortion = np.mean(fit_rigid_motions(parts, expected, actual)[1] / radii[parts])
    return 100 * error, 100 * distortion


def score_character(path: Path, method: str) -> list[tuple[float, float, float]]:
    """Return the error, the distortion and the seconds of each case. A job that fails counts as no motion."""
    scores = []
    for case in read_cases(path):
        vertices = case.mesh.vertices
        is_inside = ((case.joints > vertices.min(0)) & (case.joints < vertices.max(0))).all(1)
        joints = [{"center": center} for center in case.joints[is_inside] if method == "joints"]
        try:
            result = iarap.deform(
                case.mesh, {"handles": build_handles(case), "joints": joints}, *METHODS[method]
            )
            scores.append((*measure_pose(case, result.vertices), result.metrics["seconds"]))
        except iarap.InputError, iarap.DivergedError:
            scores.append((*measure_pose(case, vertices), np.nan))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    paths = sorted(arguments.data_directory.glob("*.npz"))
    print_header("Method", "Error", "Distortion", "Broken (%)", "Median time (s)")
    for method in arguments.methods:
        scores = Parallel(-1)(delayed(score_character)(path, method) for path in paths)
        errors, distortions, seconds = np.vstack(scores).T
        is_broken = (errors > MAX_ERROR) | (distortions > MAX_DISTORTION)
        print_row(method, errors.mean(), distortions.mean(), 100 * is_broken.mean(), np.nanmedian(seconds))


if __name__ == "__main__":
    main()
