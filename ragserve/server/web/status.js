// Whether the server answers; and, behind Status, the live backlog and where the plan puts everything.

import { json } from "./api.js";
import { byId, element, fileName, size, sleep, write } from "./dom.js";
import { withoutPaths } from "./words.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const TIERS = { gpu: "GPU", ram: "RAM", disk: "Disk" };
const STATES = {
  ready: ["Ready", ""],
  starting: ["Starting", "The server is starting. You can ask in a moment."],
  stopping: ["Stopping", "The server is stopping."],
  failed: ["Failed", "The server can give no more answers until it is restarted. Tell whoever runs it."],
  silent: ["Not responding", "The server is not responding. This page will carry on when it does."],
  offline: ["Offline", "The server cannot be reached. This page will carry on when it is back."],
};

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const inWords = (item) => item.replaceAll("_", " ").replace(/\b(kv|cuda)\b/g, (letters) => letters.toUpperCase());

// `parts` are [className, amount]; what they leave of `whole` stays empty.
function bar(parts, whole) {
  const segments = parts.map(([className, amount]) => {
    const segment = element("span", { className });
    segment.style.width = `${(100 * amount) / whole}%`;
    return segment;
  });
  return element("div", { className: "bar", ariaHidden: "true" }, ...segments);
}

function line(label, value) {
  return element("div", { className: "line" }, element("span", {}, label), element("span", {}, value));
}

function placement(label, byTier) {
  const parts = Object.entries(byTier).filter(([, amount]) => amount > 0);
  if (!parts.length) return "";
  const legend = parts.map(([tier, amount]) =>
    element("span", { className: `key ${tier}` }, `${TIERS[tier]} ${amount.toLocaleString("en")}`),
  );
  const whole = sum(Object.values(byTier));
  return element("section", {}, line(label, element("span", { className: "legend" }, ...legend)), bar(parts, whole));
}

function memory(tier, items, budget) {
  const parts = Object.entries(items).filter(([, bytes]) => bytes > 0);
  if (!parts.length) return "";
  const planned = sum(Object.values(items));
  const rows = parts.sort((a, b) => b[1] - a[1]).map(([item, bytes]) => line(inWords(item), size(bytes)));
  return element(
    "section",
    {},
    line(TIERS[tier], `${size(planned)} of ${size(budget)}`),
    bar([[tier, planned]], budget),
    element("div", { className: "items" }, ...rows),
  );
}

function planView({ plan, changes, upload_folders }) {
  const elsewhere = upload_folders ? "Only a key to all folders can see the plan." : "Another server generates.";
  if (!plan) return [element("h2", {}, "Placement"), element("p", { className: "note" }, elsewhere)];
  const change = changes.at(-1);
  return [
    element("h2", {}, "Placement"),
    placement("Layers", plan.layers),
    placement("KV tokens", plan.kv_tokens),
    placement("Partitions", plan.partitions),
    change ? element("p", { className: "note" }, `Last change: ${change.change} (${change.reason})`) : "",
    element("h2", {}, "Planned memory"),
    memory("gpu", plan.gpu_bytes, plan.gpu_budget_bytes),
    memory("ram", plan.ram_bytes, plan.ram_budget_bytes),
  ];
}

function showState(state) {
  write("state", STATES[state][0]);
  write("banner", STATES[state][1]);
  byId("state").className = state;
  byId("banner").className = state === "starting" ? "warning" : "problem";
}

export const showFailure = (error) => showState(error.code in STATES ? error.code : "offline");

let shownPlan = "";

function show(status) {
  showState(status.failure ? "failed" : "ready");
  write("model", fileName(status.model));
  write("failure", withoutPaths(status.failure ?? ""));
  for (const [stage, requests] of Object.entries(status.backlog)) {
    write(stage, String(requests));
    byId(stage).classList.toggle("busy", requests > 0);
  }
  const plan = JSON.stringify([status.plan, status.changes]);
  if (plan !== shownPlan) byId("plan").replaceChildren(...planView(status));
  shownPlan = plan;
}

export async function watchStatus(onStatus) {
  for (let isFirst = true; ; isFirst = false) {
    if (isFirst || !document.hidden) {
      const status = await json("status", { patienceMs: PATIENCE_MS }).catch(showFailure);
      if (status) for (const use of [show, onStatus]) use(status);
    }
    await sleep(POLL_MS);
  }
}
