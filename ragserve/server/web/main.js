// Starts the page's parts, once the server has taken the key.

import { hasKey, signIn, startAgain } from "./api.js";
import { startConversation } from "./conversation.js";
import { followDocuments, openLinkedDocument } from "./documents.js";
import { byId, showView } from "./dom.js";
import { startExtract } from "./extract.js";
import { showFailure, watchStatus } from "./status.js";
import { allowUploads, startUploads } from "./uploads.js";
import { unlock } from "./vault.js";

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
startConversation(session.name);
startExtract();
startUploads();
addEventListener("hashchange", openLinkedDocument);
openLinkedDocument();
watchStatus((status) => {
  allowUploads(status);
  followDocuments();
  document.body.classList.toggle("logged", status.logs_questions);
});
