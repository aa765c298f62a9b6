"""Compare poses from a few handles with a rig's poses, for iarap, libigl's ARAP and the paper's map.

Error: the mean distance from the rig's pose over the vertices that it moves, in % of their mean displacement.
Stray: the largest displacement of a vertex that the rig leaves static, in % of the rig's largest one.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from common import print_header, print_row
from rigs import BoneRotations, Rig, build_deer_rig, build_person_rig

import iarap
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh
from iarap.rendering import layout, rasterizer
from iarap.rendering.cameras import Camera

PERSON_PINS = ["hips", "head", "foot"]
DEER_PINS = ["trunk", "hoof", "hind hoof"]
# For each pose: the rig's builder, its bone rotations, and the bones that get a handle on both sides.
POSES = {
    "raise an arm": (build_person_rig, {"upper arm": (0, 0, 80)}, [*PERSON_PINS, "hand"]),
    "wave": (build_person_rig, {"upper arm": (-40, 0, 25), "forearm": (-85, 0, 0)}, [*PERSON_PINS, "hand"]),
    "step": (build_person_rig, {"thigh": (-50, 0, 0), "shin": (60, 0, 0)}, PERSON_PINS),
    "kick back": (build_person_rig, {"thigh": (15, 0, 0), "shin": (80, 0, 0)}, PERSON_PINS),
    "paw the ground": (build_deer_rig, {"arm": (-55, 0, 0), "cannon": (85, 0, 0)}, DEER_PINS),
    "lift a hind leg": (build_deer_rig, {"thigh": (25, 0, 0), "shank": (-65, 0, 0)}, DEER_PINS),
    "graze": (build_deer_rig, {"neck": (70, 0, 0)}, [*DEER_PINS, "head"]),
}
METHODS = {"iarap": (), "With joints": (), "libigl": ("model=arap",), "The paper's map": ("model=mlp",)}
MIN_MOVED_FRACTION = 0.02  # of the largest displacement, for a vertex to count as moved
MAX_STATIC_FRACTION = 1e-4  # likewise, for it to count as static
JOINT_EXCLUSION_RADIUS = 2.5  # in joint radii; vertices this close to a rotated joint are not static


def compute_errors(
    rig: Rig, rotations: BoneRotations, expected: np.ndarray, posed: np.ndarray
) -> tuple[float, float]:
    """Return the error and the stray of `posed` (V, 3), where `rig` gives `expected` for `rotations`."""
    displacements = compute_norms(expected - rig.vertices)
    distances = compute_norms(posed - expected)
    is_moved = displacements > MIN_MOVED_FRACTION * displacements.max()
    is_static = displacements < MAX_STATIC_FRACTION * displacements.max()
    for joint in map(rig.build_joint, rotations):
        is_static &= compute_norms(rig.vertices - joint["center"]) > JOINT_EXCLUSION_RADIUS * joint["radius"]
    moved_error = 100 * distances[is_moved].sum() / displacements[is_moved].sum()
    static_error = 100 * distances[is_static].max() / displacements.max()
    return moved_error, static_error


def build_handles(rig: Rig, rotations: BoneRotations, bone_names: list[str]) -> list[dict]:
    """Return a handle for each of `bone_names`, and another for its mirror image unless it is central."""
    handles = []
    for name in bone_names:
        handles.append(rig.build_handle(name, rotations))
        if not rig.is_central(name):
            handles.append(rig.build_handle(name, rotations, is_left=False))
    return handles


def format_scores(scores: Iterable[float]) -> str:
    return ", ".join(f"{score:.1f}" for score in scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--poses", nargs="+", choices=POSES, default=list(POSES))
    parser.add_argument("--picture", type=Path, help="render every pose to this PNG")
    arguments = parser.parse_args()
    rigs = {build_rig: build_rig() for build_rig in (build_person_rig, build_deer_rig)}
    rows = []
    panels = []
    print_header("Pose", *(f"{method}: error, stray, seconds" for method in arguments.methods))
    for name in arguments.poses:
        build_rig, rotations, handle_bones = POSES[name]
        rig = rigs[build_rig]
        expected = rig.compute_pose(rotations)
        handles = build_handles(rig, rotations, handle_bones)
        row = []
        vertices_by_title = {f"The rig: {name}": expected}
        for method in arguments.methods:
            document = {"handles": handles}
            if method == "With joints":
                document["joints"] = [rig.build_joint(bone) for bone in rotations]
            result = iarap.deform((rig.vertices, rig.faces), document, *METHODS[method])
            row.append(
                [*compute_errors(rig, rotations, expected, result.vertices), result.metrics["seconds"]]
            )
            vertices_by_title[method] = result.vertices
        rows.append(row)
        print_row(name, *map(format_scores, row))
        camera = Camera.from_best_view([expected, rig.vertices], expected - rig.vertices)
        for title, vertices in vertices_by_title.items():
            panels.append((title, rasterizer.render_mesh(Mesh(vertices, rig.faces), camera)[0]))
    print_row("Mean", *map(format_scores, np.mean(rows, 0)))
    if arguments.picture:
        layout.compose_panel_grid(panels, 1 + len(arguments.methods)).save(arguments.picture)


if __name__ == "__main__":
    main()
