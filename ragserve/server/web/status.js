// Whether the server answers; and, behind Status, the live backlog and where the plan puts everything.

import { call, impatience, json, withoutPaths } from "./api.js";
import { byId, element, fileName, patch, size, sleep, write } from "./dom.js";

const POLL_MS = 1000;
const TIERS = { gpu: "GPU", ram: "RAM", disk: "Disk" };
const STATES = {
  ready: ["Ready", ""],
  starting: ["Starting", "The server is starting. You can ask in a moment."],
  stopping: ["Stopping", "The server is stopping."],
  failed: ["Failed", "The server can give no more answers until it is restarted. Tell whoever runs it."],
  silent: ["Not responding", "The server is not responding. This page will carry on when it does."],
  offline: ["Offline", "The server cannot be reached. This page will carry on when it is back."],
};

const inWords = (item) => item.replaceAll("_", " ").replace(/\b(kv|cuda)\b/g, (letters) => letters.toUpperCase());
const heading = (words) => element("h2", {}, words);
const used = (amounts) => Object.entries(amounts).filter(([, amount]) => amount > 0);
const line = (label, value) => element("p", { className: "line" }, element("span", {}, label), value);

function placement(label, byTier) {
  const parts = used(byTier).map(([tier, amount]) => `${TIERS[tier]} ${amount.toLocaleString("en")}`);
  return parts.length ? [line(label, parts.join(" · "))] : [];
}

function memory(tier, items, budget) {
  const parts = used(items).sort((a, b) => b[1] - a[1]);
  if (!parts.length) return [];
  const planned = parts.reduce((total, [, bytes]) => total + bytes, 0);
  return [
    heading(`Planned for ${TIERS[tier]}`),
    line("In all", `${size(planned)} of ${size(budget)}`),
    element("progress", { max: budget, value: planned, ariaHidden: "true" }),
    ...parts.map(([item, bytes]) => line(inWords(item), size(bytes))),
  ];
}

function planView({ plan, changes, upload_folders }) {
  const elsewhere = upload_folders ? "Only a key to all folders can see the plan." : "Another server generates.";
  if (!plan) return [element("p", { className: "note" }, elsewhere)];
  return [
    ...placement("Layers", plan.layers),
    ...placement("KV tokens", plan.kv_tokens),
    ...placement("Partitions", plan.partitions),
    ...changes.slice(-1).map(({ change, reason }) => element("p", {}, `Last change: ${change} (${reason})`)),
    ...memory("gpu", plan.gpu_bytes, plan.gpu_budget_bytes),
    ...memory("ram", plan.ram_bytes, plan.ram_budget_bytes),
  ];
}

function showState(state) {
  write("state", STATES[state][0]);
  write("banner", STATES[state][1]);
  byId("state").className = state;
  byId("banner").className = state === "starting" ? "warning" : "problem";
}

export const showFailure = (error) => showState(error.code in STATES ? error.code : "offline");

function show(status) {
  showState(status.failure ? "failed" : "ready");
  write("failure", withoutPaths(status.failure ?? ""));
  patch(byId("plan"), [
    heading("Model"),
    element("p", {}, fileName(status.model)),
    heading("Backlog"),
    ...Object.entries(status.backlog).map(([stage, requests]) => line(stage, String(requests))),
    heading("Placement"),
    ...planView(status),
  ]);
}

export async function watchStatus(onStatus) {
  for (let isFirst = true; ; isFirst = false) {
    if (isFirst || !document.hidden) {
      const status = await json(call("status", { signal: impatience() })).catch(showFailure);
      if (status) for (const use of [show, onStatus]) use(status);
    }
    await sleep(POLL_MS);
  }
}
