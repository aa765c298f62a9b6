"""Tests of the placement of two solids: volume normalization and alignment."""

import numpy as np
import pytest
import trimesh
from support.shapes import make_bar, make_icosphere

from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.mass_properties import compute_mass_properties, compute_signed_volume
from iarap.geometry.transforms.rigid import build_axis_rotation
from iarap.morphing.endpoints import NORMALIZED_RADIUS, Placement
from iarap.morphing.inputs import load_boundary_mesh, rotate_solid

RECTANGLE = np.array([[-2.0, -1], [2, -1], [2, 1], [-2, 1]])
NO_LANDMARKS = np.empty((2, 0, 3))
BAR_VOLUME = 0.18


def test_placement_equalizes_volumes_and_interpolates_linearly():
    sphere = make_icosphere().transform_vertices(lambda points: 40 * points + 500)
    placement = Placement.from_solids([make_bar(), sphere], align=False, landmarks=NO_LANDMARKS)
    normalized_bar = make_bar().transform_vertices(placement.interpolate_transform(0).normalize_points)
    normalized_sphere = sphere.transform_vertices(placement.interpolate_transform(1).normalize_points)
    assert compute_signed_volume(normalized_bar) == pytest.approx(placement.volume)
    assert compute_signed_volume(normalized_sphere) == pytest.approx(placement.volume)
    assert np.linalg.norm(normalized_bar.vertices, axis=1).max() == pytest.approx(NORMALIZED_RADIUS)

    intermediate = normalized_bar.transform_vertices(placement.interpolate_transform(0.25).denormalize_points)
    volume, centroid, _ = compute_mass_properties(intermediate)
    assert volume == pytest.approx(0.75 * BAR_VOLUME + 0.25 * compute_signed_volume(sphere))
    assert centroid == pytest.approx([125] * 3)


def test_alignment_recovers_large_rotation_of_asymmetric_solid():
    sphere_vertices, faces = make_icosphere(2)
    vertices = sphere_vertices * [1, 0.6, 0.3] + 0.3 * np.maximum(sphere_vertices, 0) ** 2
    rotation = build_axis_rotation(np.array([1.0, 2, 3]), 2.6)
    solids = [Mesh(vertices, faces), Mesh(vertices @ rotation.T, faces)]
    placement = Placement.from_solids(solids, align=True, landmarks=NO_LANDMARKS)
    assert np.allclose(placement.interpolate_transform(1).rotation, rotation, atol=1e-4)
    half_rotation = placement.interpolate_transform(0.5).rotation
    assert np.allclose(half_rotation @ half_rotation, rotation, atol=1e-4)


def test_alignment_selects_smallest_rotation_of_symmetric_solid():
    generated = trimesh.creation.torus(1, 0.3, 32, 12)
    torus = Mesh(np.array(generated.vertices), np.array(generated.faces))
    placement = Placement.from_solids([torus, rotate_solid(torus, 60)], align=True, landmarks=NO_LANDMARKS)
    assert placement.turn == pytest.approx([np.pi / 3, 0, 0], abs=1e-3)


def test_landmarks_disambiguate_2d_alignment():
    source = load_boundary_mesh(RECTANGLE, [])
    target = rotate_solid(source, np.degrees(0.5))
    landmarks = np.array([[[2.0, 0]], [[-2 * np.cos(0.5), -2 * np.sin(0.5)]]])
    placement = Placement.from_solids([source, target], align=True, landmarks=landmarks)
    assert placement.turn == pytest.approx([0, 0, 0.5 - np.pi], abs=1e-3)
