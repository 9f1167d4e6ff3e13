// One question and its answer.

import { get } from "../lmsp/api.js";
import { POLL_MS, pause, persist } from "../lmsp/patience.js";
import { follow, isActive, taskIdOf } from "../lmsp/tasks.js";
import { button, copyButton, withCode } from "../ui/controls.js";
import { fill, h, setText } from "../ui/dom.js";
import { announce } from "../ui/feedback.js";
import { facts, number } from "../ui/format.js";
import { questionOf } from "./conversations.js";
import { GrowingText } from "./growing-text.js";

export class TurnView {
  #reasoning = new GrowingText();
  #answer = new GrowingText();
  #fold = h(
    "details",
    { className: "reasoning", hidden: true },
    h("summary", {}, "Reasoning"),
    this.#reasoning.node,
  );
  #state = h("p", { className: "working" }, "Waiting for the model");
  #footer = h("div", { className: "turn-footer" }, this.#state);
  #askAgain;
  /** Whether an event has come since the last look for the cause of a wait. */
  #heard = false;

  /** `askAgain(settings)` asks the same question in this turn's place. */
  constructor(turn, askAgain) {
    this.turn = turn;
    this.#askAgain = askAgain;
    this.node = h(
      "article",
      { className: "turn" },
      h("h2", { className: "unseen" }, "You asked"),
      h("p", { className: "question", dir: "auto" }, questionOf(turn)),
      h("h2", { className: "unseen" }, "Answer"),
      this.#fold,
      h("div", { className: "answer" }, this.#answer.node),
      this.#footer,
    );
    if (!isActive(turn.response)) this.#finish();
  }

  /** Shows the answer as it comes, from its start. Resolves once it has ended. */
  async stream(signal) {
    announce("Waiting for the answer");
    this.#explainWait(signal);
    for await (const event of follow(taskIdOf(this.turn.id), signal)) {
      this.#heard = true;
      if (event.type === "response.reasoning.delta") {
        this.#fold.hidden = false;
        this.#reasoning.append(event.delta);
        setText(this.#state, "Thinking");
      } else if (event.type === "response.output_text.delta") {
        this.#answer.append(event.delta);
        setText(this.#state, "Answering");
      } else if (event.response) {
        this.turn.response = event.response;
      }
    }
    this.#finish();
    // A screen reader gets the answer once and whole, not a word at a time.
    const { response } = this.turn;
    announce(facts(this.#answer.node.textContent, ending(response), response.error?.detail));
  }

  /** A task that waits for an absent upstream or for disk space says so in no event. */
  async #explainWait(signal) {
    for (await pause(signal); isActive(this.turn.response); await pause(signal, POLL_MS)) {
      if (this.#heard) {
        this.#heard = false;
        continue;
      }
      const task = await persist(() => get(`tasks/${taskIdOf(this.turn.id)}`), signal);
      if (!isActive(task)) return;
      if (task.error && !this.#heard) setText(this.#state, `Waiting: ${task.error.detail}`);
    }
  }

  #finish() {
    const { response } = this.turn;
    const thoughts = response.output.filter((item) => item.type === "reasoning");
    this.#fold.hidden = !thoughts.length;
    this.#reasoning.finish(thoughts.map((item) => item.text).join("\n\n"));
    this.#answer.finish(response.output_text);
    const again = (label, settings) => button(label, () => this.#askAgain(settings), "small again");
    fill(
      this.#footer,
      response.error && h("p", { className: "fault" }, withCode(response.error.detail)),
      response.output_text && copyButton("Copy the answer", () => response.output_text),
      h("span", {}, facts(ending(response), response.model, speed(response))),
      response.error?.code === "context_length_exceeded" &&
        again("Leave out the oldest messages", { truncation: "auto" }),
      response.status !== "completed" && again("Ask again", {}),
    );
  }
}

function ending({ status, stop_reason }) {
  if (stop_reason === "length") return "Cut short at the length limit";
  return { cancelled: "Stopped", failed: "Failed" }[status];
}

function speed({ usage, timings }) {
  const measurable = usage.output_tokens > 1 && timings.output > 0;
  return measurable && `${number((usage.output_tokens - 1) / timings.output)} tokens/s`;
}
