// The side panel, the notices and the keyboard shortcuts.
// Each control displays the server's state, except while the user is operating it.

import {
  createHtmlElement,
  getElement,
  getItemColor,
  isHandle,
  renderList,
  showMessage,
  toCssColor,
} from "./elements.js";

const STIFFNESS_FACTORS = ["rigid", 100, 10, 3, 0.5, 0.2, 0.05];
/** The slider's value is the base-10 logarithm of a percentage of the shape's diagonal. */
const SIZE_SLIDER_RANGE = { min: -1, max: 2.1, step: 0.005 };

/** Return the instruction at the bottom of the viewport. */
function getHintText({ items, selected }, isRestPose) {
  if (isRestPose) return "This is the rest pose. A drag moves a joint, or the region of a handle.";
  const selectedItem = items.find((item) => item.key === selected?.key);
  if (selectedItem?.role === "joint") {
    return "Drag the joint to the center of the limb. It takes effect if it lies between two handles.";
  }
  const handleCount = items.filter(isHandle).length;
  if (handleCount === 0) return "Click a part that should stay fixed, such as the body. Drag to orbit.";
  if (handleCount === 1) return "Click a part that should move. With only one handle, a drag moves the whole shape.";
  return "Drag a colored part to move it, and the rings to rotate it.";
}

/** Return the id of the button that a keyboard `event` is the shortcut for, if any. */
function getShortcutButtonId(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey) return { z: event.shiftKey ? "redo" : "undo", y: "redo", s: "save" }[key];
  return { delete: "delete", backspace: "delete", f: "frame" }[key];
}

function createOption(value) {
  return createHtmlElement("option", { value }, typeof value === "number" ? `${value} times` : value);
}

function createTableRow(cells) {
  return createHtmlElement("tr", {}, ...cells.map((cell) => createHtmlElement("td", {}, cell)));
}

const formatPercent = (percent) => `${percent.toFixed(Math.abs(percent) < 9.95 ? 1 : 0)}%`;
const formatDestination = (path) => (path ? `Writes ${path}` : "As a download");

export class Panel {
  /** The slider that is being operated with the pointer or a key. */
  #activeSlider = null;
  /** The key of the item whose name was last typed. The selection may change before the name is submitted. */
  #renamedKey;

  /**
   * @param {import("./view.js").View} view
   * @param {(action: string, fields?: object) => void} sendRequest
   */
  constructor(view, sendRequest) {
    this.view = view;
    this.sendRequest = sendRequest;
    const getSelectedKey = () => view.state?.selected?.key ?? null;

    for (const action of ["undo", "redo"]) getElement(action).onclick = () => sendRequest(action);
    for (const action of ["save", "export", "restore", "discard", "pin", "delete"]) {
      getElement(action).onclick = (event) => {
        const isRepeatedClick = event.detail >= 2;
        if (!isRepeatedClick) sendRequest(action, { key: getSelectedKey() });
      };
    }
    const nameInput = getElement("name");
    nameInput.oninput = () => (this.#renamedKey = getSelectedKey());
    nameInput.onchange = () => sendRequest("rename", { key: this.#renamedKey, name: nameInput.value });
    nameInput.onkeydown = ({ key }) => {
      if (key === "Enter") nameInput.blur();
    };
    getElement("stiffness-factor").onchange = ({ target }) => {
      sendRequest("setStiffness", { key: getSelectedKey(), factor: target.value });
    };
    getElement("model").onchange = ({ target }) => sendRequest("setModel", { name: target.value });
    this.#addSliderListeners(getElement("level"), (percent, gestureId) => {
      sendRequest("setLevel", { percent, gestureId });
    });
    addEventListener("keydown", (event) => this.#handleKeyDown(event));
  }

  /** Display the view's current state. */
  update() {
    const { state } = this.view;
    if (!state) return;
    this.#updateHeader(state);
    this.#updateSettings(state);
    this.#updateItemList(state);
    this.#updateSelectedItem(state);
    this.#updateReport(state);
    this.#updateColorScale();
    this.#updateNotices(state);
  }

  /** Call `onInput` with each value of `slider`, and with a gesture id that is new for each drag of it. */
  #addSliderListeners(slider, onInput) {
    let gestureId;
    slider.oninput = (event) => {
      if (this.#activeSlider !== slider) {
        this.#activeSlider = slider;
        gestureId = event.timeStamp;
      }
      onInput(slider.valueAsNumber, gestureId);
    };
    const endGesture = () => {
      if (this.#activeSlider === slider) this.sendRequest("release");
      this.#activeSlider = null;
    };
    for (const type of ["change", "pointerup", "blur"]) slider.addEventListener(type, endGesture);
  }

  #handleKeyDown(event) {
    const buttonId = getShortcutButtonId(event);
    const isTyping = event.target === getElement("name");
    if (!buttonId || (isTyping && buttonId !== "save") || this.view.draggedPart) return;
    event.preventDefault();
    if (isTyping) event.target.blur(); // submits the name
    const allowsRepeat = buttonId === "undo" || buttonId === "redo";
    if (!event.repeat || allowsRepeat) getElement(buttonId).click();
  }

  /** Set the slider in `row` to `value` unless the user is operating it, and its label to `percent`. */
  #updateSliderRow(row, value, percent) {
    const [slider, output] = row.children;
    if (slider !== this.#activeSlider) slider.value = value;
    output.value = formatPercent(percent);
  }

  #updateHeader(state) {
    document.title = `${state.isUnsaved ? "* " : ""}${state.title} - iarap`;
    getElement("title").textContent = state.title;
    getElement("save").textContent = `Save handles${state.isUnsaved ? " *" : ""}`;
    getElement("save").title = formatDestination(state.savePath);
    getElement("export").title = formatDestination(state.exportPath);
    getElement("undo").disabled = !state.canUndo;
    getElement("redo").disabled = !state.canRedo;
  }

