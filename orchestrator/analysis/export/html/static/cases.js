// The table of cases that case_table.py describes. What it shows follows from the URL alone, as in #cases?op=mm.

function caseCell(data, row, open) {
  const brief = data.args[row].length <= 80 ? "brief" : ""; // Such as a problem's axes, which are never cut short.
  const summary = element("summary", brief, element("b", "", data.columns[1].values[row]), " ", element("code", "", data.args[row]));
  const details = element("details", "", summary);
  details.addEventListener("toggle", () => open(details));
  const note = data.notes[row] ? [element("p", "note", data.notes[row])] : [];
  const flags = namesOf(data, "flag", row).map((flag) => element("p", "flag", flag, element("span", "", `: ${data.flag_meanings[flag]}`)));
  return element("td", "case", details, ...note, ...flags);
}

function describeCase(data, row) {
  const models = namesOf(data, "model", row).flatMap((model) => [", ", link(casesLink({ model }), model)]).slice(1);
  const id = element("p", "", "Case ", link(casesLink({ case: data.ids[row] }), data.ids[row]));
  return models.length ? [id, element("p", "", "Models: ", ...models)] : [id];
}

function describeDetail({ title, debug, samples, traceback, printed }) {
  const parts = title ? [element("h4", "", title)] : [];
  parts.push(element("div", "command", element("code", "", debug), element("button", "", "Copy")));
  for (const [name, text] of Object.entries({ Traceback: traceback, "What it printed": printed })) {
    if (text) parts.push(element("p", "", name), element("pre", "", text));
  }
  const sides = Object.entries(samples);
  if (!sides.length) return [...parts, element("p", "samples absent", "No samples are stored.")];
  const colours = { eager: "grey", candidate: "blue" };
  const marks = sides.map(([name, y]) => ({ kind: "line", name, colour: colours[name], x: y.map((_, at) => at + 1), y, cases: [], labels: y.map(() => name) }));
  const axis = { log: false, includes: [], names: {} };
  const plot = { x: { ...axis, label: "sample", format: "amount" }, y: { ...axis, label: "time", format: "duration", includes: [0] }, x_rules: [], y_rules: [] };
  const area = element("div", "plot");
  requestAnimationFrame(() => window.Bokeh && area.isConnected && new PlotArea(area, null).draw(plot, marks));
  return [...parts, area, ...sides.map(([name, values]) => element("p", "samples", `Samples of ${name} (${colours[name]}), µs: ${values.join(", ")}`))];
}

// A quote goes before any text that a spreadsheet would run, as in the command line's --csv.
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${(/^\s*[=+\-@]|^[\t\r]/.test(value) ? `'${value}` : value).replaceAll('"', '""')}"`;
}

function saveCsv(data, rows) {
  const [label, operator, ...numbers] = data.columns;
  const lists = [["case_id", data.ids], ["op", operator.values], ["args", data.args], [label.name, label.values], ["note", data.notes]];
  lists.push(...numbers.map((column) => [column.name, column.values]));
  const lines = [
    [...lists.map(([name]) => name), "models", "flags"],
    ...rows.map((row) => [...lists.map(([, values]) => values[row]), ...["model", "flag"].map((key) => JSON.stringify(namesOf(data, key, row)))]),
  ];
  const text = lines.map((line) => `${line.map(csvCell).join(",")}\r\n`).join("");
  const mark = /[^\0-\x7f]/.test(text) ? "\ufeff" : ""; // Without it, Excel reads UTF-8 as a local code page.
  const href = URL.createObjectURL(new Blob([mark, text], { type: "text/csv" }));
  Object.assign(element("a"), { href, download: "cases.csv" }).click();
}

function fillMenus(root, data) {
  const byName = (names) => [...new Set(names)].sort(collator.compare);
  const choices = {
    op: byName(data.columns[1].values),
    status: [...Object.keys(data.groups), ...Object.keys(data.columns[0].tones)],
    ...Object.fromEntries(["model", "dtype", "flag"].map((key) => [key, byName(data.facets[key].names)])),
  };
  for (const menu of root.querySelectorAll("select")) {
    for (const name of choices[menu.name]) menu.add(new Option(name, name));
    menu.hidden = !choices[menu.name].length;
  }
}

function showInControl(control, value) {
  // A link may name what this run lacks. The menu must still show why nothing matches.
  if (control.options && ![...control.options].some((option) => option.value === value)) control.add(new Option(value, value));
  if (control.value !== value) control.value = value;
  if (value) control.hidden = false;
  control.classList.toggle("set", Boolean(value));
}

function mountCases(root) {
  const data = readData(root);
  const filters = makeFilters(data);
  const controls = [...root.querySelectorAll(".filters [name]")];
  const inUrl = () => new URLSearchParams(location.hash.startsWith("#cases?") ? location.hash.slice("#cases?".length) : "");
  let details = null;
  let typingIn = null;

  async function openCase(row, toggle) {
    const line = toggle.closest("tr");
    if (line.nextElementSibling?.className === "opened") line.nextElementSibling.remove();
    if (!toggle.open) return;
    const panel = Object.assign(element("td", "", ...describeCase(data, row)), { colSpan: data.columns.length });
    line.after(element("tr", "opened", panel));
    details ??= unpackData(root);
    panel.append(...(await details)[row].flatMap(describeDetail));
  }

  const cells = (row) => data.columns.map((column) => (column.kind === "case" ? caseCell(data, row, (toggle) => openCase(row, toggle)) : cell(column, row)));
  const table = new PagedTable(root, data, (row) => element("tr", "", ...cells(row)), (sort) => change("sort", sort));

  function show() {
    const state = inUrl();
    const tests = Object.keys(filters).filter((key) => state.get(key)).map((key) => filters[key](state.get(key)));
    for (const control of controls) showInControl(control, state.get(control.name) ?? "");
    table.show(table.all.filter((row) => tests.every((test) => test(row))), state.get("sort") ?? "");
    root.querySelector(".clear").hidden = !tests.length;
    if (state.get("case")) root.querySelector("details")?.setAttribute("open", "");
  }

  // A run of keystrokes in one box is one step in the browser's history.
  function change(key, value, box = null) {
    const state = inUrl();
    state.delete("case");
    if (value) state.set(key, value);
    else state.delete(key);
    history[box && box === typingIn ? "replaceState" : "pushState"](null, "", casesLink(state));
    typingIn = box;
    show();
  }

  function follow() {
    typingIn = null;
    show();
    if (location.hash.startsWith("#cases?")) root.closest("section").scrollIntoView();
  }

  fillMenus(root, data);
  for (const control of controls) control.addEventListener("input", () => change(control.name, control.value, control.options ? null : control));
  root.querySelector(".save").addEventListener("click", () => saveCsv(data, table.matching));
  addEventListener("hashchange", follow);
  // A link to the filter that is already set changes no URL, and must still lead to the table.
  addEventListener("click", (event) => event.target.closest?.("a[href^='#cases?']")?.hash === location.hash && follow());
  addEventListener("pageshow", (event) => event.persisted && show());
  follow();
  return {
    name: (row) => [data.columns[1].values[row], data.args[row]],
    open(row) {
      const hash = casesLink({ case: data.ids[row] });
      if (location.hash === hash) follow();
      else location.hash = hash;
    },
  };
}
