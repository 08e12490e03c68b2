// The same questions put to each chosen document, as a grid that fills a row at a time.

import { events, explained, plain, post } from "./api.js";
import { whereOf } from "./documents.js";
import { addressOf, button, byId, count, download, element, showDialog, write } from "./dom.js";
import { asSaved, sourceView } from "./sources.js";
import { load, store } from "./vault.js";

const form = byId("extract");
const PARTS = ["question", "name", "type", "choices"];

const typedColumns = () =>
  [...byId("columns").children].map(({ elements }) => Object.fromEntries(PARTS.map((at) => [at, elements[at].value])));

function addColumn(typed = {}) {
  const column = byId("column").content.firstElementChild.cloneNode(true);
  for (const [part, value] of Object.entries(typed)) column.elements[part].value = value;
  column.querySelector(".cross").onclick = () => {
    column.remove();
    store("columns", typedColumns());
    byId("add-column").focus();
  };
  return byId("columns").appendChild(column);
}

function asField({ question, name, type, choices }) {
  const options = type === "choice" ? choices.split(",").filter((each) => each.trim()) : [];
  return { question, type, name: name.trim() || [...question.trim()].slice(0, 100).join("").trim(), choices: options };
}

function cell({ name, values, sources, quotes }, field) {
  const value = values[field.name];
  const words = typeof value === "boolean" ? (value ? "Yes" : "No") : String(value ?? "Not stated");
  const reveal = () => {
    const passages = sources[field.name].map((source, index) => sourceView(asSaved(source), index, index === 0));
    const quote = quotes[field.name] ? `“${quotes[field.name]}”` : `Nothing that was read of ${name} states it.`;
    showDialog(`${field.name} · ${words}`, quote, { Close: "" }, element("div", { className: "sources" }, ...passages));
  };
  return element("td", {}, button(words, reveal, { className: value === null ? "cell note" : "cell", dir: "auto" }));
}

const timeLeft = (seconds) =>
  seconds ? `, about ${seconds < 90 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`} left` : "";

function showProblem(error) {
  const words = explained(error, { 400: plain(error.message), other: "The server could not read them. Try again." });
  write("extract-problem", words);
}

async function save(request, format) {
  const file = await (await post("extract", { ...request, format })).blob();
  download(addressOf(file), `extract.${format}`);
}

async function fill(fields, signal) {
  const request = { fields, where: await whereOf() };
  const heads = ["Document", ...fields.map(({ name }) => name)].map((name) => element("th", { scope: "col" }, name));
  let total = 0;
  for await (const [event, data] of events(await post("extract", { ...request, stream: true }, signal))) {
    if (event === "done") return request;
    if (event === "start") byId("grid").replaceChildren(element("tr", {}, ...heads));
    if (event === "row") {
      const name = element("th", { scope: "row", dir: "auto" }, data.name);
      byId("grid").append(element("tr", {}, name, ...fields.map((field) => cell(data, field))));
    }
    total = data.documents ?? total;
    write("extract-progress", `Read ${data.done ?? 0} of ${count(total, "document")}${timeLeft(data.left_s)}.`);
  }
}

async function run(event) {
  event.preventDefault();
  if (form.dataset.state === "running") return;
  const stop = new AbortController();
  byId("extract-stop").onclick = () => stop.abort();
  write("extract-problem", "");
  form.dataset.state = "running";
  const request = await fill(typedColumns().map(asField), stop.signal).catch((error) => {
    if (stop.signal.aborted) write("extract-progress", "Stopped. Fill in goes on from here.");
    else showProblem(error);
  });
  if (document.activeElement === byId("extract-stop")) byId("extract-start").focus();
  form.dataset.state = request ? "done" : "";
  for (const each of form.querySelectorAll(".save")) each.onclick = () => save(request, each.value).catch(showProblem);
}

export function startExtract() {
  (load("columns") ?? [{}]).forEach(addColumn);
  byId("add-column").onclick = () => addColumn().elements.question.focus();
  form.oninput = () => store("columns", typedColumns());
  form.onsubmit = run;
}
