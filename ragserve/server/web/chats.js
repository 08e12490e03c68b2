// This key's chats, with their drafts and chosen documents. Every tab holds them all, and takes up the others' changes.

import { button, byId, crossButton, element, patch, write } from "./dom.js";
import { discard, load, nameOf, store } from "./vault.js";

const chats = new Map();

const titleOf = (chat) => chat.turns[0]?.question ?? `Draft: ${chat.draft || chat.chosen.join(", ")}`;
const latestFirst = () => [...chats.values()].sort((a, b) => b.savedAt - a.savedAt);

export const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export const emptyChat = () => ({ id: `chat ${newId()}`, draft: "", chosen: [], turns: [] });

export const findChat = (id) => chats.get(id);

// When the browser's room runs out, the oldest chats give up their passages, which are still in the documents.
function storeMakingRoom(chat) {
  if (store(chat.id, chat)) return true;
  for (const old of latestFirst().reverse()) {
    for (const source of old.turns.flatMap((turn) => turn.sources))
      Object.assign(source, { text: "", kept: [], blocks: [] });
    if (store(old.id, old) && store(chat.id, chat)) return true;
  }
  return false;
}

function deleteChat({ id }) {
  chats.delete(id);
  discard(id);
}

export function saveChat(chat) {
  if (!chat.turns.length && !chat.draft.trim() && !chat.chosen.length) return deleteChat(chat);
  chats.set(chat.id, Object.assign(chat, { savedAt: Date.now() }));
  const isStored = storeMakingRoom(chat);
  write("storage-full", isStored ? "" : "This browser has no room left to keep this chat. Delete some earlier chats.");
}

// Of each turn the later version stands, so two tabs that write to one chat lose nothing.
function takeUp(id) {
  const [ours, theirs] = [chats.get(id), load(id)];
  if (!theirs) return chats.delete(id);
  const isKnown = ({ id, changedAt }) => theirs.turns.some((turn) => turn.id === id && turn.changedAt >= changedAt);
  const later = ours?.turns.filter((turn) => !isKnown(turn)) ?? [];
  const turns = [...new Map([...theirs.turns, ...later].map((turn) => [turn.id, turn])).values()];
  chats.set(id, Object.assign(ours ?? {}, theirs, { turns }));
  if (later.length) store(id, ours);
}

// Chats that an earlier release stored in the clear must not stay so, and only this key's can be encrypted.
function lockOldChats(keyName) {
  for (const item of Object.keys(localStorage).filter((each) => each.startsWith(`chat ${location.pathname} `))) {
    const text = localStorage.getItem(item);
    localStorage.removeItem(item);
    if (!item.startsWith(`chat ${location.pathname} ${JSON.stringify(keyName)} `)) continue;
    const [{ draft, savedAt, turns }, chat] = [JSON.parse(text), emptyChat()];
    for (const turn of turns)
      Object.assign(turn, { id: newId(), changedAt: 0, state: turn.state.replace("running", "failed") });
    store(chat.id, { ...chat, draft, savedAt, turns });
  }
}

export function loadChats(keyName, onChange) {
  const isChat = (name) => name.startsWith("chat ");
  lockOldChats(keyName);
  Object.keys(localStorage).map(nameOf).filter(isChat).forEach(takeUp);
  addEventListener("storage", ({ key }) => {
    if (!isChat(nameOf(key))) return;
    takeUp(nameOf(key));
    onChange(nameOf(key));
  });
}

function dateOf({ savedAt }) {
  const isToday = new Date(savedAt).toDateString() === new Date().toDateString();
  return new Date(savedAt).toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "medium" });
}

export function listChats(current, open, onDeleted) {
  function row(chat) {
    const title = titleOf(chat).slice(0, 200);
    const remove = () => {
      if (!confirm(`Delete the chat “${title.slice(0, 80)}”?`)) return;
      deleteChat(chat);
      onDeleted(chat.id);
    };
    const properties = { className: "chat", dir: "auto", ariaCurrent: String(chat === current) };
    const opener = button(title, () => open(chat), properties);
    const date = element("time", { className: "note" }, dateOf(chat));
    return element("li", {}, opener, date, crossButton(`Delete the chat ${title}`, remove));
  }
  patch(byId("chats"), latestFirst().map(row));
}
