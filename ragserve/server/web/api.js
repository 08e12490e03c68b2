// Talks to the server, and puts its messages in the page's own words. Paths are relative, so a proxy may add a prefix.
// One load of the page has one key: nothing starts until it is accepted, and the only way to another is a new load.

import { element, showDialog, sleep } from "./dom.js";

const PATIENCE_MS = 5000;
const TECHNICAL = /ragserve|ingest|pip install|\b[a-z]+_[a-z_]+\b|--[a-z]|`/;
const SERVER_ADDRESS = /\bhttps?:\/\/[^\s;,]*[^\s;,:.]/g;
const SERVER_PATH = /(?<=^|[\s("'])(?:\/|[A-Za-z]:\\)(?:[^/\\\n;:,"']+[/\\])+/g;

const BY_CODE = {
  unreachable: "The server cannot be reached.",
  broken: "The connection broke before the answer was complete.",
  starting: "The server is still starting. Try again in a moment.",
  stopping: "The server is stopping. Try again when it is back.",
  read_only_key: "Your key can read documents, but not change them.",
  outside_folders: "Your key cannot change that folder.",
  name_taken: "A folder or another file has that name. Rename it.",
  no_document: "That document is no longer here.",
  no_file: "That file has been moved or deleted.",
  none_left: "The chosen documents are no longer here. Choose others.",
  many_chosen: "Too many documents are ticked one by one. Tick their folder, or fewer of them.",
  locked: "It needs a password. Save a copy without one, and add that.",
  scanned: "It is a scan or a picture, and no text could be read from it. Add a copy that has text.",
  garbled: "Its text comes out garbled. Export it again from the program that made it.",
  corrupt: "It is damaged, or is not the kind of file that its name says. Open it, save a new copy, and add that.",
  unknown_type: "This kind of file cannot be read. Save it as PDF, Word, Excel or text.",
  too_large: "It is too large to read. Split it into smaller files.",
  too_deep: "It has too many levels to read. Save it in a simpler form.",
  empty: "It holds no text. Check that it is the right file.",
};
const BY_STATUS = {
  403: "The server does not allow this. Tell whoever runs it.",
  408: "The connection was too slow. Try again.",
  409: "The documents cannot be used just now. Try again in a moment.",
  429: "The server is busy. Try again in a moment.",
  507: "The server's disk is full. Tell whoever runs it.",
};

let key = sessionStorage.getItem("key");

export const hasKey = () => Boolean(key);

export const documentUrl = (name) => `documents/${name.split("/").map(encodeURIComponent).join("/")}`;

export const failure = (status, { message = "", code, param } = {}) =>
  Object.assign(new Error(message), { status, code, param });

// A header is bytes, one to a character, and the server reads them as UTF-8.
const bearer = () => (key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {});

export const impatience = () => AbortSignal.timeout(PATIENCE_MS);

const send = (path, { headers, ...options }) =>
  fetch(path, { headers: { ...headers, ...bearer() }, ...options }).catch(({ name }) => {
    throw failure(0, { code: name === "TimeoutError" ? "silent" : "unreachable" });
  });

async function askForKey() {
  const box = element("input", { type: "password", ariaLabel: "API key", placeholder: "API key", required: true });
  const parts = key ? [box, element("p", { className: "problem", role: "alert" }, "That key was refused.")] : [box];
  box.autocomplete = "current-password";
  await showDialog("This server needs a key", "It stays in this tab until you close it.", { Continue: "" }, ...parts);
  return box.value.trim();
}

// Asks for a key until the server takes one, and gives its session.
export async function signIn(onFailure) {
  for (;;) {
    const response = await send("web/session", { signal: impatience() }).catch(onFailure);
    if (response?.ok) return response.json();
    if (response?.status === 401) {
      sessionStorage.clear();
      sessionStorage.setItem("key", (key = await askForKey()));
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

export const json = async (pending) => (await pending).json();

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

export const withoutPaths = (message) => message.replace(SERVER_ADDRESS, "another server").replace(SERVER_PATH, "");

// The server writes "cause; cure" for whoever runs it. This leaves out its paths, and advice that only they can follow.
export function plain(message) {
  const [cause, ...advice] = withoutPaths(message).split("; ");
  const cures = advice.map((each) => each.split(", or ").filter((cure) => !TECHNICAL.test(cure)));
  const words = [cause, ...cures.map((each) => each.join(", or "))].filter(Boolean).join("; ");
  return words.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()) + (/[.?!]$/.test(words) ? "" : ".");
}

// `own` has the words for the statuses that mean something particular to one action, and for any `other`.
export const explained = (error, own) =>
  BY_CODE[error.code] ?? own[error.status] ?? BY_STATUS[error.status] ?? own.other;
