// The entry point, which connects the view, the panel and the pointer to the server.

import { ORIENTATIONS } from "./camera.js";
import { createHtmlElement, getElement, renderList, showMessage } from "./elements.js";
import { connectToServer } from "./link.js";
import { Panel } from "./panel.js";
import { addPointerListeners } from "./pointer.js";
import { Shape } from "./shape.js";
import { View } from "./view.js";

const CAMERA_STORAGE_KEY = "camera";
const DOWNLOAD_URL_LIFETIME_MS = 60_000;
const DEFAULT_BOUNDS = [[-1, -1, -1], [1, 1, 1]];
/** The id of the checkbox for each of `View.options`. */
const OPTION_CHECKBOX_IDS = {
  showRestPose: "show-rest-pose",
  showErrorMap: "show-error-map",
  showHandles: "show-handles",
  showColors: "show-colors",
};

addEventListener("error", ({ error, message }) => showMessage({ text: error?.message ?? message, isSuccess: false }));

/** Exported for tests and benchmarks. */
export const view = new View();
/** The bounds of the shape that the camera was set up for, as a string. */
let cameraBoundsKey = null;

function updatePage() {
  panel.update();
  view.requestRedraw();
}

/** Replace the shape. The camera is restored after a reload, and reset for a shape with other bounds. */
function handleShape(layers) {
  view.shape = new Shape(layers);
  view.strain = null;
  const boundsKey = String(layers.bounds);
  if (boundsKey !== cameraBoundsKey) {
    const stored = JSON.parse(sessionStorage.getItem(CAMERA_STORAGE_KEY));
    if (stored?.boundsKey === boundsKey) view.camera.state = stored.state;
    else view.camera.resetView(view.camera.state.upAxis, layers.bounds);
    cameraBoundsKey = boundsKey;
  }
  getElement("up-axis").value = view.camera.state.upAxis;
}

/** The state is the last message of each update, so only it triggers a redraw. */
function handleState(state) {
  view.state = state;
  updatePage();
}

function handleDownload({ name, content }) {
  const href = URL.createObjectURL(new Blob([content]));
  createHtmlElement("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
  sendRequest("acknowledgeDownload");
}

/** Set up the controls that change only the view, and send no request. */
function addViewControlListeners() {
  for (const [option, id] of Object.entries(OPTION_CHECKBOX_IDS)) {
    const checkbox = getElement(id);
    checkbox.checked = view.options[option];
    checkbox.onchange = () => {
      view.options[option] = checkbox.checked;
      updatePage();
    };
  }
  const upAxisSelect = getElement("up-axis");
  renderList(upAxisSelect, Object.keys(ORIENTATIONS), (upAxis) => createHtmlElement("option", {}, upAxis));
  upAxisSelect.onchange = () => {
    view.camera.resetView(upAxisSelect.value, view.shape?.computeBounds() ?? DEFAULT_BOUNDS);
    view.requestRedraw();
  };
  getElement("frame").onclick = () => {
    if (view.shape) view.camera.fitBounds(view.shape.computeBounds());
    view.requestRedraw();
  };
}

function storeCamera() {
  const stored = { boundsKey: cameraBoundsKey, state: view.camera.state };
  sessionStorage.setItem(CAMERA_STORAGE_KEY, JSON.stringify(stored));
}

const messageHandlers = {
  shape: handleShape,
  overlays: ({ overlays }) => (view.shape.overlays = overlays),
  pose: ({ points }) => (view.shape.posedPoints = points),
  strain: (strain) => (view.strain = strain.values ? strain : null),
  state: handleState,
  download: handleDownload,
};
const sendRequest = connectToServer(messageHandlers, () => (getElement("disconnected").hidden = false));
const panel = new Panel(view, sendRequest);
addPointerListeners(view, sendRequest);
addViewControlListeners();
addEventListener("pagehide", storeCamera);
