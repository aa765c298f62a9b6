"""A page object that operates the editor in a browser, and runs the editor's event loop on demand."""

import io

import numpy as np
from PIL import Image

from iarap.editor.app import Editor
from iarap.editor.server import HOST, EditorServer, create_listener

TIMEOUT_MS = 300_000  # long enough for a slow machine
CAPTURE_SOCKET_SCRIPT = (
    "WebSocket = class extends WebSocket { constructor(url) { window.socket = super(url); } }"
)
WAIT_UNTIL_SCRIPT = """
async function waitUntil(condition) {
  const deadline = Date.now() + TIMEOUT_MS;
  while (!condition()) {
    if (Date.now() > deadline) throw new Error(`Timed out waiting for ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
}""".replace("TIMEOUT_MS", str(TIMEOUT_MS))
SEND_BARRIER_SCRIPT = """
await waitUntil(() => socket.readyState === WebSocket.OPEN);
socket.send(JSON.stringify({ action: "barrier" }));
"""


def evaluate_in_page(page, body, argument=None):
    """Run `body` as an async JavaScript function, with `view`, `waitUntil` and `argument` in scope."""
    prelude = f"const {{ view }} = await import('./main.js'); {WAIT_UNTIL_SCRIPT}"
    return page.evaluate(f"async (argument) => {{ {prelude} {body} }}", argument)


class BarrierEditor(Editor):
    """An `Editor` that counts `barrier` requests in `barrier_count`.

    A `barrier` request is counted only after all earlier requests from the same page have been handled.
    """

    barrier_count = 0

    def _handle_request(self, request, page):
        if request["action"] == "barrier":
            self.barrier_count += 1
        else:
            super()._handle_request(request, page)


class EditorPage:
    """A page object that operates the editor of `session` in the browser `page`.

    Each input method blocks until the editor has processed the input and the page has rendered the result.
    Points are in input coordinates, and screen positions are in CSS pixels.
    """

    def __init__(self, page, session):
        self.page = page
        self.session = session
        self.server = EditorServer(create_listener(0))
        self.editor = BarrierEditor(self.server, session)
        page.add_init_script(CAPTURE_SOCKET_SCRIPT)
        page.goto(f"http://{HOST}:{self.server.port}")
        self.wait_for_render()

    @property
    def vertices(self):
        """The points (N, 3) that the page renders."""
        values = evaluate_in_page(self.page, "return view.shape.points.join()").split(",")
        return self.session.shape.normalization.denormalize_points(np.array(values, float).reshape(-1, 3))

    @property
    def gizmo_position(self):
        return np.array(evaluate_in_page(self.page, "return view.camera.projectPoint(view.gizmoCenter)"))

    def _is_session_busy(self):
        return self.session.worker.is_busy or not self.session.callback_queue.empty()

    def wait_for_render(self, until_idle=True):
        """Process pending requests (and worker jobs if `until_idle`), then wait for the page to render."""
        barrier = self.editor.barrier_count + 1
        evaluate_in_page(self.page, SEND_BARRIER_SCRIPT)
        while self.editor.barrier_count < barrier or (until_idle and self._is_session_busy()):
            self.editor.process_events()
        state = self.editor.state_builder.build_state()
        self.server.publish_messages({"state": state | {"barrier": barrier}})
        script = "await waitUntil(() => view.state?.barrier === argument && view.frameRequestId === null)"
        evaluate_in_page(self.page, script, barrier)

    def project_to_screen(self, point):
        normalized = self.session.shape.normalization.normalize_points(np.array(point, float)).tolist()
        return np.array(evaluate_in_page(self.page, "return view.camera.projectPoint(argument)", normalized))

    def get_pixel_color(self, point):
        """Return the RGB color (3,) that is rendered at the projection of `point`."""
        x, y = self.project_to_screen(point)
        screenshot = self.page.screenshot(clip={"x": x, "y": y, "width": 2, "height": 2})
        return np.array(Image.open(io.BytesIO(screenshot)).getpixel((0, 0))[:3])

    def get_element_text(self, element_id):
        """Return the text of the element with `element_id`, or an empty string if that element is hidden."""
        element = self.page.locator(f"#{element_id}")
        text = element.inner_text()  # which fails if there is no such element
        return text if element.is_visible() else ""

    def click_point(self, point, tool=None):
        if tool:
            self.page.locator("#tools").get_by_text(tool).click()
        self.page.mouse.click(*self.project_to_screen(point))
        self.wait_for_render()

    def drag_mouse(self, start_position, offset):
        """Drag from `start_position` by `offset` pixels, and return `vertices` read before mouse-up."""
        self.page.mouse.move(*start_position)
        self.page.mouse.down()
        for fraction in (0.5, 1):
            self.page.mouse.move(*(start_position + fraction * np.array(offset)))
            self.wait_for_render(until_idle=False)
        preview_vertices = self.vertices
        self.page.mouse.up()
        self.wait_for_render()
        return preview_vertices

    def click_button(self, name, click_count=1):
        self.page.get_by_role("button", name=name).click(click_count=click_count)
        self.wait_for_render()

    def press_keys(self, keys):
        self.page.keyboard.press(keys)
        self.wait_for_render()

    def drag_slider(self, name, fraction):
        """Drag the slider labeled `name` from its center to `fraction` (0 to 1) of its width."""
        box = self.page.get_by_role("slider", name=name).bounding_box()
        center = np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])
        self.drag_mouse(center, [(fraction - 0.5) * box["width"], 0])
