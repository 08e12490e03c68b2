// The tree of documents, in which people choose what to ask, open a document's own file, and remove uploads.

import { call, documentUrl, explained, failure, hasKey } from "./api.js";
import {
  addressOf, button, byId, count, crossButton, download, element, fileName, patch, showDialog, size, write,
} from "./dom.js";

const MOST_ROWS = 200;
const FILTER_FROM = 8;
const OPEN_UP_TO = 20;
const MOST_GLOBS = 256;
const MOST_NAMED = 3;
// A fetched file has this page's origin, so only kinds that cannot hold script are shown. The rest are saved.
const HARMLESS = /^(application\/pdf|text\/plain|image\/(png|jpeg))(;|$)/;
const collator = new Intl.Collator(undefined, { numeric: true });

let documents = new Map(); // By source. An upload has a `name`, and each has the `path` that people are shown.
let listedTag = null;
let loading = Promise.resolve();
let following = false;
let ticked = []; // Paths, of which a folder's ends with a slash.
let onTicked = null;
const removing = new Set();
const toggled = new Set(); // The folders that were opened or closed by hand.

const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const covers = (chosen, path) => chosen === path || (chosen.endsWith("/") && path.startsWith(chosen));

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

// To untick a part of a ticked folder is to tick the rest of that folder.
function without(chosen, path) {
  const above = chosen.find((each) => each !== path && covers(each, path));
  if (!above) return chosen.filter((each) => !covers(path, each));
  const inside = allDocuments().filter((each) => covers(above, each.path));
  const parts = inside.map((each) => above + each.path.slice(above.length).match(/^[^/]*\/?/)[0]);
  return without([...chosen.filter((each) => each !== above), ...new Set(parts)], path);
}

function tick(path) {
  const checked = ticked.some((each) => covers(each, path));
  const indeterminate = !checked && ticked.some((each) => covers(path, each));
  const onclick = () => onTicked([...without(ticked, path), ...(checked ? [] : [path])]);
  return element("input", { type: "checkbox", ariaLabel: `Ask ${path}`, checked, indeterminate, onclick });
}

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

export function showChoice(chosen, onChange) {
  [ticked, onTicked] = [chosen, onChange];
  const names = chosen.map((path) => fileName(path.replace(/\/$/, "")));
  const rest = names.length > MOST_NAMED ? ` and ${count(names.length - MOST_NAMED, "other")}` : "";
  write("chosen", chosen.length ? `Only ${names.slice(0, MOST_NAMED).join(", ")}${rest}` : "All documents");
  byId("choose-all").hidden = !chosen.length;
  if (documents.size) show();
}

// The globs for exactly these documents. One folder of the list may be two on the server: the drive's and its uploads'.
export async function whereOf(chosen = ticked) {
  if (!chosen.length) return undefined;
  await refreshDocuments();
  const places = new Set();
  for (const { source, path } of allDocuments()) {
    const holder = chosen.find((each) => covers(each, path));
    if (holder) places.add(source.slice(0, source.length - path.length + holder.length) || source);
  }
  if (!places.size || places.size > MOST_GLOBS) throw failure(0, { code: places.size ? "many_chosen" : "none_left" });
  return [...places].map((place) => place.replace(/[*?[]/g, "[$&]").replace(/^\/?/, "/"));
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

// It is always fetched first: a link cannot carry the key, and would show a refusal as raw JSON.
async function openOriginal(id, place, getTab) {
  try {
    const response = await call(documentUrl(id));
    const type = response.headers.get("Content-Type");
    const disposition = response.headers.get("Content-Disposition");
    const tab = (hasKey() ? HARMLESS.test(type) : disposition.startsWith("inline")) && getTab();
    let url = response.url;
    if (hasKey()) url = addressOf(new Blob([await response.blob()], { type: tab ? type : "application/octet-stream" }));
    else response.body.cancel();
    if (tab && tab !== window) tab.sessionStorage.clear(); // It was given a copy of the key.
    if (tab) tab.location.replace(url + place);
    else download(url, decodeURIComponent(disposition.split("''")[1]));
  } catch (error) {
    const words = explained(error, { other: "The server could not send it. Try again." });
    showDialog("The document did not open", words, { Close: "" });
  }
}

// Other clients link to a document as #document=ID&page=N.
export function openLinkedDocument() {
  const given = new URLSearchParams(location.hash.slice(1));
  const [id, page] = [given.get("document"), Number(given.get("page"))];
  if (!/^\w+$/.test(id ?? "")) return;
  history.replaceState(null, "", location.pathname);
  openOriginal(id, page ? `#page=${page}` : "", () => window);
}

export function originalLink({ document: id, path, page }, properties, ...children) {
  const place = page && /\.pdf$/i.test(path) ? `#page=${page}` : "";
  const link = element("a", { href: documentUrl(id) + place, target: "_blank", ...properties }, ...children);
  link.onclick = link.onauxclick = (event) => {
    if (event.button > 1) return;
    event.preventDefault();
    openOriginal(id, place, () => open());
  };
  return link;
}

async function remove(name) {
  if (removing.has(name) || !confirm(`Remove ${name}? The server's copy will be deleted.`)) return;
  removing.add(name);
  show();
  await call(documentUrl(name), { method: "DELETE" }).catch((error) => {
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
byId("choose-all").onclick = () => {
  byId("chosen").focus();
  onTicked([]);
};
