// Building elements. A string always becomes text, never markup.

/** `properties` are DOM properties, such as `className` or `onclick`. Falsy children are skipped. */
export function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  fill(element, ...children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const byId = (id) => document.getElementById(id);

/** A name from outside. Its direction cannot reorder the text around it. */
export const isolated = (name) => h("bdi", {}, name);

/** Leaves text that is the same alone, so that a selection holds and a screen reader is quiet. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Returns a function that makes `container` show a list of items with ids. `create(item)` gives
 * `{ node, update(item) }`. A row lasts as long as its item, so that it keeps the focus.
 */
export function keyedList(container, create) {
  let rows = new Map();
  return (items) => {
    const before = rows;
    rows = new Map(items.map((item) => [item.id, before.get(item.id) ?? create(item)]));
    for (const [id, { node }] of before) {
      if (rows.has(id)) continue;
      if (node.contains(document.activeElement)) container.closest("[tabindex]")?.focus();
      node.remove();
    }
    let next = container.firstChild;
    for (const item of items) {
      const { node, update } = rows.get(item.id);
      update(item);
      if (node === next) next = node.nextSibling;
      else container.insertBefore(node, next);
    }
  };
}
