"""Saving, exporting and recovering through an `EditorSession`."""

import io
import zipfile

import numpy as np
import pytest
from PIL import Image
from support.editor_sessions import (
    COARSE_OVERRIDES,
    POSE_TOLERANCE,
    block_worker,
    compute_pose_distance,
    select_item_at,
    simulate_drag,
    wait_for_final_points,
)

import iarap
from iarap.errors import InputError
from iarap.formats.atomic import check_path_writable
from iarap.formats.shape_io import read_shape


def test_export_uses_handles_at_request_time(session_factory, bar_task_paths, tmp_path):
    session = session_factory(*bar_task_paths, tmp_path / "posed.ply")
    select_item_at(session, 1)
    with block_worker(session):
        session.update_state()
        session.export_shape()
        session.export_shape()
        session.undo_stack.pin_handle()
        session.update_state()
        assert len(session.pending_exports) == 1
    assert compute_pose_distance(session, wait_for_final_points(session), session.display_mesh.points) < 1e-6
    exported = read_shape(session.output_path).vertices
    expected = iarap.deform(*bar_task_paths, *COARSE_OVERRIDES).vertices
    assert compute_pose_distance(session, exported, expected) < POSE_TOLERANCE


def test_unwritable_output_falls_back_to_download(session_factory, bar_task_paths, tmp_path):
    session = session_factory(*bar_task_paths, tmp_path / "posed.ply")
    session.output_path.mkdir()
    with pytest.raises(InputError) as write_error:
        check_path_writable(session.output_path)
    session.export_shape()
    posed_points = wait_for_final_points(session)
    download = session.pending_downloads[0].download
    assert download.name == "posed.ply"
    assert write_error.value.cause in download.message.text
    downloaded_path = tmp_path / "downloaded.ply"
    downloaded_path.write_bytes(download.content)
    assert compute_pose_distance(session, read_shape(downloaded_path).vertices, posed_points) < POSE_TOLERANCE


def test_save_and_export_without_paths_are_downloads(session_factory, bar_task_paths, tmp_path):
    shape_path, _ = bar_task_paths
    initial_files = sorted(tmp_path.iterdir())
    session = session_factory(shape_path)
    with pytest.raises(InputError, match="no pose"):
        session.export_shape()
    session.apply_tool("sphere", np.array([1.0, 0, 0.15]))
    session.save_handles()
    session.export_shape()
    session.wait_until_idle()
    download_names = [pending.download.name for pending in session.pending_downloads]
    assert download_names == ["handles.yaml", f"{shape_path.stem}-posed.ply"]
    assert session.is_unsaved

    session.acknowledge_download()
    session.wait_until_idle()
    assert not session.is_unsaved
    assert sorted(tmp_path.iterdir()) == initial_files


@pytest.mark.parametrize("mtl_reference", ["a.mtl", "../materials/a.mtl"])
def test_download_includes_textures_from_other_directories(session_factory, tmp_path, mtl_reference):
    for directory_name in ("model", "materials", "textures"):
        (tmp_path / directory_name).mkdir()
    obj_path = tmp_path / "model" / "a.obj"
    texture_path = tmp_path / "textures" / "a.png"
    triangle = "v 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nusemtl m\nf 1/1 2/1 3/1\n"
    obj_path.write_text(f"mtllib {mtl_reference}\n{triangle}")
    (obj_path.parent / mtl_reference).write_text("newmtl m\nmap_Kd ../textures/a.png\n")
    Image.new("RGB", (2, 2), "red").save(texture_path)

    session = session_factory(obj_path)
    session.apply_tool("point", np.zeros(3))
    session.export_shape()
    session.wait_until_idle()
    download = session.pending_downloads[0].download
    assert download.name == "a-posed.zip"

    extraction_directory = tmp_path / "downloads" / "extracted"
    zipfile.ZipFile(io.BytesIO(download.content)).extractall(extraction_directory)
    texture_path.unlink()
    (material,) = session_factory(extraction_directory / "a-posed.obj").display_mesh.appearance.materials
    assert Image.open(io.BytesIO(material.image)).getpixel((0, 0)) == (255, 0, 0)


def test_save_does_not_overwrite_externally_modified_file(session_factory, bar_task_paths):
    _, handles_path = bar_task_paths
    session = session_factory(*bar_task_paths)
    select_item_at(session, 0)
    session.undo_stack.rename_item("renamed")
    handles_path.write_text("external edit")
    session.save_handles()
    download = session.pending_downloads[0].download
    assert handles_path.read_text() == "external edit"
    assert not download.message.is_success
    assert b"name: renamed" in download.content


def test_recovery_file_restores_edits_and_is_deleted_on_save(session_factory, bar_task_paths, tmp_path):
    initial_files = sorted(tmp_path.iterdir())
    first_session = session_factory(*bar_task_paths)
    simulate_drag(first_session, [0, 0.2, 0], index=1)

    second_session = session_factory(*bar_task_paths)
    assert second_session.recovery.latest_timestamp
    second_session.restore_handles()
    assert not second_session.recovery.latest_timestamp
    expected = wait_for_final_points(first_session)
    restored = wait_for_final_points(second_session)
    assert compute_pose_distance(first_session, restored, expected) < POSE_TOLERANCE
    assert len(session_factory(*bar_task_paths).recovery.recoverable_paths) == 1

    second_session.save_handles()
    second_session.update_state()
    assert sorted(tmp_path.iterdir()) == initial_files
