// Telling the user: to a screen reader, in a passing message, or with a question.

import { byId, h } from "./dom.js";

const TOAST_MS = 10_000;

export function announce(text) {
  byId("announcer").textContent = text;
}

export function toast(...content) {
  const message = h("p", { onclick: () => message.remove() }, ...content);
  byId("toast").replaceChildren(message);
  setTimeout(() => message.remove(), TOAST_MS);
}

/** Asks before something that cannot be undone. */
export function confirmed(title, consequence, verb) {
  const dialog = h(
    "dialog",
    {},
    h("h2", { id: "question" }, title),
    h("p", { id: "consequence" }, consequence),
    h(
      "div",
      { className: "actions" },
      h("button", { autofocus: true, onclick: () => dialog.close() }, "Cancel"),
      h("button", { className: "danger", onclick: () => dialog.close("yes") }, verb),
    ),
  );
  dialog.setAttribute("aria-labelledby", "question");
  dialog.setAttribute("aria-describedby", "consequence");
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
