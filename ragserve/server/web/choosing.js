// Which documents to ask. A choice is a list of the paths that people are shown, in which a folder's ends with a slash.

import { failure } from "./api.js";
import { allDocuments, refreshDocuments, showTicks } from "./documents.js";
import { byId, count, fileName, write } from "./dom.js";

const MOST_GLOBS = 256;
const MOST_NAMED = 3;

const covers = (chosen, path) => chosen === path || (chosen.endsWith("/") && path.startsWith(chosen));

let current = [];

// To untick a part of a ticked folder is to tick the rest of that folder.
function without(chosen, path) {
  const above = chosen.find((each) => each !== path && covers(each, path));
  if (!above) return chosen.filter((each) => !covers(path, each));
  const inside = allDocuments().filter((each) => covers(above, each.path));
  const parts = inside.map((each) => above + each.path.slice(above.length).match(/^[^/]*\/?/)[0]);
  return without([...chosen.filter((each) => each !== above), ...new Set(parts)], path);
}

export function showChoice(chosen, onChange) {
  current = chosen;
  const names = chosen.map((path) => fileName(path.replace(/\/$/, "")));
  const rest = names.length > MOST_NAMED ? ` and ${count(names.length - MOST_NAMED, "other")}` : "";
  write("chosen", chosen.length ? `Only ${names.slice(0, MOST_NAMED).join(", ")}${rest}` : "All documents");
  byId("choose-all").hidden = !chosen.length;
  byId("choose-all").onclick = () => {
    byId("chosen").focus();
    onChange([]);
  };
  showTicks((path) => {
    const checked = chosen.some((each) => covers(each, path));
    const indeterminate = !checked && chosen.some((each) => covers(path, each));
    return { checked, indeterminate, onclick: () => onChange([...without(chosen, path), ...(checked ? [] : [path])]) };
  });
}

// The globs for exactly these documents. One folder of the list may be two on the server: the drive's and its uploads'.
export async function whereOf(chosen = current) {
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
