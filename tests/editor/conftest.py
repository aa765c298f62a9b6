"""Fixtures for the editor's tests."""

import pytest
from support.editor_sessions import COARSE_OVERRIDES

from iarap.editor.session import EditorSession
from iarap.formats.shape_io import write_mesh
from iarap.shapes import demo


@pytest.fixture
def session_factory():
    """A function that creates an `EditorSession`, whose worker is closed after the test."""
    sessions = []

    def create_session(shape_path, handles_path=None, output_path=None, overrides=COARSE_OVERRIDES):
        session = EditorSession(shape_path, handles_path, output_path, overrides)
        sessions.append(session)
        return session

    yield create_session
    for session in sessions:
        session.worker.close()


@pytest.fixture(scope="session")
def figure_mesh():
    return demo.build_figure_mesh(110)


@pytest.fixture
def figure_path(figure_mesh, tmp_path):
    path = tmp_path / "figure.ply"
    write_mesh(*figure_mesh, path)
    return path
