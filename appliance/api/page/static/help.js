// The help page: fills in this box's secure address, and unfolds the steps for this device.

import { baseUrl, describe, hasOwnAuthority } from "./lmsp/api.js";
import { byId, fill } from "./ui/dom.js";

const systems = [...document.querySelectorAll("details[data-agent]")];
const own = systems.find(({ dataset }) => new RegExp(dataset.agent).test(navigator.userAgent));
if (own) own.open = true;

const description = await describe();
fill(byId("box-name"), description.service.name);
// Ollama's interface is at the root, and the description gives this peer a URL that works for it.
byId("open").href = `${baseUrl(description, "ollama")}/`;
byId("no-authority").hidden = await hasOwnAuthority();
byId("download").hidden = !byId("no-authority").hidden;
