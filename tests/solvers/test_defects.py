"""The default solver's reports on defective poses, and its handling of degenerate meshes."""

import re
from functools import reduce

import numpy as np
import pytest
import yaml
from scipy.spatial.distance import pdist
from support.figures import build_capsules, build_figure, extract_offset_surface
from support.shapes import concatenate_meshes, make_capped_tube, make_slab_handle, translate_mesh

import iarap
from iarap.formats.shape_io import write_mesh
from iarap.geometry.mesh.core import Mesh


def parse_locations(message):
    return np.array([yaml.safe_load(match) for match in re.findall(r"near (\[[^]]*\])", message)])


def test_tear_at_a_fused_contact_names_both_parts():
    capsules = build_capsules(np.random.default_rng(0))
    shoulder = capsules["upper_arm.L"][0]
    elbow, wrist, tip = np.array([[0.33, 1.14, 0], [0.24, 0.9, 0], [0.17, 0.8, 0]])
    capsules["upper_arm.L"] = shoulder, elbow, 0.05, 0.04
    capsules["forearm.L"] = elbow, wrist, 0.04, 0.027
    capsules["hand.L"] = wrist, tip, 0.027, 0.02
    rotation = {"axis": [0, 0, 1], "degrees": 60, "about": shoulder}
    handles = [
        {"name": "hips", "select": {"box": [[-0.1, 0.95, -1], [0.1, 1.1, 1]]}},
        {"name": "foot", "select": {"box": [[0, -1, -1], [1, 0.1, 1]]}},
        {
            "name": "wrist",
            "select": {"sphere": {"center": [0.265, 0.96, 0], "radius": 0.045}},
            "rotate": rotation,
        },
    ]
    result = iarap.deform(extract_offset_surface(capsules, 0, 160), handles)
    assert result.metrics["torn"]
    (message,) = [line for line in result.warning.splitlines() if "torn" in line]
    assert "are fused near" in message
    assert "'wrist'" in message
    assert np.linalg.norm(parse_locations(message)[0] - wrist) < 0.1


def test_tear_between_adjacent_handles_does_not_distort_distant_vertices():
    handles = [make_slab_handle(-1, 1), make_slab_handle(1.02, 2, translate=[0, 1.5, 0])]
    mesh = make_capped_tube(201)
    result = iarap.deform(mesh, handles, "model.cells=1500")
    assert result.metrics["torn"]
    is_far = mesh.vertices[:, 0] > 2
    assert np.abs(result.vertices - mesh.vertices - [0, 1.5, 0])[is_far].max() < 0.05
    assert np.abs(result.vertices[:, 2]).max() < 0.3


def test_deform_command_reports_separated_components_with_exit_code_3(cli_runner, tmp_path):
    rods = [translate_mesh(make_capped_tube(9, length=1.3), [start, 0, 0]) for start in (0, 1.35, 2.7)]
    write_mesh(*reduce(concatenate_meshes, rods), tmp_path / "rods.ply")
    (tmp_path / "pull.yaml").write_text(
        yaml.safe_dump([make_slab_handle(-1, 0.4), make_slab_handle(3.6, 5, translate=[2, 0, 0])])
    )
    status, _, error = cli_runner(
        "deform", tmp_path / "rods.ply", tmp_path / "pull.yaml", "-o", tmp_path / "out.ply"
    )
    assert status == 3
    assert "have come apart" in error
    assert np.abs(parse_locations(error)[0, 0] - [1.325, 2.675]).min() < 0.05


def test_intersection_is_reported_with_its_depth_and_both_parts():
    figure = build_figure(0)
    handles = figure.build_handles({"thigh.L": (0, 0, -20)})
    result = iarap.deform(figure.mesh, handles)
    depth, first, second = re.search(r"itself by (\S+): (.*) enters (.*) near", result.warning).groups()
    assert {first, second} == {"the limb with handle 'foot.L'", "the limb with handle 'foot.R'"}
    assert 0 < float(depth) < 0.2


def test_rigid_component_across_a_joint_is_not_distorted():
    plate = translate_mesh(make_capped_tube(9, length=1.2, radius=0.05), [1.4, 0.24, 0])
    document = {
        "handles": [
            make_slab_handle(-1, 0.4),
            make_slab_handle(3.6, 5, rotate={"axis": [0, 0, 1], "degrees": -50, "about": [2, 0, 0]}),
        ],
        "stiffness": [{"select": {"piece": [2, 0.3, 0]}, "times": "rigid"}],
    }
    result = iarap.deform(concatenate_meshes(plate, make_capped_tube()), document, "model.cells=1500")
    posed_plate = result.vertices[: len(plate.vertices)]
    np.testing.assert_allclose(pdist(posed_plate), pdist(plate.vertices), atol=1e-4)


DEGENERATE_MESHES = {
    "zero_area_component": concatenate_meshes(
        make_capped_tube(), Mesh(np.array([[2, 0.3, 0]] * 3, float), np.array([[0, 1, 2]]))
    ),
    "near_zero_radius": make_capped_tube(radius=1e-6),
    "single_triangle": Mesh(np.array([[0, 0, 0], [0, 1, 0], [4, 0, 0.0]]), np.array([[0, 1, 2]])),
    "duplicated_surface": concatenate_meshes(make_capped_tube(), make_capped_tube()),
    "flattened_solid": make_capped_tube().transform_vertices(lambda vertices: vertices * [1, 1, 0]),
}


@pytest.mark.parametrize("name", DEGENERATE_MESHES)
def test_pose_of_a_degenerate_mesh_is_finite(name):
    mesh = DEGENERATE_MESHES[name]
    handles = [make_slab_handle(-1, 0.4), make_slab_handle(3.6, 5, translate=[-0.3, 0.8, 0])]
    posed = iarap.deform(mesh, handles, "model.cells=800").vertices
    assert np.isfinite(posed).all()
    is_tip = mesh.vertices[:, 0] == 4
    np.testing.assert_allclose(posed[is_tip], mesh.vertices[is_tip] + [-0.3, 0.8, 0], atol=0.02)
