// Draws the report's plots. A plot is drawn only when it is on the screen, so a page of many runs stays quick.
"use strict";

const COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf", "#a8a915", "#555555"];
const DASHES = ["solid", "dash", "dashdot", "longdash"];
const SYMBOLS = {
  spike: "triangle-up", rollback: "triangle-left", skip: "x", plateau: "square",
  resume: "triangle-right", stop: "octagon", grow: "star", damaged: "bowtie",
};
const TIME_UNITS = [["days", 86400], ["hours", 3600], ["minutes", 60], ["seconds", 1]];
const CONFIG = { displaylogo: false, showSendToCloud: false, responsive: true };

const data = JSON.parse(document.getElementById("data").textContent);
const controls = document.getElementById("controls");
const boxes = [...controls.querySelectorAll("input")];

const colour = number => COLOURS[number % COLOURS.length];
const dash = number => DASHES[Math.floor(number / COLOURS.length) % DASHES.length];
// Plotly reads markup in labels, and text from a run must stay text.
const plain = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const isChosen = line => boxes.some(box => box.checked && Number(box.value) === line.group);

/** The chosen groups' lines, with their seeds either joined or apart. */
function chosen(lines) {
  const hidden = controls.elements.seeds?.value === "seed" ? "mean" : "seed";
  return lines.filter(line => isChosen(line) && line.role !== hidden);
}

function interpolate(x, xs, ys) {
  let low = 0, high = xs.length - 1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (xs[middle] <= x) low = middle; else high = middle;
  }
  if (ys[low] === null || ys[high] === null) return null;
  const share = high === low ? 0 : Math.min(1, Math.max(0, (x - xs[low]) / (xs[high] - xs[low])));
  return ys[low] + share * (ys[high] - ys[low]);
}

/** The traces of one line: its values and, for a mean, a band or bars from the lowest seed to the highest. */
function traces(line, x, [y, low, high], hasMarkers) {
  const shade = colour(line.group), isLost = line.role === "lost";
  const trace = {
    x, y, name: plain(line.name), mode: hasMarkers ? "lines+markers" : "lines", meta: line.role,
    line: { color: shade, width: isLost || line.role === "seed" ? 1.1 : 1.6, dash: isLost ? "dot" : dash(line.group) },
    marker: { size: 5, symbol: isLost ? "x" : "circle" },
  };
  if (!low) return [trace];
  if (x.length === 1) return [{ ...trace, error_y: bars(y, low, high) }];
  const band = {
    x: [...x, ...[...x].reverse()], y: [...low, ...[...high].reverse()], meta: "band",
    mode: "none", fill: "toself", fillcolor: shade + "30", hoverinfo: "skip",
  };
  return [band, trace];
}

function bars(y, low, high) {
  return { array: y.map((each, n) => high[n] - each), arrayminus: y.map((each, n) => each - low[n]), thickness: 1.2 };
}

/** A y-axis that fits the traces from their `start` on. Lost runs count only on request, or if they are alone. */
function fitted(all, { isLog = false, fromZero = false } = {}) {
  const sound = all.filter(trace => trace.meta !== "lost" || controls.elements.lost.value === "fit");
  let low = fromZero ? 0 : Infinity, high = -Infinity;
  for (const trace of sound.length ? sound : all) {
    const first = trace.start ?? -Infinity;
    trace.y.forEach((y, n) => {
      if (y === null || trace.x[n] === null || trace.x[n] < first || (isLog && y <= 0)) return;
      low = Math.min(low, y - (trace.error_y?.arrayminus[n] ?? 0));
      high = Math.max(high, y + (trace.error_y?.array[n] ?? 0));
    });
  }
  if (high < low) return { type: isLog ? "log" : "linear" };
  if (isLog && high > 5 * low) {
    const margin = 0.05 * Math.log10(high / low), ticks = high > 1000 * low ? {} : { dtick: "D2" };
    return { type: "log", range: [Math.log10(low) - margin, Math.log10(high) + margin], tickformat: ".3~g", ...ticks };
  }
  const margin = Math.max(0.06 * (high - low), 0.002 * Math.abs(high)) || 1;
  return { type: "linear", range: [fromZero && !low ? 0 : low - margin, high + margin] };
}

