// Waiting for a box that is away, and asking again from time to time.

const RETRY_MS = 1000;
export const POLL_MS = 4000;

/** Calls `listener` when a phone is unlocked or changes network. */
export function onWaking(listener, signal) {
  const ifVisible = () => document.hidden || listener();
  document.addEventListener("visibilitychange", ifVisible, { signal });
  window.addEventListener("online", listener, { signal });
}

/** Ends early on waking. Throws if `signal` is aborted by then. */
export async function pause(signal, milliseconds = RETRY_MS) {
  const over = new AbortController();
  await new Promise((resolve) => {
    setTimeout(resolve, milliseconds);
    onWaking(resolve, over.signal);
  });
  over.abort();
  signal?.throwIfAborted();
}

/** Repeats `attempt` until the box answers it. It must be safe to repeat. */
export async function persist(attempt, signal) {
  for (;;) {
    try {
      const result = await attempt();
      signal?.throwIfAborted();
      return result;
    } catch (error) {
      if (!error.passing) throw error;
      await pause(signal);
    }
  }
}

/** Runs `refresh` now, and again and again while the page is on show. */
export async function poll(refresh, signal) {
  for (;;) {
    await persist(refresh, signal);
    do await pause(signal, POLL_MS);
    while (document.hidden);
  }
}
