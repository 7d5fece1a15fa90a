// Elements and figures. Strings only ever become text nodes, so nothing that a client wrote can turn into markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

export const bold = (text) => element("b", "", text);

export const legendItem = (colour, label, value) =>
  element("li", "", element("i", `swatch ${colour}`), `${label} `, bold(value));

/** `parts` maps each colour's class to its amount. */
export function bar(parts, total) {
  const pieces = Object.entries(parts).map(([colour, amount]) => {
    const piece = element("i", colour);
    piece.style.width = `${total ? (100 * amount) / total : 0}%`;
    return piece;
  });
  return element("div", "bar", ...pieces);
}

/** Changes only what differs. The browser may share its cores with the model, and a screen reader repeats changes. */
export function fill(parent, ...children) {
  const present = [...parent.childNodes];
  children.forEach((child, index) => {
    const [old, wanted] = [present[index], typeof child === "string" ? new Text(child) : child];
    if (!old) parent.append(wanted);
    else if (old.nodeName !== wanted.nodeName) old.replaceWith(wanted);
    else if (!old.isEqualNode(wanted)) update(old, wanted);
  });
  for (const spare of present.slice(children.length)) spare.remove();
}

const madeFrom = new WeakMap(); // each keyed element's item, as JSON

/**
 * As `fill`, for `[key, item]` pairs of a long list that shifts. `make` is called only for items that have changed.
 * An element stays with its key, so the browser keeps the reader's place. One whose text is selected is neither moved
 * nor removed, since either would end the selection.
 */
export function fillByKey(parent, entries, make) {
  const selection = getSelection();
  const range = selection.isCollapsed ? null : selection.getRangeAt(0);
  const selected = [...parent.children].find((child) => child.contains(range?.commonAncestorContainer));
  const present = Map.groupBy(parent.children, (child) => child.dataset.key);
  const children = entries.map(([key, item]) => {
    const [old, source] = [present.get(key)?.shift(), JSON.stringify(item)];
    if (madeFrom.get(old) === source) return old;
    if (old) update(old, make(item));
    const child = old ?? make(item);
    child.dataset.key = key;
    madeFrom.set(child, source);
    return child;
  });
  for (const spare of [...present.values()].flat()) if (spare !== selected) spare.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next || child === selected) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

function update(old, wanted) {
  if (old instanceof Text) {
    old.data = wanted.data;
    return;
  }
  for (const name of ["className", "title", "colSpan"]) if (old[name] !== wanted[name]) old[name] = wanted[name];
  if (old.style.cssText !== wanted.style.cssText) old.style.cssText = wanted.style.cssText;
  fill(old, ...wanted.childNodes);
}

/** A canvas is drawn anew when this changes. Unlike an element's width, it can be read without a layout. */
export const pageLook = () => `${document.documentElement.dataset.theme} ${pageWidth} ${devicePixelRatio}`;

let pageWidth = 0;

export function onResize(redraw) {
  new ResizeObserver(([{ contentRect }]) => {
    pageWidth = contentRect.width;
    redraw();
  }).observe(document.querySelector("header"));
}

export const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export const sum = (values) => values.reduce((total, value) => total + value, 0);

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");

export const count = orDash(WHOLE.format);
export const short = orDash((value) => SHORT.format(value < 10 ? Math.round(10 * value) / 10 : Math.round(value)));
export const percent = orDash((share) => `${Math.round(100 * share)}%`);
export const duration = orDash((seconds) =>
  seconds < 0.9995 ? `${Math.round(1000 * seconds)} ms` : `${+seconds.toFixed(seconds < 100 ? 1 : 0)} s`,
);
export const bytes = orDash((size) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  const scaled = size / 1024 ** power;
  return `${+scaled.toFixed(scaled < 100 && power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});
