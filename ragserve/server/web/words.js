// Puts the server's messages in the page's own words. They are written for whoever runs it, as "cause; cure".

const TECHNICAL = /ragserve|ingest|pip install|\b[a-z]+_[a-z_]+\b|--[a-z]|`/;
const SERVER_ADDRESS = /\bhttps?:\/\/[^\s;,]*[^\s;,:.]/g;
const SERVER_PATH = /(?<=^|[\s("'])(?:\/|[A-Za-z]:\\)(?:[^/\\\n;:,"']+[/\\])+/g;

const BY_CODE = {
  unreachable: "The server cannot be reached.",
  broken: "The connection broke before the answer was complete.",
  starting: "The server is still starting. Try again in a moment.",
  stopping: "The server is stopping. Try again when it is back.",
  read_only_key: "Your key can read documents, but not change them.",
  outside_folders: "Your key cannot change that folder.",
  name_taken: "A folder or another file has that name. Rename it.",
  no_document: "That document is no longer here.",
  no_file: "That file has been moved or deleted.",
  none_left: "The chosen documents are no longer here. Choose others.",
  many_chosen: "Too many documents are ticked one by one. Tick their folder, or fewer of them.",
  locked: "It needs a password. Save a copy without one, and add that.",
  scanned: "It is a scan or a picture, and no text could be read from it. Add a copy that has text.",
  garbled: "Its text comes out garbled. Export it again from the program that made it.",
  corrupt: "It is damaged, or is not the kind of file that its name says. Open it, save a new copy, and add that.",
  unknown_type: "This kind of file cannot be read. Save it as PDF, Word, Excel or text.",
  too_large: "It is too large to read. Split it into smaller files.",
  too_deep: "It has too many levels to read. Save it in a simpler form.",
  empty: "It holds no text. Check that it is the right file.",
};
const BY_STATUS = {
  403: "The server does not allow this. Tell whoever runs it.",
  408: "The connection was too slow. Try again.",
  409: "The documents cannot be used just now. Try again in a moment.",
  429: "The server is busy. Try again in a moment.",
  507: "The server's disk is full. Tell whoever runs it.",
};

export const withoutPaths = (message) => message.replace(SERVER_ADDRESS, "another server").replace(SERVER_PATH, "");

// Without the server's paths, and without advice that only its operator could follow.
export function plain(message) {
  const [cause, ...advice] = withoutPaths(message).split("; ");
  const cures = advice.map((each) => each.split(", or ").filter((cure) => !TECHNICAL.test(cure)));
  const words = [cause, ...cures.map((each) => each.join(", or "))].filter(Boolean).join("; ");
  return words.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()) + (/[.?!]$/.test(words) ? "" : ".");
}

// `own` has the words for the statuses that mean something particular to one action, and for any `other`.
export const explained = (error, own) =>
  BY_CODE[error.code] ?? own[error.status] ?? BY_STATUS[error.status] ?? own.other;
