// Running the box: its load, its models, and pulling more.

import { get } from "../lmsp/api.js";
import { poll } from "../lmsp/patience.js";
import { fill, h } from "../ui/dom.js";
import { ago, facts, number, size } from "../ui/format.js";
import { modelsCard } from "./models.js";
import { pullsCard } from "./pulls.js";

export function showBox(_app, screen) {
  const gauges = h("dl", { className: "gauges" });
  const about = h("p", { className: "about" });
  const models = modelsCard(refresh);

  async function refresh() {
    const [status, { data }] = await Promise.all([get("status"), get("models")]);
    fill(gauges, readings(status.load).map(gauge));
    const reach = status.network.mode === "lan" ? "open to the local network" : "LAN mode is off";
    fill(
      about,
      facts(`Version ${status.service.version}`, `started ${ago(status.started_at)}`, reach),
    );
    models.show(data);
  }

  const panel = h(
    "section",
    { className: "panel chassis", ariaLabel: "Load and speed" },
    gauges,
    about,
  );
  screen.setTitle("Models and load");
  screen.showSheet(panel, models.node, pullsCard(refresh, screen.signal));
  return poll(refresh, screen.signal);
}

function readings(load) {
  const known = (value, unit) => (value === null ? ["–"] : [number(value), unit]);
  return [
    ["Speed", ...known(load.tokens_per_second, "tokens/s")],
    ["First token", ...known(load.first_token_seconds && load.first_token_seconds * 1000, "ms")],
    ["From the cache", ...known(load.cached_share && Math.round(load.cached_share * 100), "%")],
    ["Answering", String(load.running)],
    ["Waiting", String(load.queued)],
    ["Memory", ...size(load.memory).split("\u00a0")],
  ];
}

function gauge([label, value, unit]) {
  return h("div", {}, h("dt", {}, label), h("dd", {}, value, unit && h("small", {}, ` ${unit}`)));
}
