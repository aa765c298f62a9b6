// DOM helpers, and the colors of items. Strings only become text nodes, so names cannot inject markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const ROLE_COLORS = {
  pinned: [30, 110, 220],
  moved: [0, 160, 90],
  joint: [150, 60, 210],
  rigid: [70, 75, 95],
  stiff: [115, 120, 140],
  soft: [240, 120, 170],
};
const SELECTED_COLOR = [255, 140, 0];

/** For each element that `renderList` has filled, its list as JSON. */
const renderedLists = new WeakMap();

export const getElement = (id) => document.getElementById(id);

/** The attribute `color` becomes a style property, since the Content-Security-Policy forbids `style`. */
function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "color") element.style.color = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

/** Create an HTML element with `attributes`, and with `children` that are elements or strings. */
export function createHtmlElement(tag, attributes, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

/** Create an SVG element with `attributes` and `children`. */
export function createSvgElement(tag, attributes, ...children) {
  return initializeElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

/**
 * Give `parent` one child for each entry of `list`. If the list is unchanged, the existing children are kept,
 * together with their focus and pointer capture.
 * @param {Element} parent
 * @param {any[]} list JSON data.
 * @param {(entry: any, index: number) => Element} createChild
 */
export function renderList(parent, list, createChild) {
  const json = JSON.stringify(list);
  if (renderedLists.get(parent) === json) return;
  parent.replaceChildren(...list.map(createChild));
  renderedLists.set(parent, json);
}

/** Display `text` in the status notice, or hide the notice if `text` is empty. */
export function showMessage({ text, isSuccess }) {
  const notice = getElement("message");
  notice.textContent = text;
  notice.hidden = !text;
  notice.classList.toggle("error", !isSuccess);
}

/** Return whether `item` is a handle, rather than a joint or a stiffness entry. */
export const isHandle = (item) => item.role === "pinned" || item.role === "moved";

/** Return the RGB color of `item` in [0, 255]. `selected` is the state of the selected item, if any. */
export const getItemColor = (item, selected) => (item.key === selected?.key ? SELECTED_COLOR : ROLE_COLORS[item.role]);

/** Convert an RGB color in [0, 255] to a CSS value. */
export const toCssColor = (color) => `rgb(${color})`;
