"""End-to-end tests of the editor's page in Chromium."""

import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from support.browser import TIMEOUT_MS, EditorPage, evaluate_in_page
from support.editor_sessions import COARSE_OVERRIDES, POSE_TOLERANCE, block_worker, compute_pose_distance
from support.shapes import make_plane

import iarap
from iarap.formats.shape_io import read_shape, write_mesh

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_FLAGS = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--enable-unsafe-swiftshader",
]
NAME_WITH_MARKUP = "<img src=x onerror=document.title='run'> *hand*"
VIEW_RING_RADIUS = 62  # in pixels, as in gizmo.js

# Points on the demo figure.
HEAD = [0, 1.65, 0.1]
CHEST = [0, 1.3, 0.1]
ABDOMEN = [0, 1.03, 0.09]
HAND = [0.25, 0.76, 0.07]
LEFT_FOOT = [0.12, 0.06, 0.1]
RIGHT_FOOT = [-0.12, 0.06, 0.1]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM_PATH is None, reason="needs chromium on the PATH"),
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS, timeout=TIMEOUT_MS
        )
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A browser page. An uncaught JavaScript error on it fails the test."""
    page = browser.new_page(viewport={"width": 700, "height": 480}, device_scale_factor=0.5)
    page.set_default_timeout(TIMEOUT_MS)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def editor_factory(page, session_factory):
    """A function that calls `session_factory`, opens the session in `page`, and returns an `EditorPage`."""
    with ExitStack() as stack:

        def open_editor(*arguments, **options):
            editor = EditorPage(page, session_factory(*arguments, **options))
            stack.callback(editor.server.close)
            return editor

        yield open_editor


def test_dragged_pose_is_reproduced_by_undo_redo_export_reopen_and_deform(
    editor_factory, figure_path, tmp_path
):
    handles_path = tmp_path / "handles.yaml"
    output_path = tmp_path / "posed.ply"
    overrides = ["model.cells=1000"]
    editor = editor_factory(figure_path, handles_path, output_path, overrides)
    compute_distance = partial(compute_pose_distance, editor.session)
    editor.click_point(CHEST)
    editor.click_point(HAND)
    poses = [editor.vertices]
    for offset in ([70, -150], [-45, 10], [10, 70]):  # up, inward and down
        preview_vertices = editor.drag_mouse(editor.gizmo_position, offset)
        poses.append(editor.vertices)
        pose_change = compute_distance(poses[-2], poses[-1])
        assert pose_change > 0.05
        assert compute_distance(preview_vertices, poses[-1]) < pose_change

    for keys, pose_index in (("z", 2), ("z", 1), ("z", 0), ("Shift+z", 1), ("y", 2), ("y", 3)):
        editor.press_keys(f"Control+{keys}")
        assert compute_distance(editor.vertices, poses[pose_index]) < POSE_TOLERANCE

    editor.click_button("Save handles")
    editor.click_button("Export shape")
    assert compute_distance(read_shape(output_path).vertices, poses[-1]) < POSE_TOLERANCE
    result = iarap.deform(figure_path, handles_path, *overrides)
    assert compute_distance(result.vertices, poses[-1]) < POSE_TOLERANCE
    reopened_editor = editor_factory(figure_path, handles_path, None, overrides)
    assert compute_distance(reopened_editor.vertices, poses[-1]) < POSE_TOLERANCE


def test_pose_and_warnings_after_repeated_point_drags_match_deform(
    editor_factory, page, figure_path, tmp_path
):
    handles_path = tmp_path / "handles.yaml"
    editor = editor_factory(figure_path, handles_path, tmp_path / "posed.ply")
    for point in (HEAD, LEFT_FOOT, RIGHT_FOOT):
        editor.click_point(point)
    editor.click_point(ABDOMEN, "Point")
    for _ in range(3):
        editor.drag_mouse(editor.gizmo_position, [70, 0])
    editor.click_button("Save handles")

    result = iarap.deform(figure_path, handles_path, *COARSE_OVERRIDES)
    assert compute_pose_distance(editor.session, editor.vertices, result.vertices) < POSE_TOLERANCE
    warnings = page.locator("#warnings p").all_inner_texts()
    # Only the starts are equal, because the page words locations and remedies differently.
    assert [line[:20] for line in warnings] == [line[:20] for line in result.warning.splitlines()]
    assert editor.get_element_text("status") == "Settled, with warnings"
    assert f"{result.metrics['stretch_max']:.2f}" in editor.get_element_text("metrics")
    editor.click_button("Export shape")
    for warning in warnings:
        assert warning in editor.get_element_text("message")


def test_gizmo_ignores_clicks_and_separates_translation_from_rotation(editor_factory, figure_path):
    editor = editor_factory(figure_path)
    undo_stack = editor.session.undo_stack
    editor.click_point(LEFT_FOOT)
    assert np.linalg.norm(editor.project_to_screen(RIGHT_FOOT) - editor.gizmo_position) < VIEW_RING_RADIUS
    editor.click_point(RIGHT_FOOT)
    assert len(undo_stack.handle_set.handles) == 2

    y_arrow_position = editor.gizmo_position + np.array([0, -90])
    editor.drag_mouse(y_arrow_position, [8, -20])
    translated = undo_stack.selected_item.entry
    assert translated.translation[1] > 0.05
    assert not translated.translation[[0, 2]].any()
    assert not translated.rotation_vector.any()

    view_ring_position = editor.gizmo_position + np.array([-44, 44])
    editor.drag_mouse(view_ring_position, [44, 18])
    rotated = undo_stack.selected_item.entry
    assert np.array_equal(rotated.translation, translated.translation)
    assert np.degrees(np.linalg.norm(rotated.rotation_vector)) == pytest.approx(45, abs=2)
    assert rotated.rotation_vector[2] > 0


def test_panel_controls_reflect_session_state(editor_factory, page, bar_task_paths):
    editor = editor_factory(*bar_task_paths)
    undo_stack = editor.session.undo_stack
    editor.click_button("root")
    for fraction in (0.88, 0.9, 0.92):
        editor.drag_slider("Size x", fraction)
    assert len(undo_stack.undo_states) == 3

    # After a rejected resize, the slider returns to the actual size.
    editor.drag_slider("Size x", 0.1)
    extent = np.ptp(undo_stack.selected_item.entry.selection.bounds[:, 0])
    slider_percent = 10 ** float(page.get_by_label("Size x").input_value())
    assert slider_percent == pytest.approx(100 * extent / undo_stack.diagonal, rel=0.02)
    assert "would select nothing" in editor.get_element_text("message")

    # Shortcuts work while a checkbox or a select element has the focus.
    for focus_control in (page.get_by_label("Error map").click, page.get_by_label("Up").focus):
        redo_count = len(undo_stack.redo_states)
        focus_control()
        editor.press_keys("Control+z")
        assert len(undo_stack.redo_states) == redo_count + 1
        assert not editor.get_element_text("message")

    page.get_by_label("Name").fill(NAME_WITH_MARKUP)
    editor.press_keys("Enter")
    assert NAME_WITH_MARKUP in editor.get_element_text("items")
    assert page.locator("img").count() == 0
    editor.click_button("Delete", click_count=2)
    assert [item.entry.name for item in undo_stack.handle_set.items] == ["tip"]


def test_stiffness_joint_and_point_controls_edit_the_session(editor_factory, page, bar_task_paths):
    shape_path, _ = bar_task_paths
    editor = editor_factory(shape_path)
    undo_stack = editor.session.undo_stack
    editor.click_point([0.6, 0, 0.15], "Soft")
    page.locator("#stiffness-factor").select_option("10 times")
    editor.wait_for_render()
    assert undo_stack.selected_item.entry.factor == 10

    editor.click_point([0, 0, 0.15], "Joint")
    initial_x = undo_stack.selected_item.entry.center[0]
    editor.drag_mouse(editor.gizmo_position, [20, 0])
    assert undo_stack.selected_item.entry.center[0] > initial_x + 0.05

    editor.click_point([-0.3, 0, 0.15], "Point")
    page.keyboard.down("Shift")
    editor.click_point([-0.5, 0, 0.15])
    page.keyboard.up("Shift")
    assert len(undo_stack.selected_item.constraint.sources) == 2
    assert page.locator(".marker").count() == 3

    # The session has the override model.cells, which only the graph model accepts.
    model_select = page.get_by_label("Map", exact=True)
    model_select.select_option("mlp")
    editor.wait_for_render()
    assert "The Map “mlp” is incompatible" in editor.get_element_text("message")
    assert model_select.input_value() == "graph"


def test_view_controls_and_rest_pose_drag(editor_factory, page, bar_task_paths):
    editor = editor_factory(*bar_task_paths)
    undo_stack = editor.session.undo_stack
    page.get_by_label("Error map").click()
    assert editor.get_element_text("color-scale").startswith("0 to ")

    page.get_by_label("Rest pose").click()
    editor.click_button("tip")
    rest_points = editor.session.display_mesh.points
    assert compute_pose_distance(editor.session, editor.vertices, rest_points) < 1e-6
    editor.click_point([-0.3, 0, 0.15], "Sphere")
    initial_x = undo_stack.selected_item.entry.selection.center[0]
    editor.drag_mouse(editor.gizmo_position, [20, 0])
    assert undo_stack.selected_item.entry.selection.center[0] > initial_x + 0.05

    editor.press_keys("f")
    framed_position = editor.gizmo_position
    framed_distance = evaluate_in_page(page, "return view.camera.state.distance")
    page.mouse.wheel(0, 400)
    evaluate_in_page(page, "await waitUntil(() => view.camera.state.distance > argument)", framed_distance)
    editor.press_keys("f")
    np.testing.assert_allclose(editor.gizmo_position, framed_position)


def test_download_is_sent_once_and_persists_across_reload(editor_factory, page, bar_task_paths, tmp_path):
    editor = editor_factory(*bar_task_paths)
    downloads = []
    page.on("download", lambda download: downloads.append(download))
    with page.expect_download():
        editor.click_button("Export shape", click_count=2)
    editor.wait_for_render()

    with block_worker(editor.session):
        page.get_by_role("button", name="Export shape").click()
        editor.wait_for_render(until_idle=False)
        page.reload()
        editor.wait_for_render(until_idle=False)
        assert editor.get_element_text("message") == "Exporting."
    with page.expect_download() as download_info:
        editor.wait_for_render()
    editor.wait_for_render()
    downloaded_path = tmp_path / "downloaded.ply"
    download_info.value.save_as(downloaded_path)
    assert len(downloads) == 2
    assert editor.get_element_text("message").startswith("Sent")
    downloaded_vertices = read_shape(downloaded_path).vertices
    assert compute_pose_distance(editor.session, downloaded_vertices, editor.vertices) < POSE_TOLERANCE


def test_texture_is_rendered_upright(editor_factory, page, tmp_path):
    red_above_blue = np.uint8([[[255, 0, 0]], [[0, 0, 255]]]).repeat(8, 0)
    Image.fromarray(red_above_blue).save(tmp_path / "a.png")
    (tmp_path / "a.mtl").write_text("newmtl a\nmap_Kd a.png\n")
    uvs = ((0, 0), (1, 0), (1, 1), (0, 1))
    vertex_lines = "".join(f"v {2 * u - 1} {2 * v - 1} 0\nvt {u} {v}\n" for u, v in uvs)
    (tmp_path / "a.obj").write_text(f"mtllib a.mtl\nusemtl a\n{vertex_lines}f 1/1 2/2 3/3 4/4\n")
    editor = editor_factory(tmp_path / "a.obj")
    is_texture_drawn = "view.renderer.textures.values().some(Boolean) && view.frameRequestId === null"
    evaluate_in_page(page, f"await waitUntil(() => {is_texture_drawn})")
    assert editor.get_pixel_color([0, 0.5, 0]).argmax() == 0
    assert editor.get_pixel_color([0, -0.5, 0]).argmax() == 2


def test_vertex_colors_are_rendered_and_each_up_axis_points_up(editor_factory, page, tmp_path):
    vertices, faces = make_plane(40)
    green = np.tile(np.uint8([0, 200, 0]), (len(vertices), 1))
    center_vertex = vertices[820]
    for file_faces in (faces, faces[:0]):  # as a mesh, and as a point cloud
        write_mesh(vertices, file_faces, tmp_path / "a.ply", green)
        editor = editor_factory(tmp_path / "a.ply")
        assert (editor.get_pixel_color(center_vertex) > 80).tolist() == [False, True, False]

    for axis_name, axis in zip("xyz", np.eye(3), strict=True):
        for option, direction in ((f"+{axis_name}", axis), (f"-{axis_name}", -axis)):
            page.get_by_label("Up").select_option(option)
            x, y = editor.project_to_screen(direction / 2) - editor.project_to_screen([0, 0, 0])
            assert y < -20 * abs(x) - 10


def test_unsaved_handles_are_recoverable_after_sighup(editor_factory, page, bar_task_paths):
    command = [sys.executable, "-m", "iarap", "edit", *bar_task_paths, *COARSE_OVERRIDES, "--port", "0"]
    reset_sighup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # under nohup it would be ignored
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=reset_sighup) as process:
        try:
            page.goto(re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0])
            page.get_by_role("button", name="tip").click()
            page.get_by_role("button", name="Delete").click()
            page.get_by_role("button", name="Save handles *").wait_for()
            process.send_signal(signal.SIGHUP)
            page.get_by_text("The editor has stopped").wait_for()
        finally:
            process.kill()

    editor = editor_factory(*bar_task_paths)
    assert "tip" in editor.get_element_text("items")
    editor.click_button("Restore")
    assert editor.get_element_text("items").split() == ["root", "pinned"]
    assert not editor.get_element_text("recovery-prompt")
