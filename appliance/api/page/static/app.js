// The page of a paired device: starts it, and shows the place that the address names.

import { showDevices } from "./box/devices.js";
import { showBox } from "./box/view.js";
import { Conversations } from "./chat/conversations.js";
import { showChat } from "./chat/view.js";
import { showConnect } from "./connect/view.js";
import { connection, describe, get, token } from "./lmsp/api.js";
import { persist } from "./lmsp/patience.js";
import { fillSidebar, markCurrent } from "./sidebar.js";
import { withCode } from "./ui/controls.js";
import { byId, fill, h, isolated, setText } from "./ui/dom.js";
import { toast } from "./ui/feedback.js";

const PLACES = {
  chat: { label: "New chat", icon: "plus", show: showChat },
  connect: { label: "Connect an application", icon: "plug", show: showConnect },
  box: { label: "Models and load", icon: "box", show: showBox, forAdmins: true },
  devices: { label: "Devices", icon: "phone", show: showDevices, forAdmins: true },
};

/** What a place draws on. Its signal is aborted when the user goes elsewhere. */
function newScreen(signal) {
  return {
    signal,
    show: (...content) => fill(byId("view"), content),
    showSheet(...cards) {
      this.show(h("div", { className: "scroller" }, h("div", { className: "sheet" }, cards)));
    },
    setTitle(title, ...tools) {
      fill(byId("title"), isolated(title));
      fill(byId("tools"), tools);
    },
    setAddress(hash) {
      history.replaceState(null, "", hash);
      markCurrent();
    },
  };
}

function leave(reason = "") {
  token.clear();
  sessionStorage.clear();
  location.replace(`pair${reason}`);
}

let probing = false;

async function showLost() {
  if (probing) return;
  probing = true;
  setText(byId("offline"), "The box does not answer. This page carries on when it is back.");
  await persist(describe);
  setText(byId("offline"), "");
  probing = false;
}

async function start() {
  const [description, device] = await persist(() => Promise.all([describe(), get("devices/self")]));
  const isAdmin = device.role === "admin";
  const app = { description, device, isAdmin, conversations: new Conversations() };
  const allowed = Object.entries(PLACES).filter(([, place]) => isAdmin || !place.forAdmins);
  const places = new Map(allowed);
  let visit;

  function go() {
    const [name, argument] = location.hash.slice(1).split("/");
    visit?.abort();
    visit = new AbortController();
    markCurrent();
    for (const id of ["view", "tools"]) fill(byId(id));
    const { show } = places.get(name) ?? PLACES.chat;
    return show(app, newScreen(visit.signal), argument);
  }

  // Never a conversation's title: the browser's history may be synced to somewhere else.
  document.title = description.service.name;
  fillSidebar(app, places, leave);
  byId("skip").onclick = () => byId("title").focus();
  window.addEventListener("hashchange", () => {
    byId("title").focus();
    go();
  });
  go();
  await persist(() => app.conversations.loadNewest());
}

// A failure that nothing else deals with is shown, so that no button fails in silence.
window.addEventListener("unhandledrejection", (event) => {
  const { name, code, message } = event.reason;
  if (name === "AbortError" || code === "invalid_token") event.preventDefault();
  else toast(withCode(message));
});
connection.addEventListener("lost", showLost);
connection.addEventListener("revoked", () => leave("#revoked"));

if (token.get()) start();
else leave();
