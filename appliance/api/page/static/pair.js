// The pairing page. Only a press of its button spends the code, so a link's preview cannot.

import { describe, get, post, token } from "./lmsp/api.js";
import { persist } from "./lmsp/patience.js";
import { onSubmit } from "./ui/controls.js";
import { byId, fill } from "./ui/dom.js";

const DEVICES = [
  ["iPhone", "iPhone"],
  ["iPad", "iPad"],
  ["Android", "Android phone"],
  ["CrOS", "Chromebook"],
  ["Macintosh", "Mac"],
  ["Windows", "Windows PC"],
  ["Linux", "Linux PC"],
];

const form = byId("pairing");
const { code, device } = form.elements;

function readLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  code.value = link.get("code") ?? code.value;
  byId("revoked").hidden = !link.has("revoked");
}

onSubmit(form, async () => {
  const paired = await post("pair", { code: code.value, device_name: device.value.trim() });
  token.set(paired.token);
  // The link, with its code, leaves the browser's back list.
  location.replace(".");
});

device.value = DEVICES.find(([mark]) => navigator.userAgent.includes(mark))?.[1] ?? "";
window.addEventListener("hashchange", readLink);
readLink();

const { service } = await persist(describe);
fill(byId("box-name"), service.name);
// A token that the box no longer takes is as good as none.
const own = token.get() && (await get("devices/self").catch(() => null));
if (own) {
  fill(byId("own-name"), own.name);
  byId("paired").hidden = false;
}
