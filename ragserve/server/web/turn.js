// The elements of one question with its answer. A turn's `state` is running, done, or one of the endings below.
// The server parses an answer's Markdown. What it has not parsed yet, or cannot, is shown as it is.

import { json, plain, post } from "./api.js";
import { button, copyButton, element, fileName, sleep } from "./dom.js";
import { sourceView } from "./sources.js";

const ENDINGS = {
  cut: ["warning", "The answer was cut off before its end."],
  stopped: ["note", "Stopped."],
  empty: ["warning", "The model gave no answer. Try again, or ask in other words."],
  failed: ["problem", "The page was closed before the answer was complete."],
  unfinished: ["note", "This answer is being written in another tab, or was left unfinished."],
};
const RATINGS = Object.entries({ up: "Good answer", down: "Bad answer" });
const PAUSE_MS = 250;
const UNPARSED = { text: "", nodes: [] };
const HAS_MARKDOWN = /[\n*_`~#>\\]|^\s*([-+]|\d+[.)])/;
// The number of a citation. U+FDD0 is kept for a program's own use, and Markdown takes the brackets for punctuation.
const MARK = /⸠\uFDD0(\d+)⸡/g;

const parsed = new Map(); // By a turn's id, the text that was last parsed and its nodes.
const parsing = new Set();

// `citations` have an `end`, in code points. A mark stays clear of the signs that end a table's row or a block of code.
function withMarks(text, citations) {
  const characters = Array.from(text.replaceAll("\uFDD0", "\uFFFD"));
  citations.forEach(({ end }, number) => {
    const last = characters.slice(0, end).findLastIndex((character) => !/^[\s|`~:-]$/.test(character));
    if (last >= 0) characters[last] += `⸠\uFDD0${number}⸡`;
  });
  return characters.join("").trimEnd();
}

async function parse(id, text, redraw) {
  parsing.add(id);
  const nodes = await json(post("web/markdown", { text })).catch(() => null);
  parsed.set(id, nodes ? { text, nodes } : UNPARSED);
  redraw(id);
  await sleep(PAUSE_MS);
  parsing.delete(id);
  if (nodes) redraw(id); // The text may have grown meanwhile.
}

function citation(turn, index) {
  const label = `Source ${index + 1}: ${fileName(turn.sources[index].path)}`;
  const reveal = ({ target }) => {
    const details = target.closest("article").querySelectorAll(".source details")[index];
    details.open = true;
    details.querySelector("summary").focus({ preventScroll: true });
    details.scrollIntoView({ block: "nearest" });
  };
  return button(String(index + 1), reveal, { className: "citation", ariaLabel: label, title: label });
}

function answerView(turn, redraw) {
  const cite = (number) => turn.citations[number]?.sources.map((index) => citation(turn, index)) ?? [];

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

  const wanted = withMarks(turn.text, turn.citations);
  if (!HAS_MARKDOWN.test(wanted)) parsed.delete(turn.id);
  else if (parsed.get(turn.id)?.text !== wanted && !parsing.has(turn.id)) parse(turn.id, wanted, redraw);
  const { text, nodes } = parsed.get(turn.id) ?? UNPARSED;
  const answer = element("div", { className: "answer" }, ...nodes.flatMap(build));
  const rest = (wanted.startsWith(text) ? wanted : turn.text).slice(text.length); // Marks come in with a new parse.
  const last = [...answer.querySelectorAll("p, pre, td, h3")].at(-1);
  if (rest) (last ?? answer.appendChild(element("p", { dir: "auto" }))).append(...build(rest));
  answer.normalize();
  return answer;
}

// `redraw` is given the turn's id when more of its Markdown can be shown.
export function turnView(turn, { retry, rate, redraw }) {
  const isRunning = turn.state === "running";
  const [kind, ending] = ENDINGS[turn.state] ?? [];
  const thumb = ([rating, label]) => {
    const properties = { className: `quiet thumb ${rating}`, ariaLabel: label, title: label };
    return button("", () => rate(turn, rating), { ...properties, ariaPressed: String(turn.rating === rating) });
  };
  const summary = element("summary", {}, isRunning && !turn.text ? "Thinking" : "Reasoning");
  const thoughts = element("p", { dir: "auto" }, turn.reasoning);
  const notes = turn.warnings.map((warning) => element("p", { className: "warning" }, plain(warning)));
  if (kind) notes.push(element("p", { className: kind }, turn.problem ?? ending));
  const actions = turn.text && !isRunning ? [copyButton("Copy answer", turn.text), ...RATINGS.map(thumb)] : [];
  if (kind) actions.unshift(button("Retry", () => retry(turn), { className: "retry" }));
  // The rows of a computed answer are its proof, so they are shown at once.
  const isProof = ({ blocks }) => turn.kind === "computed" && blocks.some(([, , kind]) => kind === "table");
  return [
    element("p", { className: "question", dir: "auto" }, turn.question),
    element("details", { className: "reasoning", hidden: !turn.reasoning }, summary, thoughts),
    answerView(turn, redraw),
    element("div", { className: "notes" }, ...notes),
    element("footer", { className: "actions" }, ...actions),
    element("div", { className: "sources" }, ...turn.sources.map((each, at) => sourceView(each, at, isProof(each)))),
  ];
}
