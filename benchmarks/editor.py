"""Measure the editor's latency and update rate: python benchmarks/editor.py [--vertices N] [KEY=VALUE]...

The script starts `iarap edit`, and drags handles through its websocket as the page does. Updates are timed on
arrival, so the browser's rendering is excluded. Only the start-up time is measured in Chromium.
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from editor_process import launch_editor, open_page
from playwright.sync_api import sync_playwright
from websockets.sync.client import ClientConnection, connect

from iarap.formats.shape_io import write_mesh
from iarap.geometry.arrays import compute_norms
from iarap.shapes import demo

DEMO_RESOLUTION = 192
DEMO_VERTEX_COUNT = 22_800  # at DEMO_RESOLUTION
# Handle names with translations, as fractions of the diagonal. The last handle is pinned until its drag.
DRAGS = (
    ("waving hand", (0.0, -0.15, 0.0)),
    ("waving hand", (-0.06, 0.0, 0.137)),
    ("lifted foot", (0.0, 0.1, 0.1)),
    ("waving hand", (0.06, 0.0, -0.137)),
    ("waving hand", (0.0, 0.15, 0.0)),
    ("standing foot", (-0.12, 0.05, -0.07)),
)
DRAG_SECONDS = 2.0
POINTER_INTERVAL_SECONDS = 1 / 60
SECONDS_BETWEEN_DRAGS = 0.8
# The label of each metric, with the function that selects its worst value.
METRICS = {
    "First update (s)": max,
    "Updates a second": min,
    "Settled after letting go (s)": max,
    "Report after letting go (s)": max,
    "Farthest change on settling (% of the diagonal)": max,
}
WAIT_FOR_FRAME_SCRIPT = (
    "new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
)


class EditorClient:
    """A websocket client that keeps the latest message of each kind, and the arrival time of each pose."""

    def __init__(self, socket: ClientConnection) -> None:
        self.socket = socket
        self.latest_messages: dict[str, dict] = {}
        self.pose_arrival_times: list[float] = []
        self.points = np.empty((0, 3), np.float32)  # of the latest pose

    def send_request(self, action: str, **fields: object) -> None:
        self.socket.send(json.dumps({"action": action, **fields}))

    def receive_message(self, timeout: float | None = None) -> None:
        """Receive and decode one message. `iarap.editor.server.encode_message` defines the format."""
        data = self.socket.recv(timeout)
        header_end = 4 + int.from_bytes(data[:4], "little")
        message = json.loads(data[4:header_end])
        self.latest_messages[message["kind"]] = message
        if message["kind"] == "pose":
            self.points = np.frombuffer(data, np.float32, offset=header_end).reshape(-1, 3)
            self.pose_arrival_times.append(time.perf_counter())

    def receive_messages(self, duration: float) -> None:
        """Receive messages for `duration` seconds."""
        deadline = time.perf_counter() + duration
        with suppress(TimeoutError):
            while (timeout := deadline - time.perf_counter()) > 0:
                self.receive_message(timeout)

    def wait_for_status(self, *prefixes: str) -> float:
        """Receive messages until the status starts with one of `prefixes`, and return that time."""
        messages = self.latest_messages
        while "state" not in messages or not messages["state"]["status"].startswith(prefixes):
            self.receive_message()
        return time.perf_counter()


def measure_drag(client: EditorClient, handle_name: str, relative_translation: np.ndarray) -> list[float]:
    """Drag a handle at constant speed, release it while it is still moving, and return the METRICS."""
    items = client.latest_messages["state"]["items"]
    key = next(item["key"] for item in items if item["name"] == handle_name)
    diagonal = compute_norms(np.subtract(*client.latest_messages["shape"]["bounds"]))
    client.receive_messages(SECONDS_BETWEEN_DRAGS)
    client.pose_arrival_times.clear()

    start_time = time.perf_counter()
    while (fraction := (time.perf_counter() - start_time + POINTER_INTERVAL_SECONDS) / DRAG_SECONDS) < 1:
        translation = fraction * diagonal * relative_translation
        client.send_request("drag", key=key, gestureId=start_time, translation=translation.tolist())
        client.receive_messages(POINTER_INTERVAL_SECONDS)
    client.send_request("release")
    release_time = time.perf_counter()
    update_count = len(client.pose_arrival_times)

    client.wait_for_status("Solving")
    preview_points = client.points
    pose_time = client.wait_for_status("Checking", "Settled")
    report_time = client.wait_for_status("Settled")
    return [
        client.pose_arrival_times[0] - start_time,
        update_count / (release_time - start_time),
        pose_time - release_time,
        report_time - release_time,
        100 * compute_norms(client.points - preview_points).max() / diagonal,
    ]


def measure_first_render(editor_arguments: list[object]) -> float:
    """Return the seconds from the command until a browser that is already open has rendered the shape."""
    with sync_playwright() as playwright:
        page = open_page(playwright)
        start_time = time.perf_counter()
        with launch_editor(editor_arguments) as address:
            page.goto(f"http://{address}")
            page.locator("#status").get_by_text(re.compile(".")).wait_for()
            page.evaluate(WAIT_FOR_FRAME_SCRIPT)
            return time.perf_counter() - start_time


def measure_drags(editor_arguments: list[object]) -> tuple[float, list[list[float]]]:
    """Return the seconds from the command until the shape arrives, and the METRICS of each of the DRAGS."""
    start_time = time.perf_counter()
    with (
        launch_editor(editor_arguments) as address,
        connect(f"ws://{address}", max_size=None, proxy=None) as socket,
    ):
        client = EditorClient(socket)
        arrival_seconds = client.wait_for_status("") - start_time
        client.wait_for_status("Settled")
        rows = [measure_drag(client, name, np.array(translation)) for name, translation in DRAGS]
        return arrival_seconds, rows


def main() -> None:
    """Run the benchmark on the demo figure, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, default=100_000)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    resolution = round(DEMO_RESOLUTION * (arguments.vertices / DEMO_VERTEX_COUNT) ** 0.5)
    mesh = demo.build_figure_mesh(resolution)
    with tempfile.TemporaryDirectory() as directory:
        shape_path = Path(directory, "figure.ply")
        handles_path = Path(directory, "handles.yaml")
        write_mesh(*mesh, shape_path)
        handles_path.write_text(demo.HANDLES_YAML)
        editor_arguments = [shape_path, handles_path, *arguments.overrides]
        render_seconds = measure_first_render(editor_arguments)
        arrival_seconds, rows = measure_drags(editor_arguments)

    print(f"{len(mesh.vertices):,} vertices")
    print(f"The shape arrives after {arrival_seconds:.1f} s. Chromium shows it after {render_seconds:.1f} s.")
    print("\n| Measure | Median | Worst |\n|---|---|---|")
    for (label, select_worst), values in zip(METRICS.items(), np.transpose(rows), strict=True):
        print(f"| {label} | {statistics.median(values):.2f} | {select_worst(values):.2f} |")


if __name__ == "__main__":
    main()
