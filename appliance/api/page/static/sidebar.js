// The sidebar: where to go, earlier conversations, and this device.

import { call } from "./lmsp/api.js";
import { button, iconButton } from "./ui/controls.js";
import { byId, fill, h, isolated, keyedList } from "./ui/dom.js";
import { confirmed } from "./ui/feedback.js";
import { icon } from "./ui/icons.js";

export function fillSidebar({ description, device, isAdmin, conversations }, places, leave) {
  const sidebar = byId("sidebar");
  fill(byId("box-name"), isolated(description.service.name));
  fill(byId("menu"), icon("menu"));
  fill(
    byId("places"),
    [...places].map(([name, place]) =>
      h("li", {}, h("a", { href: `#${name}` }, icon(place.icon), place.label)),
    ),
  );

  const showRows = keyedList(byId("conversations"), ({ id, title }) => ({
    node: h("li", {}, h("a", { href: `#chat/${id}` }, h("span", { dir: "auto" }, title))),
    update() {},
  }));
  const older = button("Show older", () => conversations.loadOlder(), "bare small");
  older.hidden = true;
  byId("conversations").after(older);
  conversations.addEventListener("change", () => {
    showRows(conversations.all);
    older.hidden = !conversations.hasOlder;
    markCurrent();
  });

  async function unpair() {
    const consequence =
      "Its conversations are erased from the box, and it needs a new code to return.";
    if (!(await confirmed("Unpair this device?", consequence, "Unpair"))) return;
    await call("DELETE", "devices/self");
    leave();
  }
  fill(
    byId("device"),
    h("p", {}, isolated(device.name), h("small", {}, isAdmin ? "Admin" : "User")),
    iconButton("leave", "Unpair this device", unpair),
  );

  // On a phone it is a drawer, which holds the focus and closes behind a choice.
  sidebar.addEventListener("beforetoggle", ({ newState }) => {
    document.querySelector("main").inert = newState === "open";
  });
  sidebar.addEventListener("toggle", ({ newState }) => newState === "open" && sidebar.focus());
  sidebar.onclick = ({ target }) => {
    if (target.closest("a")) sidebar.togglePopover(false);
  };
}

export function markCurrent() {
  for (const link of byId("sidebar").querySelectorAll("a")) {
    link.ariaCurrent = link.hash === (location.hash || "#chat") ? "page" : null;
  }
}
