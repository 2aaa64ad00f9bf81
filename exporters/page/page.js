"use strict";
// Okabe and Ito's colours, and the Cividis scale, stay apart for the colour-blind.
const BLUE = "#0072b2", SKY = "#56b4e9", ORANGE = "#e69f00", RED = "#d55e00", GREEN = "#009e73", GREY = "#8a939e";
const PART_COLOURS = {
  data: ORANGE, forward: SKY, backward: BLUE, recompute: GREEN, optimizer: "#cc79a7",
  checkpoint: "#f0e442", gc: RED, graph: "#6a4c93", other: GREY, unmeasured: "#555",
  generation: "#117733", forward_no_grad: "#88ccee", prefill: ORANGE, decode: BLUE, denoising: GREEN,
};
const MOST_BARS = 64;
const byId = id => document.getElementById(id);
const shown = { map: null, ring: "wait", rings: 0 };
let data;

function unpacked(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), character => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

// Plotly reads some tags in its labels, and fills in %{...}.
const plain = text => text.replace(/[&<>%]/g, character => `&#${character.charCodeAt(0)};`);
const figure = value => value === null ? "-" : value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const known = values => values.filter(value => value !== null);
const median = values => known(values).sort((a, b) => a - b)[(known(values).length - 1) >> 1] ?? null;
const nearest = (values, wanted) =>
  values.reduce((best, value, index) => Math.abs(value - wanted) < Math.abs(values[best] - wanted) ? index : best, 0);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function table(head, rows) {
  const line = (tag, cells) => element("tr", ...cells.map(cell => element(tag, String(cell))));
  return element("table", line("th", head), ...rows.map(cells => line("td", cells)));
}

async function plot(id, traces, { x, y, height = 230, ...rest }, chosen) {
  const style = getComputedStyle(document.documentElement), colour = name => style.getPropertyValue(name).trim();
  const axis = { gridcolor: colour("--line"), zerolinecolor: colour("--line"), automargin: true };
  const layout = {
    height, margin: { l: 10, r: 10, t: 26, b: 10 }, paper_bgcolor: colour("--paper"), plot_bgcolor: colour("--paper"),
    font: { color: colour("--ink"), family: "system-ui, sans-serif" }, hovermode: "closest", hoverlabel: { namelength: 0 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ...axis, ...x }, yaxis: { ...axis, ...y }, ...rest,
  };
  const drawn = await Plotly.react(id, traces, layout, { responsive: true, displayModeBar: false });
  drawn.removeAllListeners("plotly_click");
  drawn.on("plotly_click", event => choose(...chosen(event.points[0])));
}

const titled = (text, more) => ({ title: { text, standoff: 6 }, ...more });
const labelled = (text, more) => titled(text, { type: "category", nticks: 16, showgrid: false, ...more });
const whole = (text, values) => titled(text, { tickformat: "d", ...(values.length < 8 ? { dtick: 1 } : {}) });
const hide = id => { byId(id).closest("section").hidden = true; };

function overRanks(numbers, values, name, unit) {
  return [
    { x: numbers, y: values.median, name: "median rank", mode: "lines", line: { color: GREY, dash: "dot" },
      hovertemplate: `iteration %{x}<br>median rank: %{y} ${unit}` },
    { x: numbers, y: values.most, customdata: values.rank, name, mode: numbers.length > 150 ? "lines" : "lines+markers",
      line: { color: BLUE }, marker: { size: 5 }, hovertemplate: `iteration %{x}<br>rank %{customdata}: %{y} ${unit}` },
  ];
}

function drawTime() {
  const time = data.points.time, spikes = values => values.filter((_, index) => data.spikes[index]);
  const thinned = data.numbers.length < data.iterations ? " Each point is the longest of its neighbours." : "";
  byId("time-about").textContent = `${data.iterations.toLocaleString("en")} iterations of ${data.phase}, after warm-up.${thinned}`;
  const marks = {
    x: spikes(data.numbers), y: spikes(time.most), customdata: spikes(time.rank), name: "spike", mode: "markers",
    marker: { color: RED, symbol: "diamond", size: 11 }, hovertemplate: "spike in iteration %{x}<br>rank %{customdata}: %{y} ms",
  };
  const layout = { x: whole("iteration", data.numbers), y: titled("ms", { rangemode: "tozero" }) };
  return plot("time", [...overRanks(data.numbers, time, "slowest rank", "ms"), marks], layout, point => [undefined, point.x]);
}