function curve({ key }) {
  const { axis: { value: axis }, window: { value: window }, skip: { value: skip } } = controls.elements;
  const shown = chosen(data.lines), lines = shown.filter(line => line.curves[key]);
  const end = Math.max(0, ...shown.map(line => line.axes[axis].at(-1) ?? 0));
  const [unit, length] = axis !== "seconds" ? [, 1] : TIME_UNITS.find(([, each]) => end >= 3 * each || each === 1);
  const place = (line, steps) => steps.map(step => {
    const x = axis === "step" ? step : interpolate(step, line.axes.step, line.axes[axis]);
    return x === null ? null : x / length;
  });
  const valuesOf = ({ values }) => values[Math.max(...Object.keys(values).filter(each => each <= Number(window)))];
  const skipped = /^(valid_)?loss($|\/)/.test(key) ? Number(skip) : 0;
  const drawn = lines.flatMap(line => {
    const { steps } = line.curves[key], isSparse = steps.length <= 40 && 2 * steps.length <= line.axes.step.at(-1);
    const first = line.axes.step[0], [start] = place(line, [first + skipped * (steps.at(-1) - first)]);
    const parts = traces(line, place(line, steps), valuesOf(line.curves[key]), isSparse || steps.length === 1);
    return parts.map(trace => ({ ...trace, start }));
  });

  const marks = [], phases = new Map();
  for (const line of data.lines.filter(line => isChosen(line) && line.events && line.curves[key])) {
    for (const [step, number] of line.phases) phases.set(place(line, [step])[0], [number, colour(line.group)]);
    for (const [kind, steps] of key === "loss" ? Object.entries(line.events) : []) {
      marks.push({
        x: place(line, steps), mode: "markers", meta: "event", name: kind, legendgroup: kind, hoverinfo: "text",
        y: steps.map(step => interpolate(step, line.curves.loss.steps, valuesOf(line.curves.loss)[0])),
        marker: { symbol: SYMBOLS[kind], color: colour(line.group), size: 9, line: { width: 1, color: "white" } },
        hovertext: steps.map(step => `${plain(line.name)}: ${kind} at step ${step.toLocaleString("en")}`),
      });
    }
  }
  phases.delete(null);
  const kinds = [...new Set(marks.map(mark => mark.name))].map(kind => ({
    x: [null], y: [null], mode: "markers", name: kind, legendgroup: kind, showlegend: true,
    marker: { symbol: SYMBOLS[kind], color: "grey", size: 9 },
  }));

  const fromZero = ["lr", "tokens_per_second", "mfu", "peak_memory"].includes(key);
  const title = unit ? `${unit} of training` : controls.elements.axis.selectedOptions[0].text;
  return [[...drawn, ...marks, ...kinds], {
    xaxis: { title: { text: title }, rangemode: "tozero", exponentformat: axis === "flops" ? "e" : "SI" },
    yaxis: { ...fitted(drawn, { isLog: key === "grad_norm", fromZero }), exponentformat: key === "lr" ? "e" : "SI" },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, bgcolor: "#ffffffc0" },
    shapes: [...phases].map(([x, [text, shade]]) => ({
      type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line: { color: shade, width: 1, dash: "dot" },
      label: { text: plain(text), textposition: "end", textangle: 0, xanchor: "left", yanchor: "top" },
    })),
  }];
}

function depth({ lines }) {
  const drawn = lines.flatMap(({ name, points }, number) => {
    const column = n => points.map(point => point[n]), [x, y] = [column(0), column(1)];
    const style = { name: plain(name), legendgroup: String(number), line: { color: colour(number), dash: dash(number) } };
    // Of two shapes with one depth, the line goes through the better, which comes first.
    const best = points.filter((point, n) => x.indexOf(point[0]) === n);
    return [
      { ...style, x: best.map(point => point[0]), y: best.map(point => point[1]), mode: "lines", hoverinfo: "skip" },
      {
        ...style, x, y, mode: "markers", marker: { size: 8, color: colour(number) }, showlegend: lines.length > 1,
        error_y: bars(y, column(2), column(3)), hovertext: column(4).map(plain), hoverinfo: "y+text", meta: "shapes",
      },
    ];
  });
  const tickvals = [...new Set(drawn.flatMap(trace => trace.x))];
  return [drawn, { xaxis: { title: { text: "layers" }, type: "log", tickvals }, yaxis: { hoverformat: ".4f" } }];
}

function family({ names, lines }) {
  const x = names.map((_, n) => n);
  const drawn = lines.filter(isChosen).map(line => {
    const [y, low, high] = [0, 1, 2].map(n => line.values.map(each => each && each[n]));
    return { ...traces(line, x, [y], true)[0], error_y: bars(y, low, high) };
  });
  return [drawn, { xaxis: { tickvals: x, ticktext: names.map(plain), zeroline: false } }];
}

function profile({ stack, signal }) {
  const lines = chosen(data.profiles).filter(line => line.stack === stack);
  // Models of different depths are laid over each other by the share of the stack that a layer completes.
  const isRelative = new Set(lines.map(line => line.signals[signal][0].length)).size > 1;
  const drawn = lines.flatMap(line => {
    const values = line.signals[signal], count = values[0].length;
    const x = values[0].map((_, layer) => isRelative ? (layer + 1) / count : layer);
    const hovertext = x.map((_, layer) => `layer ${layer} at step ${line.step.toLocaleString("en")}`);
    return traces(line, x, values, count <= 32).map(trace => ({ hovertext, ...trace }));
  });
  const xaxis = isRelative ? { title: { text: "position in the stack" }, tickformat: ".0%" } : layerAxis(drawn[0]?.x.length);
  return [drawn, { xaxis, yaxis: { exponentformat: "e", ...fitted(drawn, { isLog: true }) } }];
}

