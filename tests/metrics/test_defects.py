"""Tests of handle residuals and defect detection, on prescribed poses that need no training."""

import json

import numpy as np
import pytest
import torch
import yaml
from scipy.spatial.transform import Rotation
from support.shapes import (
    concatenate_meshes,
    make_icosphere,
    make_plane,
    make_slab_handle,
    make_tube,
    translate_mesh,
)

import iarap
from iarap.formats.shape_io import write_mesh
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh
from iarap.handles.constraints import bind_handles
from iarap.handles.parsing import load_handles
from iarap.jobs.deform_result import build_deformation_result, build_result_preview
from iarap.metrics.distortion import measure_pose
from iarap.models.maps.deformation import Deformation
from iarap.shapes import base
from iarap.shapes.loading import load_shape
from iarap.solvers.problem import Solution

ROTATION = Rotation.from_rotvec([0.3, -1, 2])


class ShearMap(iarap.Map):
    """A map that translates points along y by `offsets`, interpolated linearly in x between `knots`."""

    def __init__(self, knots=(0, 1), offsets=(0, 0)):
        super().__init__()
        self.knots = knots
        self.offsets = offsets

    def forward(self, points):
        offsets = np.interp(points[:, 0], self.knots, self.offsets)
        return points + torch.from_numpy(np.outer(offsets, [0, 1, 0])).float()


def evaluate_pose(mesh, handles=None, mapped=None, network=None, **result_options):
    """Return the `DeformationResult` of `mesh` with the posed vertices `mapped`.

    If `mapped` is None, `network` computes the posed vertices. If `handles` is None, vertex 0 is the only
    handle, with the target `mapped[0]`.
    """
    shape = load_shape(mesh)
    handles = handles or [{"select": {"vertices": [0]}, "targets": mapped[:1]}]
    constraints = bind_handles(load_handles(handles).handles, shape)
    solution = Solution(Deformation(network or ShearMap(), (0, 0, 0), 1), {}, [], mapped)
    return build_deformation_result(shape, constraints, solution, 32, **result_options)


def make_sphere_pair(subdivisions, x, y=0.013, z=0.007):
    """Return unit spheres at the origin and at (x, y, z). The default `y` and `z` break the symmetry."""
    sphere = make_icosphere(subdivisions)
    return concatenate_meshes(sphere, translate_mesh(sphere, [x, y, z]))


def make_ground(half_width, center):
    """Return a two-triangle square of `half_width` at `center`, parallel to the xy plane."""
    return make_plane(2).transform_vertices(lambda vertices: half_width * vertices + center)


def make_soup(mesh):
    """Return `mesh` with three separate vertices for each face."""
    return Mesh(mesh.vertices[mesh.faces.ravel()], np.arange(mesh.faces.size).reshape(-1, 3))


def test_handle_error_is_measured_on_the_output_vertices_instead_of_the_map():
    mesh = make_tube()
    handles = [make_slab_handle(-1, 0.45), make_slab_handle(3.55, 5, translate=[0, 1, 0])]
    network = ShearMap((0.5, 3.5), (0, 1))
    assert evaluate_pose(mesh, handles, network=network).metrics["handle_max"] < 1e-6
    unmoved = evaluate_pose(mesh, handles, mesh.vertices, network)
    assert unmoved.metrics["handle_max"] == pytest.approx(1)
    assert unmoved.metrics["unmet"]
    assert "'#2' is off by 1," in unmoved.warning
    assert "subdivide" not in unmoved.warning


def test_recommended_subdivisions_satisfy_a_region_handle_between_vertices():
    handles = [
        make_slab_handle(-1, 0.2),
        make_slab_handle(1.8, 2.2, translate=[0, 1, 0]),
        make_slab_handle(3.8, 5),
    ]
    network = ShearMap((0.2, 1.8, 2.2, 3.8), (0, 1, 1, 0))
    coarse = evaluate_pose(make_tube(2), handles, network=network)
    assert coarse.metrics["unmet"]
    assert coarse.metrics["handle_max"] == pytest.approx(1)
    assert "subdivide=4." in coarse.warning
    assert (
        "subdivide=5." in evaluate_pose(make_tube(2), handles, network=network, subdivision_count=1).warning
    )
    assert evaluate_pose(make_tube(1 + 2**4), handles, network=network).warning is None


