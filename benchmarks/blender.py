"""Play a glTF animation in Blender, measure its edge stretch, and compare it with iarap's frames.

Run it in a separate environment that has Blender as a module: `pip install bpy==4.5.18`.
"""

import argparse
from pathlib import Path

import bpy
import numpy as np
from common import print_header, print_row
from mathutils.kdtree import KDTree


def load_scene(path: Path) -> None:
    """Replace Blender's scene by the content of the PLY, OBJ or glTF file `path`."""
    bpy.ops.wm.read_factory_settings(use_empty=True)
    if path.suffix == ".ply":
        bpy.ops.wm.ply_import(filepath=str(path), forward_axis="NEGATIVE_Z", up_axis="Y")
    elif path.suffix == ".obj":
        bpy.ops.wm.obj_import(filepath=str(path))
    else:
        bpy.ops.import_scene.gltf(filepath=str(path), loglevel=40, disable_bone_shape=True)


def evaluate_frame(frame: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the world-space vertices (V, 3) and the edge lengths (E,) of all meshes at `frame`."""
    bpy.context.scene.frame_set(frame)
    all_vertices = []
    all_lengths = []
    for scene_object in bpy.context.evaluated_depsgraph_get().objects:
        if scene_object.type != "MESH":
            continue
        matrix = np.array(scene_object.matrix_world)
        local_vertices = np.array([vertex.co for vertex in scene_object.data.vertices])
        vertices = local_vertices @ matrix[:3, :3].T + matrix[:3, 3]
        edges = np.array([edge.vertices for edge in scene_object.data.edges], int).reshape(-1, 2)
        all_vertices.append(vertices)
        all_lengths.append(np.linalg.norm(vertices[edges[:, 0]] - vertices[edges[:, 1]], axis=1))
    return np.vstack(all_vertices), np.concatenate(all_lengths)


def compute_hausdorff_distance(points: np.ndarray, reference: np.ndarray) -> float:
    """Return the one-sided Hausdorff distance from `points` to `reference`, in % of the latter's diagonal."""
    tree = KDTree(len(reference))
    for index, point in enumerate(reference):
        tree.insert(point, index)
    tree.balance()
    max_distance = max(tree.find(point)[2] for point in points)
    return float(100 * max_distance / np.linalg.norm(np.ptp(reference, axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="an animated glTF file")
    parser.add_argument("frames", type=Path, nargs="*", help="the frame files that iarap wrote, in order")
    arguments = parser.parse_args()
    load_scene(arguments.file)
    last_frame = round(max(action.frame_range[1] for action in bpy.data.actions))
    geometry_by_frame = {frame: evaluate_frame(frame) for frame in (0, last_frame // 2, last_frame)}
    _, rest_lengths = geometry_by_frame[0]
    print_header("Frame", "Largest stretch", "Largest gap (%)")
    for frame, (vertices, lengths) in geometry_by_frame.items():
        distance: float | str = ""
        if arguments.frames:
            load_scene(arguments.frames[frame])
            reference, _ = evaluate_frame(0)
            distance = compute_hausdorff_distance(vertices, reference)
        max_stretch = float((lengths / np.maximum(rest_lengths, 1e-12)).max())
        print_row(frame, max_stretch, distance)


if __name__ == "__main__":
    main()
