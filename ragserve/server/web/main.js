// Starts the page's parts, once the server has taken the key. A narrow screen shows one view at a time.

import { hasKey, signIn, startAgain } from "./api.js";
import { startConversation } from "./conversation.js";
import { followDocuments } from "./documents.js";
import { byId } from "./dom.js";
import { startExtract } from "./extract.js";
import { openLinkedDocument } from "./originals.js";
import { showFailure, watchStatus } from "./status.js";
import { allowUploads, startUploads } from "./uploads.js";
import { unlock } from "./vault.js";

const tabs = document.querySelectorAll("nav button");
const wide = matchMedia("(width > 62rem)");
const shown = document.body.dataset;

// A wide screen has a `main` view and a `side` view at once.
function showView(view) {
  shown.view = view;
  if (["ask", "extract"].includes(view)) shown.main = view;
  if (["documents", "status"].includes(view)) shown.side = view;
  const pressed = wide.matches ? [shown.main, shown.side] : [view];
  for (const tab of tabs) tab.ariaPressed = String(pressed.includes(tab.dataset.view));
}

for (const tab of tabs) tab.onclick = () => showView(tab.dataset.view);
wide.onchange = () => showView(shown.view);
showView("ask");
addEventListener("pageshow", ({ persisted }) => persisted && startAgain()); // Its key may have been put away since.

const session = await signIn(showFailure);
unlock(session.secret);
byId("forget-key").hidden = !hasKey();
byId("forget-key").onclick = () => {
  sessionStorage.clear();
  startAgain();
};
byId("chosen").onclick = () => {
  showView("documents");
  byId("documents").querySelector("input")?.focus();
};
startConversation(session.name, () => showView("ask"));
startExtract();
startUploads(() => showView("documents"));
addEventListener("hashchange", openLinkedDocument);
openLinkedDocument();
watchStatus((status) => {
  allowUploads(status);
  followDocuments();
  document.body.classList.toggle("logged", status.logs_questions);
});