const layerAxis = count => ({ title: { text: "layer" }, zeroline: false, ...(count <= 8 && { dtick: 1 }) });

function heat({ signal, steps, rows }) {
  const [zmin, zmax] = data.scales[signal];
  const map = {
    type: "heatmap", x: steps, z: rows, zmin, zmax, colorscale: "Viridis", colorbar: { thickness: 9, xpad: 3 },
    hovertemplate: "step %{x}, layer %{y}: %{z:.2f}<extra></extra>",
  };
  return [[map], { xaxis: { title: { text: "step" } }, yaxis: layerAxis(rows.length), margin: { l: 40, r: 5, t: 8, b: 36 } }];
}

function loads({ layers, rows }) {
  // An even load is white. A dead expert is dark blue, and one with twice the mean or more is dark red.
  const map = {
    type: "heatmap", x: layers, z: rows, transpose: true, zmin: 0, zmax: 2, colorbar: { thickness: 9, xpad: 3 },
    colorscale: [[0, "#053061"], [0.25, "#6bacd1"], [0.5, "#f7f7f7"], [0.75, "#e58368"], [1, "#67001f"]],
    hovertemplate: "layer %{x}, expert %{y}: %{z:.2f}<extra></extra>",
  };
  const yaxis = { ...layerAxis(rows[0].length), title: { text: "expert" } };
  return [[map], { xaxis: layerAxis(layers.at(-1) + 1), yaxis }];
}

function use({ figure, stacks }) {
  // The first and last layers dwarf the others, so the scale is logarithmic. A ring marks a negative.
  const drawn = Object.entries(stacks).map(([stack, { [figure]: values }], number) => ({
    y: values.map(each => each === null ? null : Math.abs(each)), customdata: values, mode: "markers",
    name: plain(stack), showlegend: true, hovertemplate: "layer %{x}: %{customdata:+.3g}",
    marker: {
      color: colour(number), size: values.length <= 200 ? 7 : 4,
      symbol: values.map(each => each < 0 ? "circle-open" : "circle"),
    },
  }));
  return [drawn, { xaxis: layerAxis(drawn[0]?.y.length), yaxis: { type: "log", exponentformat: "e" } }];
}

const KINDS = { curve, depth, family, profile, heat, loads, use };
const CONTROLLED = ["curve", "family", "profile"];
const figures = [...document.querySelectorAll("figure")], onScreen = new Set();

/** Draws a figure unless it is up to date, which its `data-drawn` attribute says. */
function draw(figure) {
  if ("drawn" in figure.dataset) return;
  const [drawn, layout] = KINDS[figure.dataset.kind](JSON.parse(figure.querySelector("script").textContent));
  const axis = own => ({ gridcolor: "#e8e8e8", zerolinecolor: "#ccc", automargin: true, ...own });
  Plotly.react(figure.querySelector("div"), drawn.map(trace => ({ showlegend: false, ...trace })), {
    margin: { l: 55, r: 10, t: 12, b: 40 }, hovermode: "closest", hoverlabel: { namelength: -1 }, showlegend: true,
    font: { family: "system-ui, sans-serif" }, ...layout, xaxis: axis(layout.xaxis), yaxis: axis(layout.yaxis),
  }, CONFIG);
  figure.dataset.drawn = "";
}

function redraw() {
  for (const figure of figures) if (CONTROLLED.includes(figure.dataset.kind)) delete figure.dataset.drawn;
  onScreen.forEach(draw);
}

for (const swatch of document.querySelectorAll("[data-swatch]")) {
  const number = Number(swatch.dataset.swatch);
  swatch.style.borderTop = `3px ${dash(number) === "solid" ? "solid" : "dashed"} ${colour(number)}`;
}
controls.addEventListener("change", redraw);
for (const button of controls.querySelectorAll("button")) {
  button.addEventListener("click", () => {
    boxes.forEach(box => box.checked = button.name === "all");
    redraw();
  });
}
for (const link of document.querySelectorAll("a[href^='#run-']")) {
  link.addEventListener("click", () => document.querySelector(link.hash).open = true);
}
addEventListener("beforeprint", () => figures.filter(figure => !figure.closest("details:not([open])")).forEach(draw));

const observer = new IntersectionObserver(entries => {
  for (const { target, isIntersecting } of entries) isIntersecting ? onScreen.add(target) : onScreen.delete(target);
  onScreen.forEach(draw);
}, { rootMargin: "200px" });
figures.forEach(figure => observer.observe(figure));