// One long iteration must not wash out a rank that is always a little slow, nor noise look like a fault.
function colourRange(rows, byUsual) {
  const values = known(byUsual ? rows.map(median) : rows.flat()), middle = median(values) ?? 0;
  const zmin = values.reduce((least, ms) => Math.min(least, ms), 0.85 * middle);
  return { zmin, zmax: values.reduce((most, ms) => Math.max(most, ms), Math.max(1.15 * middle, 0.02 * median(data.points.time.most))) };
}

function choices(id, pairs, draw) {
  byId(`${id}-choice`).replaceChildren(...pairs.map(([value, label]) => {
    const button = element("button", label);
    button.setAttribute("aria-pressed", value === shown[id]);
    button.onclick = () => { shown[id] = value; draw(); };
    return button;
  }));
}

function drawMap(id, maps, across, nameOf) {
  choices(id, Object.keys(maps).map(name => [name, name]), id === "map" ? drawRanks : drawRing);
  const map = maps[shown[id]];
  const place = (row, column) => map.rank ? [map.rank[row][column], map.column[row][column]] : [map.rows[row], map.columns[column]];
  const text = map.ms.map((cells, row) => cells.map((ms, column) => {
    const [rank, at] = place(row, column);
    return `rank ${rank}, ${across} ${nameOf(at)}<br>${shown[id]}: ${ms === null ? "not measured" : `${ms} ms`}`;
  }));
  const gap = map.rows.length <= 32 && map.columns.length <= 64 ? 1 : 0;
  const trace = {
    type: "heatmap", z: map.ms, x: map.columns.map(nameOf), y: map.rows, text, hoverinfo: "text", colorscale: "Cividis",
    ...colourRange(map.ms, id === "map"), zauto: false,
    xgap: gap, ygap: gap, colorbar: { title: { text: "ms" }, thickness: 12, outlinewidth: 0 },
  };
  const layout = {
    height: 90 + Math.min(4 * 128, Math.max(90, 24 * map.rows.length)),
    x: labelled(across), y: labelled("rank", { autorange: "reversed" }),
  };
  return plot(id, [trace], layout, point => place(...point.pointNumber).slice(0, id === "map" ? 2 : 1));
}

function drawRanks() {
  const detailed = ["work", "waiting"].includes(shown.map);
  byId("map-about").textContent = [
    detailed ? "For iterations that have detail. A straggler works longest and waits least." : "For all iterations, waiting included.",
    "Values past the scale get its last colour.",
    data.maps[shown.map].rank ? "A cell covers several ranks or iterations, and shows the most unusual." : "",
  ].join(" ");
  return drawMap("map", data.maps, "iteration", String);
}

function drawRing() {
  const ring = data.rings[shown.rings];
  choices("rings", data.rings.map((each, index) => [index, each.about]), drawRing);
  return ring ? drawMap("ring", ring.maps, "step", step => plain(ring.steps[step])) : hide("ring");
}

// Ranks that wait for each other all take the same time, so each part is drawn without its waiting.
function drawParts() {
  const indices = data.barRanks.map(rank => data.ranks.indexOf(rank)), split = data.whole.work[indices[0]] !== null;
  const bar = (name, values, marker) => ({
    type: "bar", name, x: data.barRanks, y: indices.map(index => values[index]), marker, hovertemplate: `rank %{x}<br>${name}: %{y} ms`,
  });
  const traces = Object.entries(data.parts).map(([part, ms]) => bar(part, split ? ms.work : ms.time, { color: PART_COLOURS[part] }));
  if (!traces.length) return hide("parts");
  if (split) traces.push(bar("waiting", data.whole.waiting, { color: GREY, pattern: { shape: "/" } }));
  byId("parts-about").textContent = [
    `Means for an iteration of ${data.phase}.`, split ? "Each part shows its work alone." : "Waiting is not known, so the parts include it.",
    data.barRanks.length < known(data.whole.time).length ? "These are the blamed and the most unusual ranks, and the most typical." : "",
  ].join(" ");
  const layout = { barmode: "stack", height: 260, x: labelled("rank", { nticks: MOST_BARS }), y: titled("mean ms") };
  return plot("parts", traces, layout, point => [Number(point.x)]);
}

function drawPeaks() {
  if (!known(data.peaks).length) return hide("peaks");
  const form = data.ranks.length > MOST_BARS ? { mode: "markers" } : { type: "bar" };
  const trace = { ...form, x: data.ranks, y: data.peaks, marker: { color: BLUE, size: 4 }, hovertemplate: "rank %{x}: %{y} MiB" };
  return plot("peaks", [trace], { x: whole("rank", data.ranks), y: titled("MiB", { rangemode: "tozero" }) }, point => [point.x]);
}

