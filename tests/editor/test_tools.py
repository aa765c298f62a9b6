"""The entries that the editor's tools create from a click."""

import numpy as np
import pytest
from support.shapes import compute_sphere_sdf

from iarap.editor.display_mesh import DisplayMesh
from iarap.editor.handle_set import HandleSet, HandleSetItem, bind_entry
from iarap.editor.layers import build_selection_overlay
from iarap.editor.tools import EntryFactory
from iarap.geometry.arrays import compute_norms
from iarap.geometry.isosurface import extract_zero_set
from iarap.shapes import demo
from iarap.shapes.loading import load_shape

EMPTY_HANDLE_SET = HandleSet((), "graph")


@pytest.fixture(scope="module")
def entry_factory(figure_mesh):
    return EntryFactory(load_shape(figure_mesh))


def create_item(entry_factory, tool, point, handle_set=EMPTY_HANDLE_SET, level=0.0):
    entry = entry_factory.create_entry(tool, np.array(point, float), level, handle_set)
    return HandleSetItem(entry, bind_entry(entry, entry_factory.shape))


def compute_box_mask(points, bounds):
    lower, upper = bounds
    return ((lower < points) & (points < upper)).all(1)


@pytest.mark.parametrize(
    "point, required_bounds, allowed_bounds",
    [
        ([0.21, 0.77, 0.04], [[0.19, 0.6, -1], [1, 0.81, 1]], [[0.19, 0.6, -1], [1, 0.95, 1]]),
        ([0.24, 0.77, 0.11], [[0.19, 0.6, -1], [1, 0.81, 1]], [[0.19, 0.6, -1], [1, 0.95, 1]]),
        ([0, 1.72, 0.1], [[-1, 1.53, -1], [1, 2, 1]], [[-1, 1.42, -1], [1, 2, 1]]),
        ([-0.13, 0.07, 0.12], [[-1, -1, -1], [0, 0.07, 1]], [[-1, -1, -1], [0, 0.25, 1]]),
    ],
    ids=["palm_near_thigh", "thumb", "forehead", "toes"],
)
def test_part_tool_selects_exactly_one_extremity(entry_factory, point, required_bounds, allowed_bounds):
    vertices = entry_factory.shape.mesh.vertices
    is_selected = create_item(entry_factory, "part", point).selected_region.vertex_mask
    assert is_selected[compute_box_mask(vertices, required_bounds)].all()
    assert not is_selected[~compute_box_mask(vertices, allowed_bounds)].any()


def test_part_tool_on_torso_selects_no_limb(entry_factory):
    x, y, _ = create_item(entry_factory, "part", [0, 1.0, 0.1]).constraint.sources.T
    assert 0.75 < y.min() < y.max() < 1.25
    assert np.abs(x).max() < 0.19


def test_part_tool_selects_short_leg_without_neck():
    body = demo.Capsule((0, 0, -0.4), (0, 0, 0.4), 0.4, 0.4)
    leg = demo.Capsule((0, 0, 0), (0, -0.7, 0), 0.15, 0.14)

    def compute_sdf(points):
        return np.minimum(body.compute_distance(points), leg.compute_distance(points))

    mesh = extract_zero_set(compute_sdf, np.array([[-1, -1, -1], [1, 1, 1]]), 50)
    item = create_item(EntryFactory(load_shape(mesh)), "part", [0.14, -0.65, 0])
    is_selected = item.selected_region.vertex_mask
    assert is_selected[mesh.vertices[:, 1] < -0.55].all()
    assert not is_selected[mesh.vertices[:, 1] > -0.3].any()


@pytest.mark.parametrize("tool", ["part", "sphere", "box"])
def test_new_handle_does_not_overlap_existing_handle(entry_factory, tool):
    hand = create_item(entry_factory, "part", [0.28, 0.77, 0.04])
    forearm_y = hand.constraint.sources[:, 1].max() + 0.04
    forearm = create_item(entry_factory, tool, [0.27, forearm_y, 0.02], HandleSet((hand,), "graph"))
    forearm_mask = forearm.selected_region.vertex_mask
    assert forearm_mask.any()
    assert not (forearm_mask & hand.selected_region.vertex_mask).any()


def test_joint_tool_centers_joint_in_limb(entry_factory):
    joint = create_item(entry_factory, "joint", [0.105, 0.49, 0.08]).entry
    assert compute_norms(joint.center - [0.105, 0.49, 0.022]) < 0.02
    assert 0.05 < joint.radius < 0.12


def test_tools_and_overlays_use_nonzero_level_set():
    entry_factory = EntryFactory(load_shape(compute_sphere_sdf))
    level = 0.05 * entry_factory.shape.diagonal
    display_mesh = DisplayMesh.from_shape(entry_factory.shape, level)
    top_point = display_mesh.points[display_mesh.points[:, 2].argmax()]
    for tool in ("part", "sphere", "box"):
        item = create_item(entry_factory, tool, top_point, level=level)
        overlay_points = display_mesh.points[build_selection_overlay(item, display_mesh)["faces"]]
        assert compute_norms(overlay_points - top_point).min() < 1e-9
        assert compute_norms(overlay_points).min() > 0.49 + level
    source = create_item(entry_factory, "point", 1.01 * top_point, level=level).constraint.sources[0]
    assert compute_norms(source) == pytest.approx(0.5 + level, abs=1e-5)
