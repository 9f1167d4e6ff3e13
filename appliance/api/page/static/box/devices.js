// The devices that may use the box, and admitting the next one.

import { call, get, post } from "../lmsp/api.js";
import { poll } from "../lmsp/patience.js";
import { button, card, copyField, lineForm, withCode } from "../ui/controls.js";
import { fill, h, isolated, keyedList, setText } from "../ui/dom.js";
import { announce, confirmed } from "../ui/feedback.js";
import { ago, facts } from "../ui/format.js";
import { qrCode } from "../ui/qr.js";

// Counted here, because a phone's clock and the box's may disagree.
const CODE_LIFETIME_MS = 600_000;
const LOOPBACK = ["127.0.0.1", "localhost", "[::1]"];
const ONLY_HERE =
  "This link works only on the box itself. For a phone, start the box with `scripts/run --lan`.";

export function showDevices(app, screen) {
  const list = h("ul", { className: "rows" });
  const showRows = keyedList(list, (device) => deviceRow(device, app.device, refresh));
  const invitation = h("div", { className: "invitation" });
  const role = h(
    "select",
    {},
    new Option("Chat", "user"),
    new Option("Chat and run the box", "admin"),
  );
  let known;
  let expiry;

  async function refresh() {
    const { data } = await get("devices");
    const newcomer = known && data.find(({ id }) => !known.has(id));
    known = new Set(data.map(({ id }) => id));
    showRows(data);
    if (newcomer && invitation.querySelector(".qr"))
      withdraw(isolated(newcomer.name), " has paired.");
  }

  function withdraw(...reason) {
    clearTimeout(expiry);
    fill(invitation, h("p", { className: "hint" }, reason));
    announce(invitation.textContent);
  }

  const form = lineForm("The device may", role, "Show a code", async () => {
    const code = await post("pairing-codes", { role: role.value });
    fill(invitation, invite(code));
    announce(`The code is ${code.code}`);
    clearTimeout(expiry);
    expiry = setTimeout(() => withdraw("That code has expired."), CODE_LIFETIME_MS);
  });
  screen.setTitle("Devices");
  screen.showSheet(card("Add a device", form, invitation), card("Paired devices", list));
  return poll(refresh, screen.signal);
}

function invite({ code, link }) {
  const onlyHere = LOOPBACK.includes(new URL(link).hostname);
  return [
    qrCode(link, "QR code of the pairing link"),
    h(
      "div",
      {},
      h("p", { className: "pairing-code" }, code),
      h("p", {}, "Point the new device's camera at this. The code works once, for ten minutes."),
      onlyHere && h("p", { className: "notice" }, withCode(ONLY_HERE)),
      copyField("Link", link),
    ),
  ];
}

function deviceRow({ id, name, role }, own, refresh) {
  const seen = h("p");
  const revoke = button("Revoke", async () => {
    const consequence = "It loses access at once, and its conversations are erased.";
    if (!(await confirmed(["Revoke ", isolated(name), "?"], consequence, "Revoke"))) return;
    await call("DELETE", `devices/${id}`);
    await refresh();
  });
  revoke.ariaLabel = `Revoke ${name}`;
  const title = h(
    "div",
    { className: "name" },
    h("h3", {}, isolated(name)),
    role === "admin" && h("span", { className: "badge" }, "Admin"),
    id === own.id && h("span", { className: "badge loaded" }, "This device"),
  );
  return {
    node: h("li", {}, title, seen, id !== own.id && h("div", { className: "actions" }, revoke)),
    update({ last_seen_at, created_at }) {
      const last = last_seen_at ? `Last seen ${ago(last_seen_at)}` : "Never seen";
      setText(seen, facts(last, `paired ${ago(created_at)}`));
    },
  };
}
