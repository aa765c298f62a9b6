"""Record the posing of the demo figure in Chromium: python benchmarks/editor_gif.py docs/editor.gif

The script waits for each frame, so the GIF does not show the editor's speed.
"""

import io
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from editor_process import launch_editor, open_page
from PIL import Image, ImageDraw
from playwright.sync_api import Page, sync_playwright

from iarap.formats.shape_io import write_mesh
from iarap.shapes import demo
from iarap.shapes.loading import load_shape

# Lengths and positions in pixels.
CURSOR_POLYGON = np.array([[0, 0], [0, 17], [4, 13], [7, 19], [10, 18], [7, 12], [12, 12]])
BACKGROUND_POSITION = (150.0, 330.0)
VIEW_RING_RADIUS = 62  # as in gizmo.js

MOUSE_MOVES_PER_FRAME = 4
PALETTE_SIZE = 160
# Durations in the GIF.
FRAME_DURATION_MS = 70
PAUSE_DURATION_MS = 450
# Waiting times during the recording.
MOUSE_MOVE_WAIT_MS = 50
RENDER_WAIT_MS = 120
SOLVE_WAIT_MS = 2000

# Points on the demo figure, in input coordinates.
LANDMARKS = {
    "chest": (0, 1.17, 0.1),
    "hand": (0.25, 0.77, 0.07),
    "left_foot": (0.12, 0.06, 0.08),
    "right_foot": (-0.12, 0.06, 0.08),
}


class GifRecorder:
    """Moves the mouse on `page`, and captures frames with a cursor drawn into them."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self.pointer_position = np.array(BACKGROUND_POSITION)
        self.frames: list[Image.Image] = []
        self.durations_ms: list[int] = []

    def capture_frame(self, duration_ms: int = FRAME_DURATION_MS) -> None:
        """Append a screenshot that the GIF shows for `duration_ms`."""
        self.page.wait_for_timeout(RENDER_WAIT_MS)
        frame = Image.open(io.BytesIO(self.page.screenshot())).convert("RGB")
        cursor = (self.pointer_position + CURSOR_POLYGON).ravel().tolist()
        ImageDraw.Draw(frame).polygon(cursor, "black", "white")
        self.frames.append(frame)
        self.durations_ms.append(duration_ms)

    def capture_solved_pose(self, duration_ms: int = PAUSE_DURATION_MS) -> None:
        """Wait until the solve has finished, and capture a frame."""
        self.page.wait_for_timeout(SOLVE_WAIT_MS)
        self.page.get_by_text("Settled").wait_for()
        self.capture_frame(duration_ms)

    def project_to_screen(self, normalized_point: np.ndarray) -> np.ndarray:
        script = "async (point) => (await import('./main.js')).view.camera.projectPoint(point)"
        return np.array(self.page.evaluate(script, normalized_point.tolist()))

    def move_pointer(self, end_position: np.ndarray, frame_count: int, arc_height: float = 0.0) -> None:
        """Move to `end_position` with cosine easing, along a parabola, and capture `frame_count` frames.

        `arc_height` is the path's deviation to the right, as a fraction of the straight distance.
        """
        start_position = self.pointer_position
        offset = end_position - start_position
        perpendicular = np.array([-offset[1], offset[0]])
        phases = np.linspace(0, np.pi, MOUSE_MOVES_PER_FRAME * frame_count + 1)[1:]
        for move_count, fraction in enumerate((1 - np.cos(phases)) / 2, 1):
            deviation = 4 * arc_height * fraction * (1 - fraction)
            self.pointer_position = start_position + fraction * offset + deviation * perpendicular
            self.page.mouse.move(*self.pointer_position)
            self.page.wait_for_timeout(MOUSE_MOVE_WAIT_MS)
            if move_count % MOUSE_MOVES_PER_FRAME == 0:
                self.capture_frame()

    def click_position(self, position: np.ndarray) -> None:
        self.move_pointer(position, frame_count=4)
        self.page.mouse.click(*position)
        self.capture_solved_pose()

    def drag_pointer(self, offset: Sequence[float], frame_count: int, arc_height: float) -> None:
        """Drag by `offset` pixels. `move_pointer` describes the other arguments."""
        self.page.mouse.down()
        self.move_pointer(self.pointer_position + offset, frame_count, arc_height)
        self.page.mouse.up()
        self.capture_solved_pose()

    def drag_view_ring(self, start_degrees: float, end_degrees: float) -> None:
        """Drag the gizmo's outer ring between two polar angles."""
        disc_box = self.page.locator(".disc").bounding_box()
        center = np.array([disc_box["x"], disc_box["y"]]) + disc_box["width"] / 2
        angles = np.radians([start_degrees, end_degrees])
        start_offset, end_offset = VIEW_RING_RADIUS * np.c_[np.cos(angles), -np.sin(angles)]
        arc_height = np.tan((angles[1] - angles[0]) / 4) / 2  # the sagitta over the chord
        self.move_pointer(center + start_offset, frame_count=3)
        self.drag_pointer(end_offset - start_offset, frame_count=6, arc_height=arc_height)

    def save_gif(self, path: Path) -> None:
        """Write the frames to `path`, with one palette that is fitted to a sample of them."""
        sample = Image.fromarray(np.vstack(self.frames[:: len(self.frames) // 6]))
        palette = sample.quantize(PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, kmeans=3)
        frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in self.frames]
        frames[0].save(
            path, save_all=True, append_images=frames[1:], duration=self.durations_ms, loop=0, optimize=True
        )


def record_posing(recorder: GifRecorder, screen_positions: dict[str, np.ndarray]) -> None:
    """Add handles and drag two of them, given the `screen_positions` of the LANDMARKS."""
    for name in ("chest", "right_foot", "hand"):
        recorder.click_position(screen_positions[name])
    recorder.drag_pointer((78, -168), frame_count=18, arc_height=0.15)
    recorder.drag_view_ring(-20, 5)
    recorder.click_position(screen_positions["left_foot"])
    recorder.drag_pointer((55, -30), frame_count=10, arc_height=0.1)
    recorder.click_position(np.array(BACKGROUND_POSITION))
    recorder.capture_solved_pose(3 * PAUSE_DURATION_MS)


def main() -> None:
    """Write the GIF to the path in the first command-line argument."""
    output_path = Path(sys.argv[1])
    mesh = demo.build_figure_mesh()
    normalize_points = load_shape(mesh).normalization.normalize_points
    joints_yaml = demo.HANDLES_YAML[demo.HANDLES_YAML.index("joints:") :]
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        shape_path = Path(directory, "figure.ply")
        handles_path = Path(directory, "handles.yaml")
        write_mesh(*mesh, shape_path)
        handles_path.write_text(joints_yaml)
        with launch_editor([shape_path, handles_path]) as address:
            recorder = GifRecorder(open_page(playwright))
            recorder.page.goto(f"http://{address}")
            recorder.capture_solved_pose()
            screen_positions = {
                name: recorder.project_to_screen(normalize_points(np.array(point)))
                for name, point in LANDMARKS.items()
            }
            record_posing(recorder, screen_positions)
    recorder.save_gif(output_path)


if __name__ == "__main__":
    main()
