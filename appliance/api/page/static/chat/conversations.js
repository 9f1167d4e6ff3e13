// Conversations, which the box keeps and the browser does not.
//
// LMSP has no such object. Each turn is a task, and its request's `metadata` holds the id and title
// of its `conversation` and the turn that it `follows`. A turn is `{ id, request, response }`.

import { call, get, unlessGone } from "../lmsp/api.js";
import * as tasks from "../lmsp/tasks.js";

const TITLE_CHARACTERS = 80;

export const questionOf = (turn) => turn.request.input.at(-1).content;

/** Emits `change`. */
export class Conversations extends EventTarget {
  #byId = new Map();
  /** Where the next page of tasks starts: undefined before the first, null after the last. */
  #older;

  /** Newest first. Each has `id`, `title`, `latest` and the `responseIds` seen so far. */
  get all() {
    return [...this.#byId.values()].sort((a, b) => (a.latest < b.latest ? 1 : -1));
  }

  get hasOlder() {
    return Boolean(this.#older);
  }

  async loadNewest() {
    const next = await this.#loadPage();
    if (this.#older === undefined) this.#older = next;
    this.#changed();
  }

  async loadOlder() {
    this.#older = await this.#loadPage(this.#older);
    this.#changed();
  }

  /** The turns of a conversation, oldest first. Another tab may have added some. */
  async turnsOf(id) {
    await this.loadNewest();
    while (!this.#byId.has(id) && this.hasOlder) await this.loadOlder();
    const turns = [];
    let turn = await readTurn(this.#byId.get(id)?.latest);
    while (turn) {
      turns.push(turn);
      const { metadata, previous_response_id } = turn.request;
      // A stopped turn expires with its task. The completed ones live while the conversation does.
      turn = (await readTurn(metadata.follows)) ?? (await readTurn(previous_response_id));
    }
    if (!turns.length) this.#forget(id);
    return turns.reverse();
  }

  /** Starts the turn after `last`, or a conversation if there is none. */
  async ask(last, question, settings, signal) {
    const request = { ...requestAfter(last, question), ...settings };
    const task = await tasks.submit("response", request, signal);
    const id = tasks.responseIdOf(task.id);
    this.#note(id, request.metadata);
    this.#changed();
    // If the first receipt was lost, the task may have ended by now.
    return { id, request, response: task.result ?? { model: task.model, status: task.status } };
  }

  async erase(id) {
    const turns = await this.turnsOf(id);
    // A turn that was asked again is in no chain, so only its task shows it.
    while (this.hasOlder) await this.loadOlder();
    const listed = this.#byId.get(id)?.responseIds ?? [];
    // Oldest first, so that what an interruption leaves is still listed.
    for (const responseId of [...new Set([...turns.map((turn) => turn.id), ...listed])].sort()) {
      await unlessGone(call("DELETE", `responses/${responseId}`));
    }
    this.#forget(id);
  }

  #forget(id) {
    this.#byId.delete(id);
    this.#changed();
  }

  async #loadPage(after) {
    const { data, next } = await tasks.page(after);
    for (const task of data.filter(({ kind }) => kind === "response")) {
      const id = tasks.responseIdOf(task.id);
      const response = task.result ?? (await unlessGone(get(`responses/${id}`)));
      if (response?.metadata.conversation) this.#note(id, response.metadata);
    }
    return next;
  }

  #note(responseId, { conversation: id, title }) {
    const known = this.#byId.get(id) ?? { id, title, latest: "", responseIds: new Set() };
    known.responseIds.add(responseId);
    // Ids sort by time.
    if (responseId > known.latest) known.latest = responseId;
    this.#byId.set(id, known);
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

async function readTurn(id) {
  if (!id) return null;
  const parts = [get(`responses/${id}/request`), get(`responses/${id}`)];
  return unlessGone(Promise.all(parts).then(([request, response]) => ({ id, request, response })));
}

function titleOf(question) {
  const characters = [...question.replace(/\s+/g, " ")];
  const cut = characters.length > TITLE_CHARACTERS;
  return characters.slice(0, TITLE_CHARACTERS).join("") + (cut ? "…" : "");
}

function requestAfter(last, question) {
  const message = { role: "user", content: question };
  if (!last) {
    const metadata = { conversation: tasks.randomId(), title: titleOf(question) };
    return { input: [message], metadata };
  }
  const { id, request, response } = last;
  const shared = { metadata: { ...request.metadata, follows: id }, truncation: request.truncation };
  if (response.status === "completed") {
    return { ...shared, previous_response_id: id, input: [message] };
  }
  // The box continues only completed turns. One that was cut short is sent along instead, and one
  // that got no answer is left out.
  const carried = response.output_text
    ? [...request.input, { role: "assistant", content: response.output_text }]
    : request.input.slice(0, -1);
  const { previous_response_id } = request;
  return { ...shared, previous_response_id, input: [...carried, message] };
}
