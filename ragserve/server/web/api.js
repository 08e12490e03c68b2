// Talks to the server. Paths are relative, so a proxy may add a prefix.
// One load of the page has one key: nothing starts until it is accepted, and the only way to another is a new load.

import { byId, choice, sleep } from "./dom.js";

let key = sessionStorage.getItem("key");

export const hasKey = () => Boolean(key);

export const documentUrl = (name) => `documents/${name.split("/").map(encodeURIComponent).join("/")}`;

export const failure = (status, { message = "", code, param } = {}) =>
  Object.assign(new Error(message), { status, code, param });

// A header is bytes, one to a character, and the server reads them as UTF-8.
const bearer = () => (key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {});

async function send(path, { patienceMs, headers, ...options }) {
  const patience = new AbortController();
  const timer = patienceMs && setTimeout(() => patience.abort(), patienceMs);
  try {
    return await fetch(path, { signal: patience.signal, headers: { ...headers, ...bearer() }, ...options });
  } catch {
    throw failure(0, { code: patience.signal.aborted ? "silent" : "unreachable" });
  } finally {
    clearTimeout(timer);
  }
}

// Asks for a key until the server takes one, and gives its session.
export async function signIn(onFailure) {
  for (;;) {
    const response = await send("web/session", { patienceMs: 5000 }).catch(onFailure);
    if (response?.ok) return response.json();
    if (response?.status === 401) {
      sessionStorage.clear();
      byId("key-refused").hidden = !key;
      await choice(byId("key-dialog"));
      sessionStorage.setItem("key", (key = byId("key").value.trim()));
      byId("key").value = "";
    } else {
      if (response) onFailure(failure(response.status));
      await sleep(1000);
    }
  }
}

export function startAgain() {
  if (document.body.hidden) return;
  document.body.hidden = true;
  location.reload();
}

function refusal(status, body) {
  if (status === 401) startAgain();
  return failure(status, body?.error);
}

export async function call(path, options = {}) {
  const response = await send(path, options);
  if (response.ok || response.status === 304) return response;
  throw refusal(response.status, await response.json().catch(() => null));
}

export const post = (path, body, signal) => call(path, { method: "POST", body: JSON.stringify(body), signal });

// Not fetch, which does not say how much it has sent.
export function putFile(name, file, { headers, signal, onSent }) {
  return new Promise((resolve, reject) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.open("PUT", documentUrl(name));
    for (const header of Object.entries({ ...headers, ...bearer() })) request.setRequestHeader(...header);
    request.upload.onprogress = ({ loaded, total }) => onSent(loaded / total);
    request.onloadend = ({ target: { status, response } }) => {
      if (status === 200) resolve(response);
      else reject(status ? refusal(status, response) : failure(0, { code: "unreachable" }));
    };
    signal.onabort = () => request.abort();
    request.send(file);
  });
}

export const json = async (path, options) => (await call(path, options)).json();

// Yields [name, data] for each server-sent event, until the caller has its last. An error or an early end throws.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw failure(0, { code: "broken" });
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const event = block.match(/^event: (\w+)\ndata: (.*)$/s);
      if (event?.[1] === "error") {
        const { error } = JSON.parse(event[2]);
        throw failure(error.type === "server_error" ? 503 : 400, error);
      }
      if (event) yield [event[1], JSON.parse(event[2])];
    }
  }
}
