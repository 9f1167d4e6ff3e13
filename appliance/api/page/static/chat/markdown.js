// A model's Markdown as elements. Three things keep it harmless, each on its own: the parser takes
// no HTML and makes no images, the sanitiser lets only text markup through, and the content
// security policy loads nothing from elsewhere.

import { codeBlock } from "../ui/controls.js";
import { h } from "../ui/dom.js";
import purify from "../vendor/dompurify/purify.es.mjs";
import MarkdownIt from "../vendor/markdown-it/markdown-it.esm.min.mjs";

const LINK = /^(https?:\/\/|mailto:)/i;
const HEADINGS = { h1: "h3", h2: "h3", h3: "h4", h4: "h5", h5: "h6", h6: "h6" };
const ALLOWED = {
  ALLOWED_TAGS:
    "a blockquote br code em h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul".split(
      " ",
    ),
  ALLOWED_ATTR: ["href", "start", "class"],
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ html: false, breaks: true });
parser.validateLink = (url) => LINK.test(url);

parser.renderer.rules.image = (tokens, index) => {
  const { escapeHtml } = parser.utils;
  const image = tokens[index];
  const label = `Image: ${image.content || image.attrGet("src")}`;
  return `<a href="${escapeHtml(image.attrGet("src"))}">${escapeHtml(label)}</a>`;
};

parser.core.ruler.push("fit_the_page", ({ tokens }) => {
  for (const token of tokens) {
    // The page has the first two levels of headings, and its policy forbids inline styles.
    if (token.type.startsWith("heading_")) token.tag = HEADINGS[token.tag];
    const alignment = token.attrGet("style")?.replace("text-align:", "align-");
    if (alignment) token.attrs = [["class", alignment]];
  }
});

export function render(source) {
  const fragment = purify.sanitize(parser.render(source), ALLOWED);
  for (const block of fragment.children) block.dir = "auto";
  for (const link of fragment.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of fragment.querySelectorAll("code")) code.dir = "ltr";
  for (const code of fragment.querySelectorAll("pre > code")) {
    code.parentNode.replaceWith(codeBlock(code.className.replace("language-", ""), code));
  }
  for (const table of fragment.querySelectorAll("table")) {
    const scroller = h("div", { className: "table", dir: "auto", tabIndex: 0 });
    table.removeAttribute("dir");
    table.replaceWith(scroller);
    scroller.append(table);
  }
  return fragment;
}

/** The length of the blocks at the start of `source` that no further text can change. */
export function settledLength(source) {
  // A line that is not finished may yet join the block before it, as "2" does by becoming "2.".
  const lines = source.split("\n").slice(0, -1);
  const blocks = parser
    .parse(lines.join("\n"), {})
    .filter((token) => token.level === 0 && token.map);
  const open = blocks.at(-1)?.map[0] ?? 0;
  return lines.slice(0, open).reduce((length, line) => length + line.length + 1, 0);
}