def test_region_boundary_inside_large_faces_has_an_error_but_no_warning():
    handles = [make_slab_handle(-1, 0.4), make_slab_handle(3.6, 5, translate=[0, 1, 0])]
    result = evaluate_pose(make_tube(3), handles, network=ShearMap((0.4, 3.6), (0, 1)))
    assert result.metrics["handle_max"] == pytest.approx(0.1, abs=0.001)
    assert result.warning is None


def test_surface_point_follows_its_face_and_interior_point_follows_the_map():
    def evaluate_point_handle(point):
        handles = [{"select": {"points": [point]}, "translate": [0, 1, 0]}]
        return evaluate_pose(make_tube(2), handles, network=ShearMap((1, 2, 3), (0, 1, 0)))

    assert "subdivide=" in evaluate_point_handle([2, 0.201, 0]).warning
    assert evaluate_point_handle([2, 0, 0]).warning is None


def test_tolerance_in_a_large_scene_depends_on_the_handle_motion():
    scene = concatenate_meshes(make_tube(), make_ground(120, [0, 0, -10]))
    handles = [make_slab_handle(-1, 0.45), make_slab_handle(3.55, 5, translate=[0, 0.5, 0])]
    assert evaluate_pose(scene, handles, scene.vertices).metrics["unmet"]
    assert not evaluate_pose(scene, handles, network=ShearMap((0.5, 3.5), (0, 0.48))).metrics["unmet"]
    displaced_pin = evaluate_pose(scene, handles, network=ShearMap((0.5, 3.5), (0.2, 0.5)))
    assert displaced_pin.metrics["unmet"]
    assert displaced_pin.metrics["worst_handle"] == "#1"


def test_maximum_stretch_is_located_beyond_the_first_chunk():
    mesh = make_tube(1401, 12, 140)  # more faces than `CHUNK_SIZE`
    mapped = mesh.vertices + np.outer(mesh.vertices[:, 0] > 139.05, [0.15, 0, 0])
    result = evaluate_pose(mesh, mapped=mapped)
    assert result.metrics["stretch_max"] == pytest.approx(2.5, rel=1e-4)
    assert result.metrics["stretch_at"][0] == pytest.approx(139.05, abs=0.06)
    assert result.warning is None


def test_stretch_statistics_ignore_slivers_and_tiny_faces():
    vertices = np.array([[0, 0, 1], [1e-9, 0, 1], [0, 0.1, 1], [0, 1e-9, 1]])
    mesh = concatenate_meshes(make_plane(), Mesh(vertices, np.array([[0, 1, 2], [0, 1, 3]])))
    noisy_vertices = mesh.vertices + np.random.default_rng(0).normal(0, 1e-6, mesh.vertices.shape)
    _, stretch = measure_pose(mesh, noisy_vertices)
    assert stretch.max_stretch < 1.001
    assert stretch.min_area_ratio > 0.999


@pytest.mark.parametrize("kind", ["torn", "crushed"])
def test_torn_or_crushed_pose_reports_only_that_defect(kind):
    mesh = make_tube()
    x = mesh.vertices[:, 0]
    radial_scales = np.interp(x, [1.5, 1.9, 2.1, 2.5], [1, 0.05, 0.05, 1])
    poses = {
        "torn": mesh.vertices + np.outer(x > 2.05, [0.5, 0, 0]),
        "crushed": mesh.vertices * np.c_[np.ones_like(x), radial_scales, radial_scales],
    }
    result = evaluate_pose(mesh, mapped=poses[kind])
    assert [name for name in ("unmet", "torn", "crushed", "intersecting") if result.metrics[name]] == [kind]
    assert kind in result.warning
    reported_x = float(result.warning.split("[")[1].split(",")[0])
    assert reported_x == pytest.approx(2, abs=0.1)


def test_moderate_stretch_is_overstretched_but_not_torn():
    mesh = make_tube(401, 12, 40)
    x = mesh.vertices[:, 0]
    result = evaluate_pose(mesh, mapped=mesh.vertices + np.outer(0.5 * x + 3 * x.clip(0, 1), [1, 0, 0]))
    assert result.metrics["overstretched"]
    assert not result.metrics["torn"]


