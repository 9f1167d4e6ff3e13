// Markdown that arrives in pieces, drawn with work linear in its length.
//
// Finished blocks are drawn once, and only the open one again and again. That block may be long, a
// program for one, so the wait before a drawing grows with its cost: the work per second is level.

import { h } from "../ui/dom.js";
import { render, settledLength } from "./markdown.js";

const CHARACTERS_PER_MS = 50;
// The browser's layout still passes over finished blocks, at a fraction of the cost.
const SETTLED_WEIGHT = 1 / 16;
// A change to one element has the browser place all its siblings again.
const BLOCKS_IN_A_GROUP = 100;

export class GrowingText {
  node = h("div", { className: "prose" });
  #open = "";
  #openNodes = [];
  #settledCharacters = 0;
  #ungrouped = [];
  #timer = null;

  append(text) {
    const cost = this.#open.length + this.#settledCharacters * SETTLED_WEIGHT;
    // The parser counts a lone carriage return as a line, and `settledLength` does not.
    this.#open += text.replaceAll("\r", "");
    this.#timer ??= setTimeout(() => this.#draw(), cost / CHARACTERS_PER_MS);
  }

  /** Draws the whole text afresh, since a link may be defined far from its use. */
  finish(text) {
    clearTimeout(this.#timer);
    this.node.replaceChildren(render(text));
  }

  #draw() {
    this.#timer = null;
    for (const node of this.#openNodes) node.remove();
    const settled = settledLength(this.#open);
    if (settled) this.#settle(this.#open.slice(0, settled));
    this.#open = this.#open.slice(settled);
    const open = render(this.#open);
    this.#openNodes = [...open.childNodes];
    this.node.append(open);
  }

  #settle(source) {
    this.#settledCharacters += source.length;
    const blocks = render(source);
    this.#ungrouped = this.#ungrouped.concat([...blocks.childNodes]);
    this.node.append(blocks);
    // Each block is followed by a line break.
    if (this.#ungrouped.length < 2 * BLOCKS_IN_A_GROUP) return;
    const group = h("div", { className: "settled" });
    for (const node of this.#ungrouped.splice(0)) group.append(node);
    this.node.append(group);
  }
}
