"""Helpers that drive an `EditorSession` without a browser, and read the pose that it displays."""

import threading
from contextlib import contextmanager

import numpy as np

from iarap.geometry.arrays import compute_norms

COARSE_OVERRIDES = ("model.cells=400",)
POSE_TOLERANCE = 0.001  # of the diagonal


def select_item_at(session, index):
    session.undo_stack.select_item(session.undo_stack.handle_set.items[index].key)


def simulate_drag(session, translation, rotation_vector=None, index=None, update_count=4):
    """Drag an item of `session` by `translation` and `rotation_vector`, in `update_count` increments.

    The item is the one at `index`, or the selected item if `index` is None. Return the preview points (N, 3)
    after the last increment, before the drag ends.
    """
    if index is not None:
        select_item_at(session, index)
    session.wait_until_idle()
    gesture = object()
    for fraction in np.arange(1, update_count + 1) / update_count:
        partial_rotation = None if rotation_vector is None else fraction * np.array(rotation_vector)
        session.drag_selected_item(fraction * np.array(translation), partial_rotation, gesture)
        session.update_state()
    preview_points = get_displayed_points(session)
    session.is_dragging = False
    session.update_state()
    return preview_points


def get_displayed_points(session):
    """Return the posed points (N, 3) of the display mesh of `session`, in input coordinates."""
    return session.shape.normalization.denormalize_points(session.pose_controller.points.astype(float))


def wait_for_final_points(session):
    session.wait_until_idle()
    return get_displayed_points(session)


def compute_pose_distance(session, first_points, second_points):
    """Return the maximum distance between corresponding rows of `first_points` and `second_points`.

    The distance is a fraction of `session.shape.diagonal`.
    """
    return compute_norms(first_points - second_points).max() / session.shape.diagonal


@contextmanager
def block_worker(session):
    """Block the worker of `session`, so that no solve or export starts until the context exits."""
    unblock_event = threading.Event()
    session.worker.submit_job(None, unblock_event.wait)
    try:
        yield
    finally:
        unblock_event.set()
