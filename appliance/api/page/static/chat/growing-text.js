// Markdown that arrives in pieces, drawn in time linear in its length.
//
// Finished blocks are drawn once, and only the open one again and again. If that is long, it is
// drawn again only after growing by a share of its length; meanwhile new text is added plain.

import { h } from "../ui/dom.js";
import { render, settledLength } from "./markdown.js";

const SHORT_BLOCK = 2000;
const GROWTH = 1 + 1 / 16;

export class GrowingText {
  node = h("div", { className: "prose" });
  #open = "";
  #openNodes = [];
  #drawnLength = 0;
  #waiting = "";
  #frame = null;

  append(text) {
    this.#waiting += text;
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  /** Draws the whole text afresh, since a link may be defined far from its use. */
  finish(text) {
    cancelAnimationFrame(this.#frame);
    this.node.replaceChildren(render(text));
  }

  #draw() {
    // The parser counts a lone carriage return as a line, and `settledLength` does not.
    const added = this.#waiting.replaceAll("\r", "");
    this.#waiting = "";
    this.#frame = null;
    this.#open += added;
    if (this.#drawnLength > SHORT_BLOCK && this.#open.length < this.#drawnLength * GROWTH) {
      lastTextHolder(this.node).append(added);
      return;
    }
    for (const node of this.#openNodes) node.remove();
    const settled = settledLength(this.#open);
    if (settled) this.node.append(render(this.#open.slice(0, settled)));
    this.#open = this.#open.slice(settled);
    this.#drawnLength = this.#open.length;
    const open = render(this.#open);
    // The parser ends an open code block with a line break, though its last line may go on.
    const last = lastTextHolder(open);
    if (last.parentNode?.localName === "pre" && !this.#open.endsWith("\n")) {
      last.textContent = last.textContent.replace(/\n$/, "");
    }
    this.#openNodes = [...open.childNodes];
    this.node.append(open);
  }
}

function lastTextHolder(node) {
  while (node.lastElementChild && !node.matches?.("p, td")) {
    if (node.lastElementChild.matches("a, br, em, s, strong, li > code")) break;
    node = node.lastElementChild;
  }
  return node;
}
