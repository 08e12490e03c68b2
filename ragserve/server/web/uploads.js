// Sends files one after another, with one count for them all, and asks before a name is used twice.

import { explained, plain, putFile } from "./api.js";
import { allDocuments, notice, refreshDocuments } from "./documents.js";
import { button, byId, count, element, fileName, patch, showDialog, showView, write } from "./dom.js";

const PROBLEMS = {
  400: "Its name cannot be used. Rename it.",
  413: "It is too large. Split it into smaller files.",
  other: "The server could not add it. Tell whoever runs it.",
};
const OUTCOMES = ["added", "replaced", "skipped", "not added", "stopped", "not sent"];
const UNFOLDED_REMARKS = 5;

let batch = null;
let readOnly = false;

const comparable = (path) => fileName(path).normalize().toLowerCase();
const isServersFault = ({ status, code }) =>
  code !== "name_taken" && [0, 401, 409, 429, 502, 503, 504, 507].includes(status);

// The documents that this file may be a version of: the upload of its path, or else those of its name in any folder
// and letter case. Files that are sent together are no versions of each other.
function namesakes({ name }) {
  const own = allDocuments().filter((each) => each.name === name);
  const alike = allDocuments().filter(
    (each) => comparable(each.path) === comparable(name) && !batch.names.has(each.name),
  );
  return own.length ? own : alike;
}

// Gives the outcome that is wanted, or "" to skip. The answer may stand for the rest of the batch, where they are in the same case.
async function decision(item, others) {
  const [isOwn, mayReplace] = [others[0].name === item.name, others.length === 1 && others[0].name !== null];
  const kind = String([isOwn, mayReplace]);
  if (kind in batch.decided) return batch.decided[kind];
  const more = others.length > 1 ? `, with ${count(others.length - 1, "other")} of that name` : "";
  const beside = `${others[0].path} is already here${more}. If you keep both, answers may cite either.`;
  const words = isOwn ? `${item.name} has been uploaded before.` : beside;
  const buttons = { Skip: "", ...(!isOwn && { "Keep both": "added" }), ...(mayReplace && { Replace: "replaced" }) };
  const forAll = element("input", { type: "checkbox" });
  const rest = batch.done + 1 < batch.items.length ? element("label", {}, forAll, " Do the same for the others") : "";
  const decided = await showDialog("That name is in use", words, buttons, rest);
  if (forAll.checked) batch.decided[kind] = decided;
  return decided;
}

// The list is asked first, since the server may hang up on a large file that it refuses.
async function send(item) {
  const others = namesakes(item);
  const outcome = others.length ? await decision(item, others) : "added";
  if (!outcome) return "skipped";
  const name = outcome === "replaced" ? others[0].name : item.name;
  const headers = others.length ? {} : { "If-None-Match": "*" };
  try {
    const { warnings } = await putFile(name, item.file, { headers, signal: batch.stop.signal, onSent: showProgress });
    batch.names.add(name);
    batch.remarks.push(...warnings.map((warning) => [name, plain(warning.replace(`${name}: `, ""))]));
    return outcome;
  } catch (error) {
    if (error.status === 412) await refreshDocuments();
    if (error.status === 412 && namesakes(item).length) return send(item);
    throw error;
  }
}

// `sent` is the share of this file that has gone. The server then reads it, for nobody knows how long.
function showProgress(sent) {
  const { done, items, isCancelled } = Object.assign(batch, { sent });
  byId("progress").hidden = false;
  if (sent === 1 && items.length === 1) byId("progress-bar").removeAttribute("value");
  else Object.assign(byId("progress-bar"), { value: done + sent / 2, max: items.length - 0.5 });
  write("progress-count", `Adding ${(done + 1).toLocaleString("en")} of ${items.length.toLocaleString("en")}`);
  write("progress-name", `${sent === 1 ? "Reading" : `Sent ${Math.floor(100 * sent)}% of`} ${items[done].name}`);
  write("cancel", isCancelled ? "Stop now" : "Cancel");
}

// A file that has wholly gone may be stored at any moment. So it is waited for, unless Cancel is pressed again.
function cancel() {
  if (batch.sent < 1 || batch.isCancelled) batch.stop.abort();
  batch.isCancelled = true;
  showProgress(batch.sent);
}

