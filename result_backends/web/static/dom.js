// Finding elements, and bringing them up to date in place.

export const all = (selector, root = document) => [...root.querySelectorAll(selector)];
export const byId = (id) => document.getElementById(id);
// A form's `id` property is its field of that name, if it has one.
const idOf = (node) => node.getAttribute?.("id");

// Gives `parent` the children of `fresh`, and touches only what differs. So a selection, the focus,
// a scroll, a tick and an opened <details> all stay. An element with an id is matched by that.
export function patch(parent, fresh) {
  const focused = document.activeElement;
  patchChildren(parent, fresh);
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // it was moved
}

function patchChildren(parent, fresh) {
  const wanted = new Set([...fresh.children].map(idOf));
  const kept = new Map();
  for (const child of [...parent.children].filter(idOf)) {
    if (wanted.has(idOf(child))) kept.set(idOf(child), child);
    else child.remove();
  }
  let next = parent.firstChild;
  const dropNext = () => {
    next = next.nextSibling;
    (next?.previousSibling ?? parent.lastChild).remove();
  };
  for (const node of [...fresh.childNodes]) {
    const old = idOf(node) ? kept.get(idOf(node)) : nextAlike(next, node);
    kept.delete(idOf(node));
    while (old && next !== old && !idOf(next)) dropNext();
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? node, next);
    if (old) patchNode(old, node);
  }
  while (next) dropNext();
}

// Returns the first node from `old` on that can become `node`, without passing one with an id.
function nextAlike(old, node) {
  while (old && node instanceof Element && !(old instanceof Element)) old = old.nextSibling;
  return old && !idOf(old) && old.nodeName === node.nodeName ? old : undefined;
}

export function patchNode(old, node) {
  if (old.nodeName !== node.nodeName) return old.replaceWith(node);
  if (!(old instanceof Element)) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, node);
}
