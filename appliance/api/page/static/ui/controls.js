// Buttons, fields and cards.

import { h } from "./dom.js";
import { announce } from "./feedback.js";
import { icon } from "./icons.js";

const COPIED_MS = 1500;

/** Runs `action` unless it is running. A disabled control would lose the focus meanwhile. */
async function once(control, action) {
  if (control.ariaDisabled) return;
  control.ariaDisabled = "true";
  try {
    await action();
  } finally {
    control.ariaDisabled = null;
  }
}

export function button(label, action, className = "") {
  const onclick = () => once(control, action);
  const control = h("button", { type: "button", className, onclick }, label);
  return control;
}

export function iconButton(name, label, action) {
  return Object.assign(button(icon(name), action, "bare"), { ariaLabel: label, title: label });
}

export function copyButton(label, text) {
  const control = iconButton("copy", label, async () => {
    if (!isSecureContext)
      throw new Error("A page may copy only over HTTPS. Select the text instead.");
    await navigator.clipboard.writeText(text());
    announce("Copied");
    control.replaceChildren(icon("check"));
    setTimeout(() => control.replaceChildren(icon("copy")), COPIED_MS);
  });
  return control;
}

/** Runs `action` when `form` is submitted, and shows a failure in its alert. */
export function onSubmit(form, action) {
  const alert = form.querySelector("[role=alert]");
  form.onsubmit = (event) => {
    event.preventDefault();
    alert.replaceChildren();
    once(form.querySelector("[type=submit]"), action).catch((error) => {
      alert.replaceChildren(...withCode(error.message));
    });
  };
}

/** One labelled control and its button, on a line. */
export function lineForm(label, control, verb, action) {
  const form = h(
    "form",
    { className: "line-form" },
    h("label", {}, h("span", {}, label), control),
    h("button", { type: "submit", className: "primary" }, verb),
    h("p", { role: "alert", className: "fault" }),
  );
  onSubmit(form, action);
  return form;
}

/** The box's messages put commands in backticks. */
export function withCode(message) {
  return message.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

export function card(title, ...children) {
  const heading = h("h2", {}, title);
  return h("section", { className: "card", ariaLabel: title, tabIndex: -1 }, heading, ...children);
}

export function copyField(label, value) {
  return h(
    "div",
    { className: "copy-field", role: "group", ariaLabel: label },
    h("span", {}, label),
    h("code", {}, value),
    copyButton(`Copy: ${label}`, () => value),
  );
}

export function codeBlock(title, code) {
  return h(
    "div",
    { className: "code-block", dir: "ltr" },
    h(
      "div",
      {},
      h("span", {}, title),
      copyButton("Copy the code", () => code.textContent),
    ),
    h("pre", { tabIndex: 0 }, code),
  );
}
