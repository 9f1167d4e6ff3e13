// Tasks: work that carries on whatever happens to this page or to the box.

import { createParser } from "../vendor/eventsource-parser/index.js";
import { call, get, open, post } from "./api.js";
import { onWaking, pause, persist } from "./patience.js";

// The box sends something every ten seconds, so a longer silence is a dead connection.
const SILENCE_MS = 25_000;
const LAST_EVENT = /\.(completed|failed|cancelled)$/;

export const isActive = ({ status }) => status === "queued" || status === "running";
export const responseIdOf = (taskId) => taskId.replace("task_", "resp_");
export const taskIdOf = (responseId) => responseId.replace("resp_", "task_");

/** `crypto.randomUUID` is missing from pages that come over plain HTTP. */
export function randomId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** Waits for a box that is away. The key keeps a repeat from starting the work twice. */
export function submit(kind, request, signal) {
  const options = { body: { kind, request }, headers: { "Idempotency-Key": randomId() } };
  return persist(() => call("POST", "tasks", options), signal);
}

export const cancel = (taskId) => persist(() => post(`tasks/${taskId}/cancel`));
export const page = (after) => get(`tasks?limit=100${after ? `&after=${after}` : ""}`);

/** Yields each event of a task once, in order, across any number of lost connections. */
export async function* follow(taskId, signal) {
  let after = 0;
  for (;;) {
    for await (const { id, data } of oneConnection(
      `tasks/${taskId}/events?after=${after}`,
      signal,
    )) {
      signal.throwIfAborted();
      after = id;
      const event = JSON.parse(data);
      yield event;
      if (LAST_EVENT.test(event.type)) return;
    }
    await pause(signal);
  }
}

/** Ends without an error when the connection is lost. */
async function* oneConnection(path, signal) {
  const line = new AbortController();
  const hangUp = () => line.abort();
  signal.addEventListener("abort", hangUp, { signal: line.signal });
  // A connection from before a sleep may be dead, and a new one costs less than finding out.
  onWaking(hangUp, line.signal);
  let silence = setTimeout(hangUp, SILENCE_MS);
  try {
    const reply = await open("GET", path, { signal: line.signal });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    const arrived = [];
    const parser = createParser({ onEvent: (event) => arrived.push(event) });
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) return;
      clearTimeout(silence);
      silence = setTimeout(hangUp, SILENCE_MS);
      parser.feed(value);
      yield* arrived.splice(0);
    }
  } catch (error) {
    if (!error.passing) throw error;
  } finally {
    clearTimeout(silence);
    hangUp();
  }
}
