// Pulling a model. A pull is a task, so it shows again after a reload.

import { persist } from "../lmsp/patience.js";
import * as tasks from "../lmsp/tasks.js";
import { button, card, iconButton, lineForm, withCode } from "../ui/controls.js";
import { fill, h, isolated } from "../ui/dom.js";
import { announce } from "../ui/feedback.js";
import { facts, size } from "../ui/format.js";

// A browser opens six connections to a host, and each pull on show holds one.
const MOST_AT_ONCE = 4;
const STAGES = {
  resolving: "Looking it up",
  downloading: "Downloading",
  verifying: "Verifying",
  converting: "Converting",
};

export function pullsCard(refresh, signal) {
  const list = h("ul", { className: "rows" });
  const name = h("input", {
    required: true,
    maxLength: 512,
    spellcheck: false,
    autocapitalize: "off",
  });
  name.placeholder = "qwen3:4b";

  async function show(task) {
    await followPull(task, list, signal);
    await refresh();
  }

  const form = lineForm("Name of the model", name, "Pull", async () => {
    if (list.querySelectorAll("progress").length >= MOST_AT_ONCE) {
      throw new Error("Wait for one of these pulls to end.");
    }
    show(await tasks.submit("pull", { model: name.value.trim() }, signal));
    name.value = "";
  });
  persist(tasks.page, signal).then(({ data }) => {
    data.filter((task) => task.kind === "pull" && tasks.isActive(task)).forEach(show);
  });
  const forms =
    "A short name such as `llama3.2`, a repository as `OWNER/REPO`, or its link on the hub.";
  return card("Pull a model", h("p", { className: "hint" }, withCode(forms)), form, list);
}

async function followPull({ id, model }, list, signal) {
  const bar = h("progress", { ariaLabel: `Pulling ${model}` });
  const state = h("p", {}, "Starting");
  const actions = h(
    "div",
    { className: "actions" },
    button("Cancel", () => tasks.cancel(id)),
  );
  const row = h("li", {}, h("h3", {}, isolated(model)), h("div", {}, bar, state), actions);
  list.append(row);
  for await (const event of tasks.follow(id, signal)) {
    if (event.type === "pull.progress") {
      const { stage, completed, total } = event;
      if (total) Object.assign(bar, { max: total, value: completed });
      else bar.removeAttribute("value");
      fill(state, facts(STAGES[stage], total && `${size(completed)} of ${size(total)}`));
    } else {
      const outcome =
        event.error?.detail ?? (event.model ? `Ready as ${event.model.id}` : "Cancelled");
      bar.remove();
      fill(state, withCode(outcome));
      state.className = event.error ? "fault" : "";
      fill(
        actions,
        iconButton("close", "Dismiss", () => row.remove()),
      );
      announce(`${model}: ${outcome}`);
    }
  }
}