async function work() {
  await refreshDocuments();
  for (; batch.done < batch.items.length && !batch.isCancelled; batch.done++) {
    const item = batch.items[batch.done];
    showProgress(0);
    try {
      item.outcome = await send(item);
    } catch (error) {
      if (batch.stop.signal.aborted) {
        if (batch.sent < 1) break;
        batch.remarks.push([item.name, "It may have been added before it was stopped. The list will show."]);
        item.outcome = "stopped";
      } else if (error.code === "hidden") item.outcome = "skipped";
      else {
        batch.remarks.push([item.name, explained(error, PROBLEMS)]);
        if (isServersFault(error)) break; // The rest would fail alike.
        item.outcome = "not added";
      }
    }
  }
  const ended = batch;
  batch = null;
  if (document.activeElement === byId("cancel")) byId("choose").focus();
  byId("progress").hidden = true;
  summarise(ended);
  refreshDocuments();
}

function summarise({ items, remarks }) {
  const having = Map.groupBy(items, ({ outcome }) => outcome ?? "not sent");
  const parts = OUTCOMES.filter((each) => having.has(each)).map((each) => `${having.get(each).length} ${each}`);
  const lines = remarks.map(([name, words]) =>
    element("li", {}, element("bdi", { className: "name" }, name), ` ${words}`),
  );
  const heading = element("summary", {}, count(lines.length, "message"));
  const details = element("details", { open: lines.length <= UNFOLDED_REMARKS }, heading, element("ul", {}, ...lines));
  const resume = () => {
    summary.remove();
    enqueue(having.get("not sent"));
  };
  const summary = notice(
    remarks.length || having.has("not sent") ? "warning" : "success",
    element("p", {}, `${count(items.length, "file")}: ${parts.join(", ")}.`),
    lines.length ? details : "",
    having.has("not sent") ? button("Send the rest", resume) : "",
  );
}

function enqueue(items) {
  if (batch) {
    batch.items = batch.items.concat(items);
    return showProgress(batch.sent);
  }
  batch = { items, done: 0, remarks: [], decided: {}, names: new Set(), stop: new AbortController() };
  showProgress(0);
  work();
}

// `files` are [path within what was picked, file].
function add(files) {
  if (readOnly) return notice("problem", "Nothing was added: documents cannot be changed here.");
  const folder = byId("folder").value;
  const items = files.map(([within, file]) => ({ file, name: folder ? `${folder}/${within}` : within }));
  if (items.length) enqueue(items);
}

async function filesUnder(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]];
  const [reader, files] = [entry.createReader(), []];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
    for (const child of some) if (!child.name.startsWith(".")) files.push(...(await filesUnder(child)));
  }
  return files;
}

function filesOf(dropped) {
  const [entry, file] = [dropped.webkitGetAsEntry(), dropped.getAsFile()];
  return entry?.isDirectory ? filesUnder(entry) : file ? [[file.name, file]] : [];
}

function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  byId("choose").classList.toggle("dropping", event.type === "dragover");
  if (event.type !== "drop") return;
  showView("documents");
  Promise.all([...event.dataTransfer.items].map(filesOf)).then(
    (files) => add(files.flat()),
    () => notice("problem", "Nothing was added: the browser could not read that folder."),
  );
}

export function allowUploads({ read_only, upload_folders }) {
  readOnly = read_only || upload_folders?.length === 0;
  document.body.classList.toggle("read-only", readOnly);
  const folders = (upload_folders ?? []).map((folder) => new Option(folder, folder));
  patch(byId("folder"), folders);
  byId("folder-choice").hidden = readOnly || !folders.length;
}

export function startUploads() {
  const picker = byId("files");
  byId("choose").onclick = byId("first-upload").onclick = () => picker.click();
  byId("cancel").onclick = cancel;
  picker.onchange = () => {
    showView("documents");
    add([...picker.files].map((file) => [file.name, file]));
    picker.value = "";
  };
  addEventListener("beforeunload", (event) => batch && !document.body.hidden && event.preventDefault());
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag);
}
