// The open chat: the box for questions, and answers as they arrive.

import { events, explained, json, plain, post } from "./api.js";
import { emptyChat, findChat, listChats, loadChats, newId, saveChat } from "./chats.js";
import { showChoice, whereOf } from "./documents.js";
import { byId, element, patch, showView, write } from "./dom.js";
import { asSaved } from "./sources.js";
import { turnView } from "./turn.js";

const HISTORY_MESSAGES = 20;
const UNANSWERED_CHARS = 1000; // It may have failed for its length.
const MOST_TOKENS = 32768;
const TOO_LONG = "The question or this chat is too long. Shorten it, or start a new chat.";
const FAILED = "The server could not answer. Try again, or tell whoever runs it.";

const box = byId("question");
const running = new Map(); // For each chat that is being answered, the turn so far and its `stop`. Neither is stored.
let chat = null;

const placeOf = (own, id) => own.turns.findIndex((turn) => turn.id === id);

// Every question counts, since the next may refer to it. An answer that is not whole says so.
function historyBefore(own, { id }) {
  const messages = own.turns.slice(0, placeOf(own, id)).flatMap(({ question, text, state }) => {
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
    showTurn(turn.id);
  }
}

function problemOf(error) {
  if (error.status !== 400) return explained(error, { 413: TOO_LONG, other: FAILED });
  return /^(question|history)/.test(error.param) ? TOO_LONG : plain(error.message);
}

// Puts a turn in its chat. An attempt that did not finish never takes the place of more text than it has.
function keep(own, turn) {
  const place = placeOf(own, turn.id);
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
  if (placeOf(own, id) < 0) keep(own, { ...turn, state: "unfinished" });
  running.set(own.id, { turn, stop });
  showChat();
  byId("turns").children[placeOf(own, id)].scrollIntoView({ block: "end" });
  box.focus();
  try {
    turn.where = await whereOf(own.chosen);
    const answer = await receive(turn, historyBefore(own, turn), stop.signal);
    const { text, citations, warnings, finish_reason, usage, explanation } = answer;
    const state = finish_reason === "length" ? "cut" : text.trim() ? "done" : "empty";
    Object.assign(turn, { text: text.trimEnd(), citations, warnings, state, kind: explanation.kind });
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
  const { logged } = await json(sent).catch(() => ({}));
  write("unrated", logged ? "" : "Your rating was not saved. Try again.");
  const now = own.turns[placeOf(own, id)];
  if (logged && now.text === answer && findChat(own.id)) keep(own, { ...now, rating });
  showChat();
}

// Keeps the end of the answer in view as it grows, unless the reader has scrolled away from it.
function showTurn(id) {
  const [place, live] = [placeOf(chat, id), running.get(chat.id)?.turn];
  if (place < 0) return;
  const turn = live?.id === id ? live : chat.turns[place];
  const article = byId("turns").children[place] ?? byId("turns").appendChild(element("article"));
  const end = article.querySelector("footer");
  const [top, shown] = [end?.getBoundingClientRect().top, byId("scroller").getBoundingClientRect()];
  article.ariaBusy = String(turn === live);
  patch(article, turnView(turn, { retry: ask, rate, redraw: showTurn }));
  if (top >= shown.top && top <= shown.bottom + 1) end.scrollIntoView({ block: "nearest" });
}

// Stop is a button of its own, so that the second click of a double click never lands on the other action.
function showChat() {
  const live = running.has(chat.id);
  for (const { id } of chat.turns) showTurn(id);
  if (!live && document.activeElement === byId("stop")) box.focus();
  byId("welcome").hidden = chat.turns.length > 0;
  byId("send").disabled = live;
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

function send(event) {
  event.preventDefault();
  const question = box.value.trim();
  if (running.has(chat.id) || !question) return;
  chat.draft = box.value = "";
  ask({ question });
}

function show(next) {
  chat = next;
  sessionStorage.setItem("chat", chat.id);
  byId("turns").replaceChildren();
  box.value = chat.draft;
  showChat();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function open(next = emptyChat()) {
  showView("ask");
  box.focus();
  if (next !== chat) show(next);
}

export function startConversation(keyName) {
  loadChats(keyName, changedElsewhere);
  show(findChat(sessionStorage.getItem("chat")) ?? emptyChat());
  box.disabled = false;
  box.focus();
  const stop = () => running.get(chat.id)?.stop.abort();
  byId("new").onclick = () => open();
  byId("stop").onclick = stop;
  byId("composer").onsubmit = send;
  box.oninput = () => saveChat(Object.assign(chat, { draft: box.value }));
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
