"use strict";
// What the other scripts share. They are joined into one, in the order that render.py gives.
// Data reaches the page only as text nodes.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function link(href, text) {
  return Object.assign(element("a", "", text), { href });
}

// A search ignores case, underscores and hyphens in names, so that "ResNet-50" finds "resnet50".
const fold = (text) => text.toLowerCase().replace(/_|(?<=[a-z])-/g, "");

// The next Tab goes on from here, as it does after a plain link.
function goTo(section) {
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

function casesLink(filters) {
  return `#cases?${new URLSearchParams(filters)}`;
}

function readData(root) {
  return JSON.parse(root.querySelector("script[type='application/json']").textContent);
}

function unpackData(root) {
  const text = root.querySelector("script[type='application/gzip']").textContent;
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// A page that came over plain HTTP has no clipboard, and there the selection is what gets copied.
async function copyCommand(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  button.textContent = copied || document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
}
