// Builds and shows elements. Strings only become text nodes, so nothing from a document or the model is markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (words, onclick, more = {}) => element("button", { type: "button", onclick, ...more }, words);

export const crossButton = (label, onclick) =>
  button("", onclick, { className: "cross", ariaLabel: label, title: label });

export function copyButton(label, text) {
  // Not navigator.clipboard, which a page served over plain HTTP does not have.
  function copy({ currentTarget: node }) {
    const fill = (event) => {
      event.preventDefault();
      event.clipboardData.setData("text/plain", text);
    };
    document.addEventListener("copy", fill);
    node.dataset.said = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", fill);
    setTimeout(() => delete node.dataset.said, 1500);
  }
  return button(element("span", {}, "Copy"), copy, { className: "quiet copy", ariaLabel: label });
}

// The address of a file that the page holds, for as long as someone is likely to be reading it.
export function addressOf(blob) {
  const url = URL.createObjectURL(blob);
  setTimeout(() => URL.revokeObjectURL(url), 10 * 60 * 1000);
  return url;
}

export const download = (url, name) => element("a", { href: url, download: name }).click();

const READERS_ATTRIBUTES = ["open", "data-said"];
const PROPERTIES = ["onclick", "onauxclick", "checked", "indeterminate"];

function morph(old, node) {
  if (old.nodeName !== node.nodeName || old.className !== node.className) return old.replaceWith(node);
  if (old instanceof Text) {
    const same = node.data.startsWith(old.data) ? old.length : 0;
    return old.data === node.data || old.replaceData(same, old.length, node.data.slice(same));
  }
  for (const name of [...old.getAttributeNames(), ...node.getAttributeNames()]) {
    if (READERS_ATTRIBUTES.includes(name) || old.getAttribute(name) === node.getAttribute(name)) continue;
    if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
    else old.removeAttribute(name);
  }
  for (const name of PROPERTIES) if (name in node) old[name] = node[name];
  morphChildren(old, [...node.childNodes]);
}

function morphChildren(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.forEach((node, index) => (old[index] ? morph(old[index], node) : parent.append(node)));
  for (const node of old.slice(nodes.length)) node.remove();
}

// Gives `parent` these children by changing those that it has, so that a click under way, the focus, a selection and
// the scroll all survive. If the focused one does go, the focus stays close by.
export function patch(parent, nodes) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  morphChildren(parent, nodes);
  if (!focused || focused.isConnected) return;
  const near = [...parent.querySelectorAll("a, button")].findLast((node) => node.offsetParent);
  (near ?? parent.closest("aside, main").querySelector("textarea, button"))?.focus({ preventScroll: true });
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Changes an element's text only if it differs, or a screen reader would repeat it. With no text it is hidden.
export function write(id, words) {
  if (byId(id).textContent !== words) byId(id).textContent = words;
  byId(id).hidden = !words;
}

// `buttons` has the value of each by its words. It gives that of the one that closed the dialog, or "" for Esc.
export function showDialog(title, words, buttons, ...more) {
  const choices = Object.entries(buttons).map(([label, value]) => element("button", { value }, label));
  if (choices.length === 1) choices[0].className = "primary";
  const parts = [element("h2", {}, title), element("p", {}, words), ...more];
  const form = element("form", { method: "dialog" }, ...parts, element("div", { className: "actions" }, ...choices));
  const dialog = document.body.appendChild(element("dialog", { ariaLabel: title }, form));
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue))).finally(() => dialog.remove());
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const fileName = (path) => path.split(/[\\/]/).pop();

export function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(2)} GiB`;
  if (bytes >= 2 ** 20) return `${Math.round(bytes / 2 ** 20)} MiB`;
  return bytes >= 2 ** 10 ? `${Math.round(bytes / 2 ** 10)} KiB` : `${bytes} B`;
}

const tabs = document.querySelectorAll("nav button");
const wide = matchMedia("(width > 62rem)");
const shown = document.body.dataset;

// A narrow screen shows one view at a time. A wide one has a `main` view and a `side` view at once.
export function showView(view) {
  shown.view = view;
  if (["ask", "extract"].includes(view)) shown.main = view;
  if (["documents", "status"].includes(view)) shown.side = view;
  const pressed = wide.matches ? [shown.main, shown.side] : [view];
  for (const tab of tabs) tab.ariaPressed = String(pressed.includes(tab.dataset.view));
}

for (const tab of tabs) tab.onclick = () => showView(tab.dataset.view);
wide.onchange = () => showView(shown.view);
showView("ask");
