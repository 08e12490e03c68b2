// Links to a document's own file.

import { call, documentUrl, hasKey } from "./api.js";
import { download, element, showDialog } from "./dom.js";
import { explained } from "./words.js";

// A fetched file has this page's origin, so only kinds that cannot hold script are shown. The rest are saved.
const HARMLESS = /^(application\/pdf|text\/plain|image\/(png|jpeg))(;|$)/;
const KEPT_MS = 10 * 60 * 1000;

// It is always fetched first: a link cannot carry the key, and would show a refusal as raw JSON.
async function openOriginal(id, place, getTab) {
  try {
    const response = await call(documentUrl(id));
    const type = response.headers.get("Content-Type");
    const disposition = response.headers.get("Content-Disposition");
    const tab = (hasKey() ? HARMLESS.test(type) : disposition.startsWith("inline")) && getTab();
    let url = response.url;
    if (hasKey()) {
      url = URL.createObjectURL(new Blob([await response.blob()], { type: tab ? type : "application/octet-stream" }));
      setTimeout(() => URL.revokeObjectURL(url), KEPT_MS);
    } else response.body.cancel();
    if (tab && tab !== window) tab.sessionStorage.clear(); // It was given a copy of the key.
    if (tab) tab.location.replace(url + place);
    else download(url, decodeURIComponent(disposition.split("''")[1]));
  } catch (error) {
    const words = explained(error, { other: "The server could not send it. Try again." });
    showDialog("The document did not open", words, { Close: "" });
  }
}

// Other clients link to a document as #document=ID&page=N.
export function openLinkedDocument() {
  const given = new URLSearchParams(location.hash.slice(1));
  const [id, page] = [given.get("document"), Number(given.get("page"))];
  if (!/^\w+$/.test(id ?? "")) return;
  history.replaceState(null, "", location.pathname);
  openOriginal(id, page ? `#page=${page}` : "", () => window);
}

export function originalLink({ document: id, path, page }, properties, ...children) {
  const place = page && /\.pdf$/i.test(path) ? `#page=${page}` : "";
  const link = element("a", { href: documentUrl(id) + place, target: "_blank", ...properties }, ...children);
  link.onclick = link.onauxclick = (event) => {
    if (event.button > 1) return;
    event.preventDefault();
    openOriginal(id, place, () => open());
  };
  return link;
}
