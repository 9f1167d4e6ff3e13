// Calls to the LMSP interface. URLs are relative, so the page works below a proxy's path too.

const TOKEN_KEY = "lmsp.token";
const NO_ANSWER = "The box does not answer. Check that it is on and that you are on its network.";

/** Emits `lost` and `revoked`. */
export const connection = new EventTarget();

export const token = {
  get: () => localStorage.getItem(TOKEN_KEY),
  set: (value) => localStorage.setItem(TOKEN_KEY, value),
  clear: () => localStorage.removeItem(TOKEN_KEY),
};

export class Problem extends Error {
  constructor(code, detail) {
    super(detail);
    this.code = code;
  }

  /** Whether the same call may work once the box is back. */
  get passing() {
    return this.code === "unreachable" || this.code === "shutting_down";
  }
}

function unreachable(signal) {
  if (!signal?.aborted) connection.dispatchEvent(new Event("lost"));
  return new Problem("unreachable", NO_ANSWER);
}

async function request(url, options) {
  const reply = await fetch(url, options).catch(() => null);
  const isProblem = reply?.headers.get("Content-Type") === "application/problem+json";
  // Any other error is a proxy's, in front of a box that is down.
  if (!reply?.ok && !isProblem) throw unreachable(options?.signal);
  if (reply.ok) return reply;
  const { code, detail } = await json(reply);
  if (code === "invalid_token") connection.dispatchEvent(new Event("revoked"));
  throw new Problem(code, detail);
}

function json(reply) {
  return reply.json().catch(() => Promise.reject(unreachable()));
}

/** Returns a reply whose body is still to be read. */
export function open(method, path, { body, headers, signal } = {}) {
  return request(`lmsp/v1/${path}`, {
    method,
    signal,
    body: body && JSON.stringify(body),
    headers: {
      "Content-Type": "application/json",
      Authorization: `Bearer ${token.get()}`,
      ...headers,
    },
  });
}

export async function call(method, path, options) {
  const reply = await open(method, path, options);
  return reply.status === 204 ? null : json(reply);
}

export const get = (path) => call("GET", path);
export const post = (path, body) => call("POST", path, { body });

/** Resolves to null if the thing is gone. */
export function unlessGone(promise) {
  return promise.catch((error) => (error.code === "not_found" ? null : Promise.reject(error)));
}

export async function describe() {
  return json(await request(".well-known/lmsp.json"));
}

export function baseUrl(description, kind) {
  return description.interfaces.find((each) => each.kind === kind).url;
}

export async function hasOwnAuthority() {
  return (await fetch("authority.crt", { method: "HEAD" })).ok;
}

export async function chatModels() {
  const { data } = await get("models");
  return data.filter((model) => model.capabilities.chat && model.state !== "faulty");
}
