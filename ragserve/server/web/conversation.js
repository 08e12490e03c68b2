// The open chat: the box for questions, and answers as they arrive.

import { events, post } from "./api.js";
import { emptyChat, findChat, listChats, loadChats, newId, saveChat } from "./chats.js";
import { showChoice, whereOf } from "./choosing.js";
import { byId, write } from "./dom.js";
import { asSaved } from "./sources.js";
import { turnView } from "./turn.js";
import { explained, plain } from "./words.js";

const HISTORY_MESSAGES = 20;
const UNANSWERED_CHARS = 1000; // It may have failed for its length.
const MOST_TOKENS = 32768;
const TOO_LONG = "The question or this chat is too long. Shorten it, or start a new chat.";
const FAILED = "The server could not answer. Try again, or tell whoever runs it.";

const box = byId("question");
const running = new Map(); // For each chat that is being answered, the turn so far and its `stop`. Neither is stored.
const views = new Map(); // By the turn's id.
let chat = null;
let onOpened = () => {};

// Every question counts, since the next may refer to it. An answer that is not whole says so.
function historyBefore(own, { id }) {
  const place = own.turns.findIndex((turn) => turn.id === id);
  const messages = own.turns.slice(0, place).flatMap(({ question, text, state }) => {
    const reply = state === "done" ? text : `${text} [This answer was cut off.]`;
    return [
      { role: "user", content: text ? question : question.slice(0, UNANSWERED_CHARS).toWellFormed() },
      { role: "assistant", content: text ? reply : "[This question was not answered.]" },
    ];
  });
  return messages.slice(-HISTORY_MESSAGES);
}

async function receive(turn, history, signal) {
  const body = { question: turn.question, history, where: turn.where, stream: true, max_tokens: turn.maxTokens };
  for await (const [name, data] of events(await post("query", body, signal))) {
    if (name === "sources") turn.sources = data.map(asSaved);
    if (name === "reasoning" || name === "text") turn[name] += data.text;
    if (name === "answer") return data;
    views.get(turn.id)?.update(turn);
  }
}

function problemOf(error) {
  if (error.status !== 400) return explained(error, { 413: TOO_LONG, other: FAILED });
  return /^(question|history)/.test(error.param) ? TOO_LONG : plain(error.message);
}

// Puts a turn in its chat. An attempt that did not finish never takes the place of more text than it has.
function keep(own, turn) {
  const place = own.turns.findIndex(({ id }) => id === turn.id);
  const [before, { state, problem }] = [own.turns[place], turn];
  const isLess = !["done", "cut"].includes(state) && before?.text.length > turn.text.length;
  const kept = { ...(isLess ? { ...before, state, problem } : turn), changedAt: Date.now() };
  own.turns[before ? place : own.turns.length] = kept;
  saveChat(own);
}

// Asks a new question, or that of an earlier turn again.
async function ask({ id = newId(), question, maxTokens }) {
  if (running.has(chat.id)) return;
  const [own, stop] = [chat, new AbortController()];
  const blank = { text: "", reasoning: "", sources: [], citations: [], warnings: [] };
  const turn = { id, question, maxTokens, state: "running", ...blank };
  if (!views.has(id)) keep(own, { ...turn, state: "unfinished" });
  running.set(own.id, { turn, stop });
  showChat();
  views.get(id).article.scrollIntoView({ block: "end" });
  box.focus();
  try {
    turn.where = await whereOf(own.chosen);
    const answer = await receive(turn, historyBefore(own, turn), stop.signal);
    const { text, citations, warnings, finish_reason, usage } = answer;
    const state = finish_reason === "length" ? "cut" : text.trim() ? "done" : "empty";
    Object.assign(turn, { text: text.trimEnd(), citations, warnings, state });
    if (answer.explanation.kind === "computed") Object.assign(turn, { isComputed: true, sources: [...turn.sources] });
    if (state === "cut") turn.maxTokens = Math.min(Math.max(3 * usage.completion_tokens, 256), MOST_TOKENS);
  } catch (error) {
    Object.assign(turn, stop.signal.aborted ? { state: "stopped" } : { state: "failed", problem: problemOf(error) });
  }
  running.delete(own.id);
  if (findChat(own.id)) keep(own, turn);
  showChat();
}

async function rate(turn, rating) {
  const own = chat;
  const cited = [...new Set(turn.citations.flatMap(({ sources }) => sources))].map((index) => turn.sources[index]);
  const facts = cited.flatMap(({ text, kept }) => kept.map((range) => [...text].slice(...range).join("")));
  const { id, question, text: answer, where } = turn;
  const sent = post("feedback", { id, rating, question, answer, where, facts, history: historyBefore(own, turn) });
  const { logged } = await sent.then((response) => response.json()).catch(() => ({}));
  write("unrated", logged ? "" : "Your rating was not saved. Try again.");
  const now = own.turns.find((each) => each.id === id);
  if (logged && now.text === answer && findChat(own.id)) keep(own, { ...now, rating });
  showChat();
}

// Stop is a button of its own, so that the second click of a double click never lands on the other action.
function showChat() {
  const live = running.get(chat.id)?.turn;
  chat.turns.forEach((stored, place) => {
    const turn = stored.id === live?.id ? live : stored;
    if (views.has(turn.id)) return views.get(turn.id).update(turn);
    views.set(turn.id, turnView(turn, { retry: ask, rate }));
    byId("turns").insertBefore(views.get(turn.id).article, byId("turns").children[place] ?? null);
  });
  if (!live && document.activeElement === byId("stop")) box.focus();
  byId("welcome").hidden = chat.turns.length > 0;
  byId("send").disabled = Boolean(live);
  byId("stop").hidden = !live;
  box.placeholder = chat.turns.length ? "Ask a follow-up" : "Ask a question";
  listChats(chat, open, changedElsewhere);
  showChoice(chat.chosen, (chosen) => {
    saveChat(Object.assign(chat, { chosen }));
    showChat();
  });
}

function changedElsewhere(id) {
  if (!findChat(id)) running.get(id)?.stop.abort();
  if (id === chat.id && !findChat(id) && chat.turns.length) show(emptyChat());
  else showChat();
}

function setDraft(words) {
  chat.draft = words;
  if (box.value !== words) box.value = words;
  box.style.height = "auto";
  if (words) box.style.height = `${box.scrollHeight}px`;
}

function send(event) {
  event.preventDefault();
  const question = box.value.trim();
  if (running.has(chat.id) || !question) return;
  setDraft("");
  ask({ question });
}

function show(next) {
  chat = next;
  sessionStorage.setItem("chat", chat.id);
  views.clear();
  byId("turns").replaceChildren();
  setDraft(chat.draft);
  showChat();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function open(next = emptyChat()) {
  onOpened();
  box.focus();
  if (next !== chat) show(next);
}

export function startConversation(keyName, bringIntoView) {
  onOpened = bringIntoView;
  loadChats(keyName, changedElsewhere);
  show(findChat(sessionStorage.getItem("chat")) ?? emptyChat());
  box.disabled = false;
  box.focus();
  const stop = () => running.get(chat.id)?.stop.abort();
  byId("new").onclick = () => open();
  byId("stop").onclick = stop;
  byId("composer").onsubmit = send;
  box.oninput = () => {
    setDraft(box.value);
    saveChat(chat);
  };
  box.onkeydown = (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
  };
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) stop();
  });
  addEventListener("pagehide", () => {
    for (const [id, { turn }] of running) if (findChat(id)) keep(findChat(id), { ...turn, state: "failed" });
  });
}
