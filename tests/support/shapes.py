"""Small generated shapes, fields and handles for the tests."""

import numpy as np
import torch
import trimesh

from iarap.geometry.mesh.core import Mesh

FAST_OVERRIDES = ("steps=20", "data.pool=600")
# Pins one end of `make_bar()`, and rotates and lifts the other.
BEND_HANDLES = {
    "handles": [
        {"name": "root", "select": {"box": [[-2, -1, -1], [-0.8, 1, 1]]}},
        {
            "name": "tip",
            "select": {"box": [[0.8, -1, -1], [2, 1, 1]]},
            "rotate": {"axis": [0, 0, 1], "degrees": 30},
            "translate": [-0.08, 0.45, 0],
        },
    ]
}


def make_icosphere(subdivisions=3, radius=1.0):
    sphere = trimesh.creation.icosphere(subdivisions, radius)
    return Mesh(np.array(sphere.vertices), np.array(sphere.faces))


def make_bar():
    """Return a closed, subdivided box from -1 to 1 along x, with a thickness of 0.3."""
    box = trimesh.creation.box([2, 0.3, 0.3]).subdivide().subdivide().subdivide()
    return Mesh(np.array(box.vertices), np.array(box.faces))


def make_plane(count=12):
    """Return the square [-1, 1]^2 in the plane z = 0, as a grid of `count` x `count` vertices."""
    coordinates = np.linspace(-1, 1, count)
    x, y = np.meshgrid(coordinates, coordinates)
    vertices = np.c_[x.ravel(), y.ravel(), np.zeros(count * count)]
    cell_origins = np.arange(count * count).reshape(count, count)[:-1, :-1].reshape(-1, 1)
    lower_faces = cell_origins + np.array([0, 1, count + 1])
    upper_faces = cell_origins + np.array([0, count + 1, count])
    return Mesh(vertices, np.vstack([lower_faces, upper_faces]))


def make_tube(rings=41, sides=12, length=4.0, radius=0.2):
    """Return an open cylinder from 0 to `length` along x. Each ring has `sides` consecutive vertices."""
    angles = np.tile(np.arange(sides), rings) * 2 * np.pi / sides
    x = np.linspace(0, length, rings).repeat(sides)
    vertices = np.c_[x, radius * np.cos(angles), radius * np.sin(angles)]
    indices = np.arange(rings * sides).reshape(rings, sides)
    next_indices = np.roll(indices, -1, 1)  # within the same ring
    lower_faces = np.stack([indices[:-1], next_indices[:-1], next_indices[1:]], -1).reshape(-1, 3)
    upper_faces = np.stack([indices[:-1], next_indices[1:], indices[1:]], -1).reshape(-1, 3)
    return Mesh(vertices, np.vstack([lower_faces, upper_faces]))


def make_capped_tube(rings=41, length=4.0, radius=0.2):
    """Return `make_tube(rings, 16, length, radius)` with caps, whose centers are the last two vertices."""
    side_count = 16
    vertices, faces = make_tube(rings, side_count, length, radius)
    first_ring = np.arange(side_count)
    last_ring = len(vertices) - side_count + first_ring
    first_cap = np.c_[np.full(side_count, len(vertices)), np.roll(first_ring, -1), first_ring]
    last_cap = np.c_[np.full(side_count, len(vertices) + 1), last_ring, np.roll(last_ring, -1)]
    cap_centers = [[0, 0, 0], [length, 0, 0]]
    return Mesh(np.vstack([vertices, cap_centers]), np.vstack([faces, first_cap, last_cap]))


def translate_mesh(mesh, offset):
    return Mesh(mesh.vertices + offset, mesh.faces)


def concatenate_meshes(first, second):
    faces = np.vstack([first.faces, second.faces + len(first.vertices)])
    return Mesh(np.vstack([first.vertices, second.vertices]), faces)


def make_slab_handle(min_x, max_x, **options):
    """Return a handle that selects the slab `min_x` <= x <= `max_x`, with `options` as additional keys."""
    return {"select": {"box": [[min_x, -9, -9], [max_x, 9, 9]]}, **options}


def compute_sphere_sdf(points):
    """Return the signed distances (N,) from `points` (N, 3) to a sphere of radius 0.5 at the origin."""
    return points.norm(dim=1) - 0.5


def compute_capsule_sdf(points):
    """Return the signed distances (N,) from `points` to a capsule of radius 0.2 that spans |x| <= 0.95."""
    axial_offsets = (points[:, :1].abs() - 0.75).clamp(min=0)
    return torch.cat([axial_offsets, points[:, 1:]], 1).norm(dim=1) - 0.2


def compute_trimesh_volume(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).volume


def perturb_parameters(module, noise_std, seed=0):
    """Add Gaussian noise with `noise_std` to all parameters of `module` in place, and return `module`.

    This makes an identity-initialized map non-trivial.
    """
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += noise_std * torch.randn(parameter.shape, generator=generator)
    return module
