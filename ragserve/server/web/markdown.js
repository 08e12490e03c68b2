// Shows an answer's Markdown, which the server parses. What it has not parsed yet, or cannot, is shown as it is.

import { post } from "./api.js";
import { copyButton, element, patch, sleep } from "./dom.js";

const PAUSE_MS = 250;
const UNPARSED = { text: "", nodes: [] };
const HAS_MARKDOWN = /[\n*_`~#>\\]|^\s*([-+]|\d+[.)])/;
// The number of a citation. U+FDD0 is kept for a program's own use, and Markdown takes the brackets for punctuation.
const MARK = /⸠\uFDD0(\d+)⸡/g;

// `citations` have an `end`, in code points. A mark stays clear of the signs that end a table's row or a block of code.
function withMarks(text, citations) {
  const characters = Array.from(text.replaceAll("\uFDD0", "\uFFFD"));
  citations.forEach(({ end }, number) => {
    const last = characters.slice(0, end).findLastIndex((character) => !/^[\s|`~:-]$/.test(character));
    if (last >= 0) characters[last] += `⸠\uFDD0${number}⸡`;
  });
  return characters.join("").trimEnd();
}

// Gives a function that shows a text in `parent`. `cite` gives the nodes of a citation, and `keepPlace` makes a change.
export function markdownView(parent, cite, keepPlace) {
  let [wanted, parsed, isParsing] = ["", UNPARSED, false];

  function build(node) {
    if (typeof node === "string") return node.split(MARK).flatMap((part, index) => (index % 2 ? cite(part) : part));
    const [tag, properties, ...children] = node;
    if (tag !== "pre" && tag !== "code") {
      return [element(/^h\d$/.test(tag) ? "h3" : tag, { dir: "auto", ...properties }, ...children.flatMap(build))];
    }
    const text = children[0].replace(MARK, "");
    const [code, cited] = [element(tag, { dir: "ltr" }, text), (children[0].match(MARK) ?? []).flatMap(build)];
    if (tag === "code") return [code, ...cited];
    return [element("div", { className: "code" }, code, ...cited, copyButton("Copy code", text))];
  }

  function draw() {
    if (!wanted.startsWith(parsed.text)) return;
    const [whole, rest] = [element("div", {}, ...parsed.nodes.flatMap(build)), wanted.slice(parsed.text.length)];
    const last = [...whole.querySelectorAll("p, pre, td, h3")].at(-1);
    if (rest) (last ?? whole.appendChild(element("p", { dir: "auto" }))).append(...build(rest));
    whole.normalize();
    patch(parent, [...whole.childNodes]);
  }

  async function parse() {
    isParsing = true;
    for (let text; text !== wanted && HAS_MARKDOWN.test((text = wanted)); await sleep(PAUSE_MS)) {
      const reply = post("web/markdown", { text }).then((response) => response.json());
      const nodes = await reply.catch(() => null);
      parsed = nodes && HAS_MARKDOWN.test(wanted) ? { text, nodes } : UNPARSED;
      keepPlace(draw);
    }
    isParsing = false;
  }

  return (text, citations) => {
    wanted = withMarks(text, citations);
    if (!HAS_MARKDOWN.test(wanted)) parsed = UNPARSED;
    draw();
    if (!isParsing && wanted !== parsed.text) parse();
  };
}
