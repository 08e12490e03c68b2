// The passages behind an answer, each with its lines as they were written.

import { originalLink, shownPath } from "./documents.js";
import { copyButton, element, fileName } from "./dom.js";

// What a chat keeps of a source: no path of the server's.
export function asSaved({ source, name, also_in, document, title, page, text, kept, blocks }) {
  const copies = also_in.map((copy) => shownPath(copy) ?? fileName(copy));
  return { path: shownPath(source) ?? (name || fileName(source)), copies, document, title, page, text, kept, blocks };
}

// Tables become tables, and all else keeps its lines. The ranges count code points, and a string's indices do not.
function passage({ text, kept, blocks }) {
  const characters = Array.from(text);
  const words = (start, end) => characters.slice(start, end).join("");

  function marked(from, to) {
    const edges = kept.flat().filter((edge) => from < edge && edge < to);
    const cuts = [...new Set([from, ...edges, to])].sort((a, b) => a - b);
    return cuts.slice(1).map((end, index) => {
      const isKept = kept.some((range) => range[0] < end && end <= range[1]);
      return element(isKept ? "mark" : "span", {}, words(cuts[index], end));
    });
  }

  function split(start, end, separator) {
    const parts = words(start, end).split(separator);
    return parts.map((part) => [start, (start += Array.from(part).length + separator.length) - separator.length]);
  }

  function table(start, end, hasHeader) {
    const cells = (line, tag) => split(...line, " |").map((cell) => element(tag, {}, ...marked(...cell)));
    const row = (line, index) => element("tr", {}, ...cells(line, hasHeader && !index ? "th" : "td"));
    return element("table", { tabIndex: 0 }, ...split(start, end, "\n").map(row));
  }

  let done = 0;
  const nodes = blocks.flatMap(([start, end, kind]) => {
    if (kind === "list") return [];
    const before = marked(done, start);
    done = end;
    if (kind === "code") return [...before, element("span", { className: "fixed" }, ...marked(start, end))];
    return [...before, table(start, end, kind === "table")];
  });
  return [...nodes, ...marked(done, characters.length)];
}

function placeOf({ path, title, page }) {
  const name = fileName(path);
  const headings = title.split(" > ").filter((heading) => heading !== name && heading !== name.replace(/\.[^.]*$/, ""));
  const unit = /\.(pptx?|odp)$/i.test(name) ? "slide" : "page";
  const folder = path.split("/").slice(0, -1).join(" / ");
  return [folder, headings.join(" › "), page === null ? "" : `${unit} ${page}`].filter(Boolean).join(" · ");
}

// One that starts open has a class of its own, since `patch` leaves it to the reader what is open.
export function sourceView(source, index, open) {
  const { path, copies, text } = source;
  const label = element(
    "span",
    { className: "label" },
    element("bdi", { className: "name" }, fileName(path)),
    element("bdi", { className: "place" }, placeOf(source)),
  );
  const summary = element("summary", {}, element("span", { className: "rank" }, String(index + 1)), label);
  const also = copies.length ? `Also in ${copies.join(", ")}` : "";
  const foot = text
    ? [copyButton("Copy passage", text), element("span", { className: "note" }, also)]
    : [element("span", { className: "note" }, "This browser had no room to keep the passage.")];
  const quote = element("blockquote", { dir: "auto" }, ...passage(source));
  const details = element("details", { open }, summary, quote, element("div", { className: "actions" }, ...foot));
  const link = originalLink(source, { className: "open", ariaLabel: `Open ${path}` }, "Open");
  return element("div", { className: open ? "source proof" : "source" }, details, link);
}
