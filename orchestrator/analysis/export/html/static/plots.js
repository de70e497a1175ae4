// Draws the plots that plot.py describes with BokehJS, and names the mark under the pointer.

const REACH = 10; // How many pixels from a mark the pointer may be.
const drawnAreas = new Set();

// A canvas cannot read the style sheet's variables, so they are resolved on an element.
function colourOf(name) {
  const probe = document.body.appendChild(element("span"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

// Round numbers, whether the axis spans a few percent or many decades.
function roundTicks(low, high, log, most) {
  if (log && high > 3 * low) {
    const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
    const powers = Array.from({ length: last - first + 1 }, (_, step) => first + step);
    const choices = [[1, [1, 1.5, 2, 3, 5, 7]], [1, [1, 2, 5]], [1, [1]], [2, [1]], [3, [1]], [6, [1]]].map(([every, digits]) =>
      powers.filter((power) => power % every === 0).flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`))).filter((tick) => tick >= low && tick <= high));
    return choices.find((ticks) => ticks.length <= most) ?? [];
  }
  const decade = 10 ** Math.floor(Math.log10((high - low) / most));
  const step = [1, 2, 5, 10].map((digit) => digit * decade).find((size) => (high - low) / size <= most);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, at) => Number(((first + at) * step).toPrecision(12)));
}

function extent(axis, values) {
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (Object.keys(axis.names).length) return [Math.round(low) - 0.5, Math.round(high) + 0.5];
  const margin = axis.log ? Math.max((high / low) ** 0.05, 1.02) : (high - low) * 0.04 || 1;
  return axis.log ? [low / margin, high * margin] : [low && low - margin, high + margin];
}

function styleAxis(figure, side, axis, pixels) {
  const [model, grid, range] = [figure[`${side}axes`][0], figure[`${side}grids`][0], figure[`${side}_range`]];
  const named = Object.keys(axis.names).map(Number);
  const half = innerWidth < 500 && side === "y" ? 9 : 13;
  const shortened = (name) => (name.length > 2 * half ? `${name.slice(0, half)}…${name.slice(1 - half)}` : name);
  const ticker = new Bokeh.FixedTicker();
  const [muted, font] = [colourOf("muted"), getComputedStyle(document.body).fontFamily];
  model.setv({
    ticker,
    axis_label: axis.label ? new Bokeh.PlainText({ text: axis.label }) : null,
    ...{ axis_label_text_color: muted, axis_label_text_font: font, axis_label_text_font_size: "12px", axis_label_text_font_style: "normal" },
    ...{ major_label_text_color: muted, major_label_text_font: font, major_label_text_font_size: "12px" },
    ...{ axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null, major_tick_out: 0, minor_tick_out: 0 },
  });
  grid.setv({ ticker, grid_line_color: named.length ? null : colourOf("rule") });

  function placeTicks() {
    const most = Math.max(4, Math.round(pixels / (side === "x" ? 70 : 36)));
    const given = named.length ? named : axis.ticks?.length <= most ? axis.ticks : [];
    const ticks = given.length ? given : roundTicks(range.start, range.end, axis.log, most);
    const write = (tick) => (named.length ? shortened(axis.names[tick]) : TICK_FORMATS[axis.format](tick));
    // PlainText, since Bokeh would take a name between dollar signs for TeX.
    model.major_label_overrides = new Map(ticks.map((tick) => [tick, new Bokeh.PlainText({ text: write(tick) })]));
    ticker.ticks = ticks;
  }
  range.change.connect(placeTicks);
  placeTicks();
}

function addMarks(figure, marks, count) {
  const { kind, x, y, ends } = marks;
  const color = colourOf(marks.colour);
  // The more dots a plot has, the finer each.
  const [size, alpha] = count < 300 ? [7, 0.8] : count < 3000 ? [4.5, 0.55] : [3.2, 0.4];
  if (kind === "dots") figure.scatter({ x, y, size, fill_color: color, fill_alpha: alpha, line_color: null });
  if (kind === "rings") figure.scatter({ x, y, size, fill_color: null, line_color: color, line_width: 1.5 });
  if (kind === "line" || kind === "guide") figure.line({ x, y, line_color: color, line_width: 1.5 });
  if (kind === "line") figure.scatter({ x, y, size: 6, fill_color: color, line_color: null });
  if (kind === "ticks") figure.segment({ x0: x, x1: x, y0: y.map((at) => at - 0.38), y1: y.map((at) => at + 0.38), line_color: color, line_width: 2.5 });
  // Most bars are narrower than a pixel, and their outline keeps them from washing out.
  if (kind === "bars") figure.hbar({ left: x, right: ends, y, height: marks.thickness, fill_color: color, line_color: color, line_width: 0.3 });
}

function makeFigure(plot, allMarks, area) {
  const values = (side) => [...plot[side].includes, ...allMarks.flatMap((marks) => (side === "x" ? marks.x.concat(marks.ends ?? []) : marks.y))];
  const yRange = extent(plot.y, values("y"));
  const figure = Bokeh.Plotting.figure({
    x_range: extent(plot.x, values("x")),
    y_range: Object.keys(plot.y.names).length ? yRange.reverse() : yRange,
    x_axis_type: plot.x.log ? "log" : "linear",
    y_axis_type: plot.y.log ? "log" : "linear",
    // On a touch screen, a drag has to scroll the page.
    tools: matchMedia("(pointer: coarse)").matches ? "" : "box_zoom,reset",
    ...{ sizing_mode: "stretch_width", height: area.clientHeight, toolbar_location: "right" },
    ...{ background_fill_color: null, border_fill_color: null, outline_line_color: null },
  });
  figure.toolbar.setv({ logo: null, autohide: true });
  styleAxis(figure, "x", plot.x, area.clientWidth - (Object.keys(plot.y.names).length ? 170 : 70));
  styleAxis(figure, "y", plot.y, area.clientHeight - 50);
  for (const [dimension, rules] of [["height", plot.x_rules], ["width", plot.y_rules]]) {
    for (const location of rules) figure.add_layout(new Bokeh.Span({ dimension, location, line_color: colourOf("muted") }));
  }
  for (const marks of allMarks) addMarks(figure, marks, Math.max(...allMarks.map((one) => one.x.length)));
  return figure;
}

// One plot's place on the page. `cases` names and opens a row of the table of cases.
class PlotArea {
  constructor(area, cases) {
    Object.assign(this, { area, cases, view: null, drawing: Promise.resolve() });
    area.plotArea = this;
    area.addEventListener("pointermove", (event) => this.point(event));
    area.addEventListener("pointerleave", hideTooltip);
    area.addEventListener("pointerdown", (event) => (this.pressed = event), true);
    area.addEventListener("click", (event) => this.click(event));
  }

  draw(plot = this.plot, marks = this.marks) {
    Object.assign(this, { plot, marks });
    drawnAreas.add(this);
    this.drawing = this.drawing.then(async () => {
      this.area.classList.remove("drawn");
      this.view?.remove();
      this.view = await Bokeh.Plotting.show(makeFigure(plot, marks, this.area), this.area);
      await this.view.ready;
      this.area.classList.add("drawn");
    });
  }

  // Hovering and clicking share this, so that among overlapping dots the one that is named is the one that opens.
  nearest(event) {
    const corner = this.area.getBoundingClientRect();
    const [left, top] = [event.clientX - corner.left, event.clientY - corner.top];
    if (!this.view?.frame.bbox.contains(left, top)) return null;
    const { x_scale: xScale, y_scale: yScale } = this.view.frame;
    const halfLane = Math.abs(yScale.compute(0.5) - yScale.compute(0));
    let best = { distance: REACH };
    for (const marks of this.marks.filter((one) => one.cases.length || one.labels.length)) {
      const [xs, ys] = [xScale.v_compute(marks.x), yScale.v_compute(marks.y)];
      const [ends, thickness] = marks.kind === "bars" ? [xScale.v_compute(marks.ends), halfLane * marks.thickness] : [xs, 0];
      xs.forEach((x, at) => {
        const off = Math.hypot(Math.max(x - left, left - ends[at], 0), Math.max(Math.abs(ys[at] - top) - thickness, 0));
        // A case wins over a mean that lies on it.
        const distance = off + (marks.cases.length ? 0 : 2);
        if (distance <= best.distance) best = { distance, marks, at };
      });
    }
    return best.marks ? best : null;
  }

  point(event) {
    const found = event.buttons ? null : this.nearest(event);
    this.area.classList.toggle("pointing", Boolean(found?.marks.cases.length));
    if (!found) return hideTooltip();
    const { marks, at } = found;
    const [name, args] = marks.cases.length ? this.cases.name(marks.cases[at]) : [marks.labels[at], ""];
    const figures = ["x", "y"].filter((side) => !Object.keys(this.plot[side].names).length).map((side) => {
      const { label, format } = this.plot[side];
      return `${label ? `${label}: ` : ""}${FORMATS[format](marks[side][at])}`;
    });
    const series = this.marks.filter((one) => !["ticks", "guide"].includes(one.kind)).length > 1 && marks.name !== name ? [marks.name] : [];
    showTooltip(event, element("b", "", name), " ", element("code", "", args), element("div", "", [...series, ...figures].join(" · ")));
  }

  click(event) {
    // A click's own place is rounded to whole pixels, where another dot may be nearer.
    const pressed = this.pressed ?? event;
    const dragged = Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY) > 4;
    const found = dragged ? null : this.nearest(pressed);
    if (!found?.marks.cases.length) return;
    hideTooltip();
    this.cases.open(found.marks.cases[found.at]);
  }
}

function hideTooltip() {
  document.querySelector(".tooltip")?.remove();
}

function showTooltip({ clientX, clientY }, ...children) {
  hideTooltip();
  const tooltip = document.body.appendChild(element("div", "tooltip", ...children));
  const below = clientY + 14 + tooltip.offsetHeight < innerHeight;
  tooltip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${below ? clientY + 14 : clientY - 14 - tooltip.offsetHeight}px`;
}

function redrawPlots() {
  for (const one of drawnAreas) {
    if (one.area.isConnected) one.draw();
    else drawnAreas.delete(one);
  }
}

// A plot is drawn only once it nears the window, so that a large page opens at once.
function mountPlot(figure, cases) {
  const menu = figure.querySelector("select");
  const watcher = new IntersectionObserver(async (entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    watcher.disconnect();
    const plot = await unpackData(figure);
    const area = new PlotArea(figure.querySelector(".plot"), cases);
    const draw = () => area.draw(plot, menu ? plot.views[menu.value] : Object.values(plot.views)[0]);
    menu?.addEventListener("input", draw);
    draw();
  }, { rootMargin: "100px" });
  watcher.observe(figure);
}
