import { useEffect, useState } from "preact/hooks";

const TIMEOUT_SECONDS = 15;
export const TYPING_DELAY_MS = 200;

/** `key` is kept in memory only. `events` emits "unauthorized", and "model" with each response's model name. */
export const session = { key: "", events: new EventTarget() };

export async function sendRequest(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (session.key) headers.Authorization = `Bearer ${session.key}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(() => {
    throw new Error("The server cannot be reached. Check your connection, and that it is still running.");
  });
  if (response.status === 401) session.events.dispatchEvent(new Event("unauthorized"));
  if (response.status === 204) return null;
  const data = await response.json().catch(() => null);
  if (!response.ok || !data) throw new Error(data?.detail ?? `The server failed, with status ${response.status}.`);
  if (data.model) session.events.dispatchEvent(new CustomEvent("model", { detail: data.model }));
  return data;
}

/**
 * Return `{ data, error, retry }` for the current `path` and `body`, which is an object or JSON text.
 * The result of an earlier request is never returned, so a view cannot show stale data. A null `path` waits.
 */
export function useRequest(path, body, { delayMs = 0, timeoutSeconds = TIMEOUT_SECONDS } = {}) {
  const json = typeof body === "object" ? JSON.stringify(body) : body;
  const [attempt, setAttempt] = useState(0);
  const [result, setResult] = useState({});
  useEffect(() => {
    if (!path) return;
    const controller = new AbortController();
    const settle = (outcome) => controller.signal.aborted || setResult({ path, json, attempt, ...outcome });
    const startTimer = setTimeout(() => {
      sendRequest(path, json, controller.signal)
        .then((data) => settle({ data }), (error) => settle({ error: error.message }))
        .finally(() => clearTimeout(timeoutTimer));
    }, delayMs);
    const timeoutTimer = setTimeout(() => {
      settle({ error: `The server did not answer within ${timeoutSeconds} seconds.` });
      controller.abort();
    }, 1000 * timeoutSeconds);
    return () => {
      controller.abort();
      [startTimer, timeoutTimer].forEach(clearTimeout);
    };
  }, [path, json, attempt]);
  const isCurrent = result.path === path && result.json === json && result.attempt === attempt;
  return { ...(isCurrent && result), retry: () => setAttempt(attempt + 1) };
}
