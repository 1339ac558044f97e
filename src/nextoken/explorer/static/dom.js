// Views describe elements with `h`; `render` changes the page to match. Elements are kept where they can be, so
// focus and transitions survive. Text only ever becomes text nodes: nothing here parses markup.

const PROPERTIES = new Set(["value", "disabled", "readOnly", "tip"]);
const drawn = new WeakMap(); // element → the description that it shows

/** `h("button.primary", {onclick}, "Go")`. `vars` sets CSS variables; `paint` is [function, ...its arguments]. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const names = classes.concat(props?.class).filter(Boolean).join(" ");
  return { tag: tag || "div", props: { ...props, class: names || null }, children };
}

/** A view that is described anew only when its arguments change. */
export function memo(view) {
  let last = null;
  return (...given) => {
    if (!last || given.some((item, index) => item !== last.given[index])) last = { given, shown: view(...given) };
    return last.shown;
  };
}

export function render(parent, children) {
  let node = match(parent, parent.firstChild, children);
  while (node) {
    const next = node.nextSibling;
    node.remove();
    node = next;
  }
}

/** Make the nodes from `node` on show `child`, or a nested list of them. Returns the first node left over. */
function match(parent, node, child) {
  if (Array.isArray(child)) return child.reduce((next, item) => match(parent, next, item), node);
  return (child?.tag ? element(parent, node, child) : text(parent, node, child)).nextSibling;
}

function place(parent, old, fresh) {
  if (old) old.replaceWith(fresh);
  else parent.append(fresh);
  return fresh;
}

// A child that is left out (null or false) keeps its place as empty text, so that its siblings keep their elements.
function text(parent, old, child) {
  const data = child === false ? "" : String(child ?? "");
  if (old?.nodeType !== Node.TEXT_NODE) return place(parent, old, document.createTextNode(data));
  if (old.data !== data) old.data = data;
  return old;
}

function element(parent, old, { tag, props, children }) {
  const node = old?.localName === tag ? old : place(parent, old, document.createElement(tag));
  const before = drawn.get(node) ?? {};
  if (before === props) return node; // the very description that it already shows
  drawn.set(node, props);
  render(node, children);
  for (const name in before) if (!(name in props)) set(node, name, undefined, before[name]);
  for (const name in props) if (props[name] !== before[name]) set(node, name, props[name], before[name]);
  return node;
}

function set(node, name, value, before) {
  if (name === "vars") {
    for (const key in { ...before, ...value }) {
      if (value?.[key] !== before?.[key]) node.style.setProperty(`--${key}`, value?.[key] ?? "");
    }
  } else if (name === "paint") {
    if (value?.some((item, index) => item !== before?.[index])) value[0](node, ...value.slice(1));
  } else if (name.startsWith("on")) {
    node[name] = value ?? null;
  } else if (PROPERTIES.has(name)) {
    if (node[name] !== value) node[name] = value ?? "";
  } else if (value === undefined || value === null) {
    node.removeAttribute(name);
  } else {
    node.setAttribute(name, value);
  }
}
