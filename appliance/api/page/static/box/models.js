// The models, where each runs, and loading, unloading and deleting them.

import { call, post } from "../lmsp/api.js";
import { button, card, iconButton } from "../ui/controls.js";
import { h, isolated, keyedList, setText } from "../ui/dom.js";
import { announce, confirmed } from "../ui/feedback.js";
import { facts, size } from "../ui/format.js";

const STATES = {
  available: "Not loaded",
  loading: "Loading",
  loaded: "Loaded",
  unavailable: "Unavailable",
  faulty: "Faulty",
};
const ABILITIES = ["chat", "tools", "reasoning", "vision", "embeddings"];

export function modelsCard(refresh) {
  const list = h("ul", { className: "rows" });
  const none = h("p", { className: "hint", hidden: true }, "There are none yet. Pull one below.");
  const showRows = keyedList(list, (model) => modelRow(model, refresh));
  return {
    node: card("Models", list, none),
    show(models) {
      showRows(models);
      none.hidden = models.length > 0;
    },
  };
}

function modelRow({ id }, refresh) {
  const path = `models/${encodeURIComponent(id)}`;
  const badge = h("span");
  const details = h("p");
  const where = h("p");
  let verb;

  const toggle = button("", async () => {
    const { state } = await post(`${path}/${verb.toLowerCase()}`);
    announce(`${id}: ${STATES[state]}`);
    await refresh();
  });
  const erase = iconButton("trash", `Delete ${id}`, async () => {
    const question = ["Delete ", isolated(id), "?"];
    if (!(await confirmed(question, "Its files are removed from the box.", "Delete"))) return;
    await call("DELETE", path);
    await refresh();
  });

  return {
    node: h(
      "li",
      {},
      h("div", { className: "name" }, h("h3", {}, isolated(id)), badge),
      h("div", {}, details, where),
      h("div", { className: "actions" }, toggle, erase),
    ),
    update(model) {
      verb = model.state === "loaded" ? "Unload" : "Load";
      setText(toggle, verb);
      toggle.ariaLabel = `${verb} ${id}`;
      toggle.hidden = model.state === "faulty";
      badge.className = `badge ${model.state}`;
      setText(badge, facts(STATES[model.state], model.pinned && "pinned"));
      setText(details, describe(model));
      where.className = model.fault ? "fault" : "where";
      setText(where, model.fault ?? placement(model));
    },
  };
}

function describe(model) {
  return facts(
    model.size && size(model.size),
    model.quantization,
    model.context_length && `${model.context_length.toLocaleString("en")}\u00a0context`,
    ABILITIES.filter((name) => model.capabilities[name]).join(", "),
  );
}

function placement({ placement, backend }) {
  if (!placement) return backend === "local" ? "" : `Runs on ${backend}`;
  const { device, layers, gpu_layers, memory, gpu_memory } = placement;
  return facts(
    `Runs on ${device}`,
    gpu_layers && `${gpu_layers} of ${layers} layers on the GPU`,
    gpu_memory && `${size(gpu_memory)} there`,
    memory && `up to ${size(memory)} of\u00a0RAM`,
  );
}