  #updateSettings({ models, model, levelPercent }) {
    renderList(getElement("model"), models, createOption);
    getElement("model").value = model;
    const levelRow = getElement("level-row");
    levelRow.hidden = levelPercent === null;
    this.#updateSliderRow(levelRow, levelPercent ?? 0, levelPercent ?? 0);
  }

  #createItemRow(item) {
    const button = createHtmlElement(
      "button",
      { value: item.key },
      createHtmlElement("i", { color: toCssColor(getItemColor(item)) }),
      createHtmlElement("span", {}, item.name),
      createHtmlElement("small", {}, item.role),
    );
    button.onclick = () => this.sendRequest("select", { key: item.key });
    return createHtmlElement("li", {}, button);
  }

  #updateItemList({ items, selected }) {
    const list = getElement("items");
    const rows = items.map(({ key, name, role }) => ({ key, name, role })); // without the moving markers
    renderList(list, rows, (row) => this.#createItemRow(row));
    for (const button of list.querySelectorAll("button")) {
      const isSelected = Number(button.value) === selected?.key;
      if (isSelected && button.ariaPressed !== "true") button.scrollIntoView({ block: "nearest" });
      button.setAttribute("aria-pressed", String(isSelected));
    }
  }

  #createSizeRow({ key, label }, index) {
    const slider = createHtmlElement("input", { type: "range", "aria-label": label, ...SIZE_SLIDER_RANGE });
    this.#addSliderListeners(slider, (value, gestureId) => {
      this.sendRequest("resize", { key, index, percent: 10 ** value, gestureId });
    });
    const output = createHtmlElement("output", {});
    return createHtmlElement("label", { title: "In percent of the shape's diagonal" }, label, slider, output);
  }

  #updateSelectedItem({ items, selected }) {
    getElement("details").hidden = !selected;
    if (!selected) return;
    const { key, sizes, stiffnessFactor } = selected;
    const { name, role } = items.find((item) => item.key === key);
    const nameInput = getElement("name");
    if (document.activeElement !== nameInput) nameInput.value = name;

    const sizeList = getElement("sizes");
    const sizeRows = sizes.map(({ label }) => ({ key, label }));
    renderList(sizeList, sizeRows, (row, index) => this.#createSizeRow(row, index));
    for (const [index, { percent }] of sizes.entries()) {
      this.#updateSliderRow(sizeList.children[index], Math.log10(percent), percent);
    }

    const factorSelect = getElement("stiffness-factor");
    const factors = new Set([...STIFFNESS_FACTORS, stiffnessFactor ?? "rigid"]);
    getElement("stiffness-row").hidden = stiffnessFactor === null;
    renderList(factorSelect, [...factors], createOption);
    factorSelect.value = stiffnessFactor;
    getElement("pin").disabled = role !== "moved";
  }

  #updateReport({ status, warnings, metricRows }) {
    const hasWarnings = warnings.length > 0;
    getElement("status").textContent = hasWarnings ? `${status}, with warnings` : status;
    getElement("status").classList.toggle("error", hasWarnings);
    renderList(getElement("warnings"), warnings, (text) => createHtmlElement("p", { class: "notice error" }, text));
    const table = getElement("metrics");
    table.classList.toggle("stale", !metricRows);
    if (metricRows) renderList(table, metricRows, createTableRow);
  }

  #updateColorScale() {
    const { shape, strain, options } = this.view;
    getElement("color-scale").hidden = !(options.showErrorMap && strain);
    if (!strain) return;
    const { colormap, label } = shape.colorScale;
    const colorStops = colormap.map((color) => toCssColor(color.map((value) => 255 * value)));
    getElement("color-bar").style.background = `linear-gradient(to right, ${colorStops})`;
    getElement("color-scale-label").textContent = `0 to ${strain.scaleMax}+: ${label}`;
  }

  #updateNotices(state) {
    const showsExportProgress = state.isExporting && !state.message.text;
    showMessage(showsExportProgress ? { text: "Exporting.", isSuccess: true } : state.message);
    getElement("disconnected").hidden = true;
    getElement("recovery-error").hidden = !state.hasRecoveryError;
    getElement("recovery-prompt").hidden = !state.recoveryTimestamp;
    getElement("recovery-timestamp").textContent = state.recoveryTimestamp;
    getElement("hint").textContent = getHintText(state, this.view.options.showRestPose);
  }
}
