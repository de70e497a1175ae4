// Sorts and pages the tables that table.py describes.

const collator = new Intl.Collator("en", { numeric: true });
const spaced = (name) => name.replaceAll("_", " ");

function cell(column, row) {
  const value = column.values[row];
  const written = value === null ? "" : column.format ? FORMATS[column.format](value) : value;
  const text = ["status", "verdict"].includes(column.title) ? spaced(written) : written;
  const tone = column.kind === "label" ? column.tones[value] : column.tone;
  const made = element("td", `${column.kind} ${tone}`);
  if (text) made.append(column.links.length ? link(column.links[row], text) : text);
  made.dataset.title = column.title;
  return made;
}

// Ties keep the order in which the rows came, and a missing figure goes last in either direction.
function sorted(rows, column, direction) {
  let keys = column.values;
  if (column.kind !== "number") {
    const order = column.kind === "label" ? Object.keys(column.tones) : [...new Set(keys)].sort(collator.compare);
    const ranks = new Map(order.map((text, rank) => [text, rank]));
    keys = keys.map((text) => (text ? ranks.get(text) : null));
  }
  return [...rows].sort((a, b) => (keys[a] === null) - (keys[b] === null) || direction * (keys[a] - keys[b]));
}

// Its state is a URLSearchParams with `sort`, `view` and `page`, and `onChange(key, value)` is told what a click asks for.
// A sort is a column's title, after a minus if it descends.
class PagedTable {
  constructor(root, data, makeCell, onChange) {
    Object.assign(this, { data, makeCell, find: (selector) => root.querySelector(selector), matching: [], sort: "", page: 1 });
    this.all = data.columns[0].values.map((_, row) => row);
    this.headers = data.columns.map(({ title, kind }) => {
      const header = Object.assign(element("th", kind, element("button", "", title)), { scope: "col" });
      // Ascending, descending, then back to the page's own order.
      header.addEventListener("click", () => onChange("sort", this.sort === title ? `-${title}` : this.sort === `-${title}` ? "" : title));
      return header;
    });
    this.find("thead tr").append(...this.headers);
    this.find(".previous").addEventListener("click", () => onChange("page", this.page - 1));
    this.find(".next").addEventListener("click", () => onChange("page", this.page + 1));
    this.views = [...new Set(data.columns.map((column) => column.view).filter(Boolean))];
    const menu = this.find(".view");
    for (const view of this.views) menu.add(new Option(`Show ${view}`, view));
    menu.hidden = this.views.length < 2;
    menu.addEventListener("input", () => onChange("view", menu.value));
  }

  show(rows, state) {
    const { data: { columns, page_size: size }, find } = this;
    const view = (find(".view").value = this.views.find((name) => name === state.get("view")) ?? this.views[0]);
    const page = Math.max(1, Math.min(parseInt(state.get("page")) || 1, Math.ceil(rows.length / size)));
    Object.assign(this, { matching: rows, sort: state.get("sort") ?? "", page });
    const inView = columns.filter((column) => !column.view || column.view === view);
    columns.forEach((column, at) => {
      const order = this.sort === column.title ? "ascending" : this.sort === `-${column.title}` ? "descending" : null;
      Object.assign(this.headers[at], { ariaSort: order, hidden: !inView.includes(column) });
      if (order) this.matching = sorted(rows, column, order === "ascending" ? 1 : -1);
    });
    const first = (page - 1) * size;
    const shown = this.matching.slice(first, first + size);
    find("tbody").replaceChildren(...shown.map((row) => element("tr", "", ...inView.map((column) => this.makeCell(column, row)))));
    const [low, high, count] = [first + 1, first + shown.length, rows.length].map(whole);
    find("output").textContent = shown.length ? `${low}\u2013${high} of ${count}` : "No match";
    find(".previous").disabled = page === 1;
    find(".next").disabled = first + shown.length >= rows.length;
  }
}

// Any change but that of the view starts again from the first page.
function setState(state, key, value) {
  if (key !== "view") state.delete("page");
  if (value) state.set(key, value);
  else state.delete(key);
  return state;
}

// A table of operators, models or runs. A search for a whole name finds only that, and any other finds parts of texts.
function mountPlainTable(root) {
  const data = readData(root);
  const box = root.querySelector("input");
  const texts = data.columns.filter((column) => column.kind !== "number");
  const state = new URLSearchParams();
  const table = new PagedTable(root, data, cell, change);

  function change(key, value) {
    const words = shortOperator(box.value.trim().toLowerCase());
    const exact = table.all.filter((row) => data.columns[0].values[row].toLowerCase() === words);
    const holds = (row, word) => texts.some((column) => fold(column.values[row]).includes(fold(word)));
    const rows = exact.length ? exact : table.all.filter((row) => words.split(/\s+/).every((word) => holds(row, word)));
    table.show(rows, setState(state, key, value));
  }

  box.addEventListener("input", () => change("page", 1));
  root.classList.toggle("short", table.all.length <= data.page_size);
  change("page", 1);
}
