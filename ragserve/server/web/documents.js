// The tree of documents, and removals from it.

import { call, documentUrl, json } from "./api.js";
import { button, byId, crossButton, element, fileName, patch, size, write } from "./dom.js";
import { originalLink } from "./originals.js";
import { explained } from "./words.js";

const MOST_ROWS = 200;
const FILTER_FROM = 8;
const OPEN_UP_TO = 20;
const collator = new Intl.Collator(undefined, { numeric: true });

let documents = new Map(); // By source. An upload has a `name`, and each has the `path` that people are shown.
let listedTag = null;
let loading = Promise.resolve();
let following = false;
let tickOf = () => ({});
const removing = new Set();
const toggled = new Set(); // The folders that were opened or closed by hand.

const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

export const shownPath = (source) => documents.get(source)?.path;

export const allDocuments = () => [...documents.values()];

export function notice(className, ...children) {
  const item = element("li", { className }, element("div", {}, ...children));
  item.append(crossButton("Dismiss", () => item.remove()));
  byId("notices").append(item);
  return item;
}

// Where two ingested folders have one name, the folders above them are shown too, until they differ.
function withPaths(listed) {
  const all = listed.map((each) => ({ ...each, path: each.name ?? (each.path || fileName(each.source)) }));
  const ingested = all.filter(({ name }) => name === null);
  for (const same of Map.groupBy(ingested, ({ path }) => path.split("/")[0]).values()) {
    const above = same.map(({ source, path }) => source.slice(0, -path.length));
    const last = (depth) => above.map((folders) => folders.split(/[\\/]/).slice(-depth).join("/"));
    let depth = 1;
    while (new Set(last(depth)).size < new Set(above).size) depth++;
    last(depth).forEach((folders, index) => (same[index].path = folders + same[index].path));
  }
  return all.map((each) => ({ ...each, words: folded(each.path) })).sort((a, b) => collator.compare(a.path, b.path));
}

const tick = (path) => element("input", { type: "checkbox", ariaLabel: `Ask ${path}`, ...tickOf(path) });

function fileRow(entry) {
  const { name, path, size_bytes } = entry;
  const facts = [name === null ? "" : "uploaded", size(size_bytes)].filter(Boolean).join(" · ");
  const label = element(
    "div",
    { className: "label" },
    originalLink(entry, { className: "name", dir: "auto", title: path }, fileName(path)),
    element("bdi", { className: "note" }, removing.has(name) ? "Removing…" : facts),
  );
  const cross = name === null ? "" : crossButton(`Remove ${name}`, () => remove(name));
  return element("li", { className: "file" }, tick(path), label, cross);
}

// The rows of `folder`, which holds `entries`. A folder starts open if it is the only one, or if there is little to show.
function rowsOf(folder, entries, startOpen) {
  const groups = Map.groupBy(entries, ({ path }) => path.slice(folder.length).match(/^([^/]*\/)?/)[0]);
  const folders = [...groups].filter(([name]) => name);
  const folderRow = ([name, inside]) => {
    const path = folder + name;
    const isOpen = (startOpen || groups.size === 1) !== toggled.has(path);
    const toggle = () => {
      if (!toggled.delete(path)) toggled.add(path);
      show();
    };
    const opener = button(element("bdi", {}, name.slice(0, -1)), toggle, { ariaExpanded: String(isOpen) });
    const total = element("span", { className: "note" }, inside.length.toLocaleString("en"));
    const rows = element("ul", {}, ...(isOpen ? rowsOf(path, inside, startOpen) : []));
    return element("li", { className: "folder" }, tick(path), opener, total, rows);
  };
  const items = [...folders, ...(groups.get("") ?? [])];
  const rows = items.slice(0, MOST_ROWS).map((item, index) => (index < folders.length ? folderRow : fileRow)(item));
  const more = `${(items.length - MOST_ROWS).toLocaleString("en")} more; filter to find one.`;
  return items.length > MOST_ROWS ? [...rows, element("li", { className: "note" }, more)] : rows;
}

function show() {
  const filter = byId("filter");
  const wanted = folded(filter.value).split(/[^\p{L}\p{N}]+/u);
  const matches = allDocuments().filter(({ words }) => wanted.every((word) => words.includes(word)));
  filter.hidden = documents.size < FILTER_FROM && !filter.value;
  patch(byId("documents"), rowsOf("", matches, matches.length <= (filter.value ? MOST_ROWS : OPEN_UP_TO)));
  byId("first-upload").hidden = documents.size > 0;
  write("document-count", documents.size.toLocaleString("en"));
  write("documents-note", matches.length ? "" : documents.size ? "No name matches." : "No documents yet.");
}

// `ticks` gives the properties of a path's tick box.
export function showTicks(ticks) {
  tickOf = ticks;
  if (documents.size) show();
}

async function load() {
  try {
    const response = await call("documents", { headers: listedTag && { "If-None-Match": listedTag } });
    if (response.status === 304) return;
    documents = new Map(withPaths(await response.json()).map((each) => [each.source, each]));
    listedTag = response.headers.get("ETag");
    show();
  } catch (error) {
    if (error.status === 429 && listedTag) return;
    listedTag = null;
    write("documents-note", explained(error, { other: "The list did not load." }));
  }
}

// Loads take turns, so that an older list never replaces a newer one.
export const refreshDocuments = () => (loading = loading.then(load));

export async function followDocuments() {
  if (following) return;
  following = true;
  await refreshDocuments();
  following = false;
}

async function remove(name) {
  if (removing.has(name) || !confirm(`Remove ${name}? The server's copy will be deleted.`)) return;
  removing.add(name);
  show();
  await json(documentUrl(name), { method: "DELETE" }).catch((error) => {
    if (error.status !== 404)
      notice("problem", `${name} was not removed. ${explained(error, { other: "Try again." })}`);
  });
  await refreshDocuments();
  removing.delete(name);
  show();
}

byId("filter").oninput = () => {
  toggled.clear();
  show();
};