function drawMemory() {
  if (!known(data.memory.most).length) return hide("memory");
  const layout = { x: whole("iteration", data.memoryNumbers), y: titled("MiB", { rangemode: "tozero" }) };
  return plot("memory", overRanks(data.memoryNumbers, data.memory, "fullest rank", "MiB"), layout, point => [point.customdata, point.x]);
}

function drawModules() {
  const modules = data.modules.map(([name, ms, rank, most]) => ({ name, ms, rank, most })), rows = modules.map((_, index) => index);
  if (!modules.length) return hide("modules");
  const traces = ["forward", "backward", "recompute"].map((part, at) => ({
    type: "bar", orientation: "h", name: part, y: rows, x: modules.map(each => each.ms[at]), marker: { color: PART_COLOURS[part] },
    hoverinfo: "text", hovertext: modules.map(each =>
      `${plain(each.name.slice(-100))}<br>${part}: ${each.ms[at]} ms<br>longest in all on rank ${each.rank}: ${each.most} ms`),
  })).filter(trace => trace.x.some(Boolean));
  const y = { tickvals: rows, ticktext: modules.map(each => plain(each.name.slice(-40))), autorange: "reversed", showgrid: false, zeroline: false };
  return plot("modules", traces, { barmode: "stack", height: 100 + 24 * modules.length, x: titled("ms"), y }, point => [modules[point.y].rank]);
}

function showRank(rank) {
  const index = data.ranks.indexOf(rank);
  if (index < 0) return byId("rank-detail").replaceChildren(element("p", `There is no record of rank ${rank}.`));
  const times = [...Object.entries(data.whole), ...Object.entries(data.parts).map(([part, ms]) => [part, ms.time])];
  const rows = times.map(([name, values]) => [name, figure(values[index]), figure(data.medians[name] ?? null)]);
  byId("rank-detail").replaceChildren(
    element("p", `${data.hosts[index]}${data.stages[index] === null ? "" : `, stage ${data.stages[index]}`}`),
    element("p", data.whole.time[index] === null ? `It ran no iteration of ${data.phase}.` : "Its parts include their waiting."),
    table(["mean ms", `rank ${rank}`, "median"], [...rows, ["peak MiB", figure(data.peaks[index]), figure(data.medians.peak)]]),
    element("p", data.peakText[index] ? `Its peak came ${data.peakText[index]}` : ""),
  );
}

function showIteration(number) {
  const index = nearest(data.numbers, number), found = data.numbers[index];
  const rows = Object.entries(data.points).map(([name, each]) => [name, figure(each.median[index]), figure(each.most[index]), each.rank[index]]);
  byId("iteration-detail").replaceChildren(
    element("p", `Iteration ${found}${found === number ? "" : ", the nearest that this page holds"}${data.spikes[index] ? ": a spike" : ""}`),
    table(["ms", "median", "most", "rank"], rows),
  );
}

function choose(rank, iteration) {
  if (rank !== undefined) showRank(byId("rank").value = rank);
  if (iteration !== undefined) showIteration(byId("iteration").value = iteration);
}

const drawAll = () => Promise.all([drawTime, drawRanks, drawParts, drawPeaks, drawMemory, drawModules, drawRing].map(draw => draw()));

(async () => {
  const [library, text] = await Promise.all([unpacked("library"), unpacked("data")]);
  document.head.append(element("script", library));
  data = JSON.parse(text);
  shown.map = Object.keys(data.maps)[0];
  byId("charts").hidden = byId("theme").hidden = false;
  byId("rank").oninput = event => event.target.value && showRank(Number(event.target.value));
  byId("iteration").oninput = event => event.target.value && showIteration(Number(event.target.value));
  const dark = matchMedia("(prefers-color-scheme: dark)"), root = document.documentElement;
  dark.onchange = drawAll;
  byId("theme").onclick = () => {
    root.dataset.theme = (root.dataset.theme ?? (dark.matches ? "dark" : "light")) === "dark" ? "light" : "dark";
    drawAll();
  };
  const longest = data.points.time.most.reduce((best, ms, index, all) => ms > all[best] ? index : best, 0);
  choose(data.blamed[0] ?? data.ranks[0], data.numbers[longest]);
  await drawAll();
  document.body.dataset.drawn = "yes";
})();
