// Where a message is written, a model chosen and an answer stopped.

import { iconButton } from "../ui/controls.js";
import { fill, h } from "../ui/dom.js";
import { icon } from "../ui/icons.js";

const MODEL_KEY = "lmsp.model";
const hasKeyboard = matchMedia("(pointer: fine)");

export class Composer {
  #text = h("textarea", {
    rows: 1,
    dir: "auto",
    ariaLabel: "Message",
    placeholder: "Ask anything",
  });
  #models = h("select", { ariaLabel: "Model", hidden: true });
  #send = h("button", { type: "submit", className: "round", ariaLabel: "Send" }, icon("send"));
  #stop;

  /** The draft outlives a reload, until `send(text)` says that the box has accepted it. */
  constructor(conversationId, { send, stop }) {
    this.conversationId = conversationId;
    this.#stop = Object.assign(iconButton("stop", "Stop", stop), {
      className: "round",
      hidden: true,
    });
    const controls = h("div", {}, this.#models, this.#send, this.#stop);
    this.node = h("form", { className: "composer" }, this.#text, controls);
    this.node.onsubmit = async (event) => {
      event.preventDefault();
      const text = this.#text.value.trim();
      if (!text || !this.model || this.#send.hidden || this.#text.readOnly) return;
      this.#text.readOnly = true;
      try {
        const draftKey = this.#draftKey;
        await send(text);
        sessionStorage.removeItem(draftKey);
        this.#text.value = "";
        this.#fit();
      } finally {
        this.#text.readOnly = false;
      }
    };
    this.#text.value = sessionStorage.getItem(this.#draftKey);
    this.#text.oninput = () => {
      this.#fit();
      sessionStorage.setItem(this.#draftKey, this.#text.value);
    };
    this.#text.onkeydown = (event) => {
      // On a phone the key makes a new line, and in an input method it picks a word.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard.matches)
        return;
      event.preventDefault();
      this.node.requestSubmit();
    };
    this.#models.onchange = () => localStorage.setItem(MODEL_KEY, this.model);
    requestAnimationFrame(() => this.#fit());
  }

  get #draftKey() {
    return `lmsp.draft.${this.conversationId ?? "new"}`;
  }

  get model() {
    return this.#models.value;
  }

  /** Offers `models`, and picks `wanted`, the user's last choice or one that is loaded. */
  offer(models, wanted) {
    const loaded = models.find(({ state }) => state === "loaded");
    const choices = [wanted, localStorage.getItem(MODEL_KEY), loaded?.id, models[0]?.id];
    fill(
      this.#models,
      models.map(({ id }) => new Option(id, id)),
    );
    this.#models.value = choices.find((choice) => models.some(({ id }) => id === choice));
    this.#models.hidden = this.#send.disabled = !models.length;
  }

  set answering(answering) {
    const hadFocus = [this.#send, this.#stop].includes(document.activeElement);
    this.#send.hidden = answering;
    this.#stop.hidden = !answering;
    if (hadFocus) this.focus();
  }

  /** Not on a phone, where the keyboard would cover the conversation. */
  focus() {
    if (hasKeyboard.matches) this.#text.focus();
  }

  #fit() {
    this.#text.style.height = "auto";
    this.#text.style.height = `${this.#text.scrollHeight}px`;
  }
}
