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

// A sort is a column's title, after a minus if it descends. `onSort` is told of the one that a click asks for.
class PagedTable {
  constructor(root, data, makeRow, onSort) {
    Object.assign(this, { root, data, makeRow, matching: [], first: 0, sort: "" });
    this.all = data.columns[0].values.map((_, row) => row);
    this.headers = data.columns.map(({ title, kind }) => {
      const header = Object.assign(element("th", kind, element("button", "", title)), { scope: "col" });
      // Ascending, descending, then back to the page's own order.
      header.addEventListener("click", () => onSort(this.sort === title ? `-${title}` : this.sort === `-${title}` ? "" : title));
      return header;
    });
    root.querySelector("thead tr").append(...this.headers);
    root.querySelector(".previous").addEventListener("click", () => this.turnTo(this.first - data.page_size));
    root.querySelector(".next").addEventListener("click", () => this.turnTo(this.first + data.page_size));
  }

  show(rows, sort) {
    Object.assign(this, { matching: rows, sort });
    this.data.columns.forEach((column, at) => {
      const order = sort === column.title ? "ascending" : sort === `-${column.title}` ? "descending" : null;
      this.headers[at].ariaSort = order;
      if (order) this.matching = sorted(rows, column, order === "ascending" ? 1 : -1);
    });
    this.turnTo(0);
  }

  turnTo(first) {
    this.first = first;
    const find = (selector) => this.root.querySelector(selector);
    const page = this.matching.slice(first, first + this.data.page_size);
    find("tbody").replaceChildren(...page.map(this.makeRow));
    const [low, high, count] = [first + 1, first + page.length, this.matching.length].map(whole);
    find("output").textContent = page.length ? `${low}\u2013${high} of ${count}` : "No match";
    find(".previous").disabled = first === 0;
    find(".next").disabled = first + page.length >= this.matching.length;
  }
}

// A table of operators, models or runs. A search for a whole name finds only that, and any other finds parts of texts.
function mountPlainTable(root) {
  const data = readData(root);
  const box = root.querySelector("input");
  const texts = data.columns.filter((column) => column.kind !== "number");
  const table = new PagedTable(root, data, (row) => element("tr", "", ...data.columns.map((one) => cell(one, row))), show);

  function show(sort) {
    const words = shortOperator(box.value.trim().toLowerCase());
    const exact = table.all.filter((row) => data.columns[0].values[row].toLowerCase() === words);
    const holds = (row, word) => texts.some((column) => column.values[row].toLowerCase().includes(word));
    table.show(exact.length ? exact : table.all.filter((row) => words.split(/\s+/).every((word) => holds(row, word))), sort);
  }

  box.addEventListener("input", () => show(table.sort));
  root.querySelector(".tools").hidden = table.all.length <= data.page_size;
  show("");
}
