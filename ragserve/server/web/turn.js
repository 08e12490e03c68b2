// Shows one question with its answer. A turn's `state` is running, done, or one of the endings below.

import { button, byId, copyButton, element, fileName, patch } from "./dom.js";
import { markdownView } from "./markdown.js";
import { sourceView } from "./sources.js";
import { plain } from "./words.js";

const ENDINGS = {
  cut: ["warning", "The answer was cut off before its end."],
  stopped: ["note", "Stopped."],
  empty: ["warning", "The model gave no answer. Try again, or ask in other words."],
  failed: ["problem", "The page was closed before the answer was complete."],
  unfinished: ["note", "This answer is being written in another tab, or was left unfinished."],
};
const RATINGS = { up: "Good answer", down: "Bad answer" };

export function turnView(turn, { retry, rate }) {
  const thoughts = element("p", { dir: "auto" });
  const reasoning = element("details", { className: "reasoning" }, element("summary"), thoughts);
  const answer = element("div", { className: "answer" });
  const notes = element("div", { className: "notes" });
  const sources = element("div", { className: "sources" });
  const actions = element("footer", { className: "actions" });
  const question = element("p", { className: "question", dir: "auto" }, turn.question);
  const article = element("article", {}, question, reasoning, answer, notes, actions, sources);
  const showAnswer = markdownView(answer, cite, following);
  let shownSources = null;

  function cite(number) {
    return (turn.citations[number]?.sources ?? []).map((index) => {
      const label = `Source ${index + 1}: ${fileName(turn.sources[index].path)}`;
      const reveal = () => {
        const details = sources.children[index].querySelector("details");
        details.open = true;
        details.querySelector("summary").focus({ preventScroll: true });
        details.scrollIntoView({ block: "nearest" });
      };
      return button(String(index + 1), reveal, { className: "citation", ariaLabel: label, title: label });
    });
  }

  // Keeps the end of the answer in view as it grows, unless the reader has scrolled away from it.
  function following(change) {
    const [{ top }, shown] = [actions.getBoundingClientRect(), byId("scroller").getBoundingClientRect()];
    change();
    if (top >= shown.top && top <= shown.bottom + 1) actions.scrollIntoView({ block: "nearest" });
  }

  function thumb([rating, label]) {
    const properties = { className: `quiet thumb ${rating}`, ariaLabel: label, title: label };
    return button("", () => rate(turn, rating), { ...properties, ariaPressed: String(turn.rating === rating) });
  }

  function draw() {
    const running = turn.state === "running";
    const [kind, ending] = ENDINGS[turn.state] ?? [];
    article.ariaBusy = String(running);
    reasoning.hidden = !turn.reasoning;
    reasoning.firstChild.textContent = running && !turn.text ? "Thinking" : "Reasoning";
    patch(thoughts, [new Text(turn.reasoning)]);
    showAnswer(turn.text, turn.citations);
    if (shownSources !== turn.sources) {
      // The rows of a computed answer are its proof, so they are shown at once.
      const isOpen = ({ blocks }) => Boolean(turn.isComputed) && blocks.some(([, , kind]) => kind === "table");
      sources.replaceChildren(...(shownSources = turn.sources).map((each, at) => sourceView(each, at, isOpen(each))));
    }
    patch(notes, [
      ...turn.warnings.map((warning) => element("p", { className: "warning" }, plain(warning))),
      ...(kind ? [element("p", { className: kind }, turn.problem ?? ending)] : []),
    ]);
    patch(actions, [
      ...(kind ? [button("Retry", () => retry(turn), { className: "retry" })] : []),
      ...(turn.text && !running ? [copyButton("Copy answer", turn.text), ...Object.entries(RATINGS).map(thumb)] : []),
    ]);
  }

  draw();
  return {
    article,
    update(now) {
      turn = now;
      following(draw);
    },
  };
}
