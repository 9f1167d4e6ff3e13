// What an application needs: a base URL and a token of its own.

import { baseUrl, chatModels, hasOwnAuthority, post } from "../lmsp/api.js";
import { persist } from "../lmsp/patience.js";
import { card, codeBlock, copyField, lineForm, withCode } from "../ui/controls.js";
import { fill, h, isolated } from "../ui/dom.js";
import { announce } from "../ui/feedback.js";
import { LANGUAGES, SNIPPETS } from "./snippets.js";

const NOT_AN_ADMIN =
  "Only an admin can make a token. Ask an admin to create one on this page, " +
  "or run `lmsp token NAME` on the box.";

const hint = (...content) => h("p", { className: "hint" }, ...content);

export async function showConnect({ description, isAdmin }, screen) {
  const models = await persist(chatModels, screen.signal);
  const values = {
    openai: baseUrl(description, "openai"),
    ollama: baseUrl(description, "ollama"),
    model: models[0]?.id ?? "MODEL",
    token: "TOKEN",
  };
  const examples = examplesCard(values);
  const addresses = card(
    "Base URL",
    hint("Give the application the address of the API that it speaks."),
    copyField("OpenAI", values.openai),
    copyField("Ollama", values.ollama),
    copyField("LMSP", baseUrl(description, "lmsp")),
  );
  const tokens = isAdmin
    ? tokenForm((token) => {
        values.token = token;
        examples.draw();
      })
    : [hint(withCode(NOT_AN_ADMIN))];
  screen.setTitle("Connect an application");
  screen.showSheet(addresses, card("Token", ...tokens), examples.node);
  if (values.openai.startsWith("https:") && (await hasOwnAuthority()))
    addresses.append(trustNote());
}

function tokenForm(onToken) {
  const name = h("input", {
    required: true,
    maxLength: 200,
    dir: "auto",
    placeholder: "Open WebUI",
  });
  const result = h("div", { className: "stack" });
  const form = lineForm("Name of the application", name, "Create a token", async () => {
    const { token, device } = await post("devices", { name: name.value.trim(), role: "user" });
    const shownOnce = ["Copy the token of ", isolated(device.name), " now. It is not shown again."];
    fill(result, copyField("Token", token), h("p", { className: "notice" }, shownOnce));
    announce("The token is ready");
    name.value = "";
    onToken(token);
  });
  return [hint("Each application gets its own, so that you can revoke it alone."), form, result];
}

function examplesCard(values) {
  const example = h("div");
  const choices = Object.keys(SNIPPETS).map((value, index) =>
    h("label", {}, h("input", { type: "radio", name: "example", value, checked: !index }), value),
  );
  const tabs = h("div", { className: "tabs", role: "radiogroup", ariaLabel: "Example" }, choices);
  function draw() {
    const { value } = tabs.querySelector(":checked");
    fill(example, codeBlock(LANGUAGES[value], h("code", {}, SNIPPETS[value](values))));
  }
  tabs.onchange = draw;
  draw();
  return { node: card("Try it", tabs, example), draw };
}

function trustNote() {
  return h(
    "p",
    { className: "notice" },
    "This box signs its own certificate. ",
    h("a", { href: "help" }, "Download its authority"),
    withCode(
      " and name that file in `CURL_CA_BUNDLE` for curl, `SSL_CERT_FILE` for Python or " +
        "`NODE_EXTRA_CA_CERTS` for Node.",
    ),
  );
}