@pytest.mark.parametrize("subdivisions", [1, 3, 5])
@pytest.mark.parametrize(
    ("rest_distance", "posed_distance", "is_reported"),
    [(3, 1.5, True), (3, 2.05, False), (1.5, 1.5, False), (1.5, 1.45, False)],
    ids=["new intersection", "no contact", "rest intersection", "displaced rest intersection"],
)
def test_only_new_intersections_are_reported(subdivisions, rest_distance, posed_distance, is_reported):
    rest = make_sphere_pair(subdivisions, rest_distance)
    posed = make_sphere_pair(subdivisions, posed_distance)
    result = evaluate_pose(rest, mapped=ROTATION.apply(posed.vertices))
    assert result.metrics["intersecting"] == is_reported
    assert bool(result.warning) == is_reported
    if is_reported:
        position = ROTATION.inv().apply(result.locations["intersecting"].posed_position)
        assert position[0] == pytest.approx(0.75, abs=0.3)  # the plane of the intersection circle


@pytest.mark.parametrize("depth", [0.2, 0.5])
def test_reported_penetration_depth_matches_the_overlap_of_two_spheres(depth):
    warning = evaluate_pose(make_sphere_pair(4, 3), mapped=make_sphere_pair(4, 2 - depth).vertices).warning
    reported_depth = float(warning.split("itself by ")[1].split(":")[0])
    assert reported_depth == pytest.approx(depth, abs=0.02)


def test_rotating_an_embedded_sphere_reports_no_warning():
    head = make_icosphere(4)
    eye = make_icosphere(2, 0.2)
    rest = concatenate_meshes(head, translate_mesh(eye, [0.9, 0, 0]))
    posed = concatenate_meshes(head, translate_mesh(eye.transform_vertices(ROTATION.apply), [0.9, 0, 0]))
    assert evaluate_pose(rest, mapped=posed.vertices).warning is None


def test_bending_a_triangle_soup_reports_no_warning():
    soup = make_soup(make_tube(5))
    mapped = soup.vertices + np.outer(soup.vertices[:, 0] ** 2, [0, 0.1, 0])
    assert evaluate_pose(soup, mapped=mapped).warning is None


def test_intersection_in_a_dense_triangle_soup_is_reported():
    rest = make_soup(make_sphere_pair(5, 3))
    posed = make_soup(make_sphere_pair(5, 1.5))
    assert evaluate_pose(rest, mapped=posed.vertices).metrics["intersecting"]


def test_intersection_of_a_dense_part_with_a_large_face_is_reported():
    ground = make_ground(20, [3, 0, 0])
    rest = concatenate_meshes(translate_mesh(make_icosphere(5), [0, 5, 2]), ground)
    posed = concatenate_meshes(translate_mesh(make_icosphere(5), [0, 5, 0.5]), ground)
    assert evaluate_pose(rest, mapped=posed.vertices).metrics["intersecting"]


def test_preview_omits_proxy_faces_between_parts_that_separate(monkeypatch):
    monkeypatch.setattr(base, "PROXY_FACE_COUNT", 2000)
    rest = make_sphere_pair(4, 2.001, 0, 0)
    posed = make_sphere_pair(4, 4, 0, 0)
    handles = [{"select": {"vertices": [0]}}]
    result = evaluate_pose(rest, handles, posed.vertices)
    preview = build_result_preview(result, bind_handles(load_handles(handles).handles, result.shape))
    assert result.warning is None
    assert len(preview.faces) < len(result.shape.proxy.faces)
    assert preview.strain.max() < 1e-3
    assert compute_norms(preview.posed - preview.rest).max() > 0.5


def test_deform_command_reports_a_tear_with_exit_code_3(cli_runner, tmp_path):
    shape_path = tmp_path / "tube.ply"
    handles_path = tmp_path / "pull.yaml"
    write_mesh(*make_tube(), shape_path)
    handles = [make_slab_handle(-1, 2.001), make_slab_handle(2.099, 5, translate=[1, 0, 0])]
    handles_path.write_text(yaml.safe_dump(handles))
    exit_code, stdout, stderr = cli_runner(
        "deform", shape_path, handles_path, "-o", tmp_path / "posed.ply", "model=arap"
    )
    assert exit_code == 3
    assert "11 near [2.0" in stdout
    assert "iarap: The surface is torn" in stderr
    assert json.loads((tmp_path / "posed.run/metrics.json").read_text())["torn"]
    (record,) = iarap.evaluate(tmp_path / "posed.run", tmp_path / "report").records
    assert record.status == "ok"
    assert "torn" in record.message
