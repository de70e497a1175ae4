"use strict";
// Sorts, searches and pages the tables that table.py describes. Data reaches the page only as text nodes.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function classes(column, tone) {
  return [column.kind, column.minor && "minor", tone].filter(Boolean).join(" ");
}

function cell(column, row) {
  const text = column.text[row];
  if (column.kind !== "case") return element("td", classes(column, column.tones?.[text] ?? column.tone), text);
  const summary = element("summary", "", element("b", "", text), " ", element("code", "", column.args[row]));
  const details = element("details", "", summary, element("p", "", "Case ", element("code", "", column.ids[row])));
  if (column.models[row]) details.append(element("p", "", `Models: ${column.models[row]}`));
  const note = column.notes[row] ? [element("p", "note", column.notes[row])] : [];
  return element("td", classes(column), details, ...note);
}

// Ties keep the order in which the rows came, and a missing figure goes last in either direction.
function sorted(rows, column, direction) {
  let keys = column.keys;
  if (!keys) {
    const collator = new Intl.Collator("en", { numeric: true });
    const order = column.tones ? Object.keys(column.tones) : [...new Set(column.text)].sort(collator.compare);
    const ranks = new Map(order.map((text, rank) => [text, rank]));
    keys = column.text.map((text) => (text ? ranks.get(text) : null));
  }
  return [...rows].sort((a, b) => (keys[a] === null) - (keys[b] === null) || direction * (keys[a] - keys[b]));
}

function searchable(columns, rows) {
  const lists = columns
    .filter((column) => column.kind !== "number")
    .flatMap((column) => [column.text, column.args, column.notes, column.ids, column.models].filter(Boolean));
  return rows.map((row) => fold(lists.map((list) => list[row]).join("\n")));
}

// So that "newly_failing" finds "newly failing".
function fold(text) {
  return text.toLowerCase().replaceAll("_", " ");
}

function mount(root) {
  const find = (selector) => root.querySelector(selector);
  const { columns, pageSize } = JSON.parse(find("script").textContent);
  const all = columns[0].text.map((_, row) => row);
  let ordered = all;
  let matching = all;
  let first = 0;
  let texts = null;

  function show(from) {
    first = from;
    const page = matching.slice(first, first + pageSize);
    find("tbody").replaceChildren(...page.map((row) => element("tr", "", ...columns.map((one) => cell(one, row)))));
    const [low, high, count] = [first + 1, first + page.length, matching.length].map((n) => n.toLocaleString("en"));
    find("output").textContent = page.length ? `${low}\u2013${high} of ${count}` : "No match";
    find(".previous").disabled = first === 0;
    find(".next").disabled = first + pageSize >= matching.length;
  }

  function search() {
    // The lake's "aten.mm.default" is shown as "mm".
    const words = find("input").value.split(/\s+/).map((word) => fold(word.replace(/^aten\.|\.default$/g, "")));
    if (words.some(Boolean)) texts ??= searchable(columns, all);
    matching = texts ? ordered.filter((row) => words.every((word) => texts[row].includes(word))) : ordered;
    show(0);
  }

  // Ascending, descending, then back to the page's own order.
  function sortBy(column, header) {
    const was = header.getAttribute("aria-sort");
    const order = was === null ? "ascending" : was === "ascending" ? "descending" : null;
    find("[aria-sort]")?.removeAttribute("aria-sort");
    if (order) header.setAttribute("aria-sort", order);
    ordered = order ? sorted(all, column, order === "ascending" ? 1 : -1) : all;
    search();
  }

  for (const column of columns) {
    const header = element("th", classes(column), element("button", "", column.title));
    header.scope = "col";
    header.addEventListener("click", () => sortBy(column, header));
    find("thead tr").append(header);
  }
  find("input").addEventListener("input", search);
  find(".previous").addEventListener("click", () => show(first - pageSize));
  find(".next").addEventListener("click", () => show(first + pageSize));
  find(".tools").hidden = all.length <= Math.min(pageSize, 10);
  search();
}

document.querySelectorAll(".table").forEach(mount);
