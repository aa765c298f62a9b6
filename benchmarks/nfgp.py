"""Bend, twist and pull a bar with NFGP and with the invertible map, and evaluate NFGP's energy on both."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trimesh
from common import print_header, print_row
from PIL import Image

import iarap
from iarap.formats.images import write_png
from iarap.geometry.mesh.core import Mesh, sample_surface
from iarap.jobs.deform_result import DeformationResult
from iarap.rendering import layout, rasterizer
from iarap.rendering.cameras import Camera
from iarap.training.losses.nfgp import build_shell_stencil, compute_shell_derivatives, compute_shell_energies

MOTIONS: dict[str, dict[str, Any]] = {
    "Bend": {"rotate": {"axis": [0, 0, 1], "degrees": 90}, "translate": [-0.68, 1.12, 0]},
    "Twist": {"rotate": {"axis": [1, 0, 0], "degrees": 90}},
    "Pull": {"translate": [0.8, 0, 0]},
}
METHODS = {"NFGP": "nfgp", "Invertible map": "invertible"}
METRICS = ("volume", "area", "handle_max")
BATCH_SIZE = 160  # points in a training batch of NFGP
BATCH_COUNT = 200


def build_bar() -> Mesh:
    box = trimesh.creation.box([2, 0.3, 0.3])
    for _ in range(5):
        box = box.subdivide()
    return Mesh(np.array(box.vertices), np.array(box.faces))


def build_bar_handles(motion: dict[str, Any]) -> dict[str, Any]:
    """Return handles that pin one end of the bar, and apply `motion` to the other."""
    pinned_end = {"select": {"box": [[-1.8, -1, -1], [-0.8, 1, 1]]}}
    moving_end = {"select": {"box": [[0.8, -1, -1], [1.8, 1, 1]]}} | motion
    return {"handles": [pinned_end, moving_end]}


@torch.no_grad()
def compute_stretching_energy(result: DeformationResult) -> float:
    """Return NFGP's stretching term for any invertible map, averaged over batches of its training size."""
    samples = sample_surface(result.shape.proxy, BATCH_SIZE * BATCH_COUNT, np.random.default_rng(0))
    points = torch.from_numpy(samples[0]).float()
    normals = torch.from_numpy(samples[1]).float()
    network = result.map.network
    stencils = build_shell_stencil(network(points))
    rest_stencils = network.inverse(stencils.flatten(0, 1)).reshape(len(points), -1, 3)
    jacobians, hessians = compute_shell_derivatives(rest_stencils, normals)
    batches = zip(
        jacobians.split(BATCH_SIZE), hessians.split(BATCH_SIZE), normals.split(BATCH_SIZE), strict=True
    )
    return float(np.mean([compute_shell_energies(*batch)[0].mean() for batch in batches]))


def render_result(result: DeformationResult) -> Image.Image:
    posed = Mesh(result.vertices, result.faces)
    camera = Camera.from_best_view([result.shape.mesh.vertices, posed.vertices])
    return rasterizer.render_mesh(posed, camera)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--also", nargs=2, type=Path, metavar=("SHAPE", "HANDLES"), help="an additional task")
    parser.add_argument("--picture", type=Path, help="render the posed bars to this PNG")
    arguments = parser.parse_args()
    tasks: dict[str, Any] = {
        name: (build_bar(), build_bar_handles(motion)) for name, motion in MOTIONS.items()
    }
    if arguments.also:
        shape_path, handles_path = arguments.also
        tasks[handles_path.stem] = (shape_path, handles_path)
    print_header("Task", "Method", "Volume (%)", "Area (%)", "Largest handle error", "NFGP's stretching")
    panels = []
    for method, model in METHODS.items():
        for name, (shape, handles) in tasks.items():
            result = iarap.deform(shape, handles, model=model)
            print_row(name, method, *map(result.metrics.get, METRICS), compute_stretching_energy(result))
            if name in MOTIONS:
                panels.append((f"{name}: {method}", render_result(result)))
    if arguments.picture:
        write_png(layout.compose_panel_grid(panels, len(MOTIONS)), arguments.picture)


if __name__ == "__main__":
    main()
