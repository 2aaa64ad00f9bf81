// The plots, which plotly.js draws. Each function of `PLOTS` is given its element and its options.
"use strict";
const MOST_BARS = 64, MOST_ROWS = 64, DIGIT_WIDTH = 8;
const colour = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const known = values => values.filter(value => value !== null);
const largest = values => values.reduce((most, value) => Math.max(most, value), 0);
const median = values => known(values).sort((a, b) => a - b)[(known(values).length - 1) >> 1] ?? null;
// Plotly reads some tags in its labels, and fills in %{...}.
const plain = text => text.replace(/[&<>%]/g, character => `&#${character.charCodeAt(0)};`);
const titled = (text, more) => ({ title: { text, standoff: 6 }, ...more });
const fromZero = (unit, most) => titled(unit, { range: [0, 1.1 * most || 1], nticks: 6, exponentformat: "none" });
const sizeUnit = mib => mib >= 1024 ? ["GiB", 1024] : ["MiB", 1];
const scaled = (values, unit) => values.map(value => value === null ? null : value / unit);

// `clicked` gives the rank and the iteration of a point. Nothing can be dragged, so a swipe scrolls the page.
async function draw(plot, traces, { x, y, height = 220, ...rest }, clicked) {
  const canvas = plot.querySelector(".canvas");
  const axis = { gridcolor: colour("line"), zerolinecolor: colour("line"), automargin: true, fixedrange: true, tickangle: 0 };
  const layout = {
    width: canvas.clientWidth, height, margin: { l: 10, r: 16, t: 8, b: 10, pad: 4 }, dragmode: false, showlegend: false,
    paper_bgcolor: colour("panel"), plot_bgcolor: colour("panel"), font: { color: colour("faint"), family: "system-ui, sans-serif" },
    hovermode: "closest", hoverdistance: 60,
    hoverlabel: { namelength: 0, bgcolor: colour("ink"), bordercolor: colour("ink"), font: { color: colour("panel") } },
    xaxis: { ...axis, showgrid: false, zeroline: false, ...x }, yaxis: { ...axis, ...y }, ...rest,
  };
  const drawn = await Plotly.react(canvas, traces, layout, { displayModeBar: false, doubleClick: false });
  drawn.removeAllListeners("plotly_click");
  drawn.on("plotly_click", event => showDetails(plot, ...clicked(event.points[0])));
}

function legend(plot, entries) {
  const items = entries.map(([label, className]) => element("li", {}, element("i", { className }), label));
  plot.querySelector(".legend").replaceChildren(...items);
}

// How many labels of so many characters fit side by side.
const labelsAcross = (plot, length) => Math.max(2, Math.floor((plot.clientWidth - 80) / (DIGIT_WIDTH * length + 20)));

function wholeNumbers(plot, title, values) {
  const last = values.at(-1), least = (last - values[0]) / Math.min(16, labelsAcross(plot, last.toLocaleString("en").length));
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return titled(title, { tickformat: ",d", tick0: 0, dtick: [1, 2, 5, 10].map(each => each * power).find(each => each >= least) });
}

function everyFew(title, labels, most, more) {
  const step = Math.ceil(labels.length / most), tickvals = labels.map((_, index) => index).filter(index => index % step === 0);
  return titled(title, { tickvals, ticktext: tickvals.map(index => labels[index]), showgrid: false, zeroline: false, ...more });
}

function line(x, y, name, shade, unit, ranks) {
  return {
    x, y, customdata: ranks, mode: x.length > 60 ? "lines" : "lines+markers", line: { color: colour(shade), width: 2 }, marker: { size: 5 },
    hovertemplate: `iteration %{x}<br>${name}${ranks ? ", on rank %{customdata}" : ""}: %{y:,.2f} ${unit}`,
  };
}

function overRanks(numbers, values, names, unit, size = 1) {
  const most = line(numbers, scaled(values.most, size), names[0], "blue", unit, values.rank);
  if (data.ranks.length === 1) return { traces: [most], entries: [] };
  const middle = { ...line(numbers, scaled(values.median, size), "median rank", "grey", unit), mode: "lines" };
  return { traces: [middle, most], entries: [[names[1], "blue"], ["median rank", "grey"]] };
}

function iterations(plot, { part, since }) {
  const time = data.points.time, spikes = values => values.filter((_, index) => data.spikes[index]);
  const { traces, entries } = overRanks(data.numbers, time, ["longest", "slowest rank"], "ms");
  if (part) {
    traces.push(line(data.numbers, data.points[part].most, `longest ${part}`, "orange", "ms", data.points[part].rank));
    entries.push(...entries.length ? [] : [["whole iteration", "blue"]], [`time in ${part}`, "orange"]);
  }
  if (data.spikes.includes(true)) {
    const marker = { color: colour("red"), symbol: "diamond", size: 10 };
    traces.push({ ...line(spikes(data.numbers), spikes(time.most), "spike", "red", "ms", spikes(time.rank)), mode: "markers", marker });
    entries.push(["spike", "red"]);
  }
  const shapes = since === null ? [] : [{ type: "line", x0: since, x1: since, yref: "paper", y0: 0, y1: 1, line: { color: colour("ink"), width: 1, dash: "dot" } }];
  legend(plot, [...entries, ...shapes.map(() => [`from iteration ${since}`, "ink"])]);
  const layout = { x: wholeNumbers(plot, "iteration", data.numbers), y: fromZero("ms", largest(time.most)), shapes };
  return draw(plot, traces, layout, point => [point.customdata ?? time.rank[point.pointNumber], point.x]);
}

function memory(plot) {
  const most = largest(data.memory.most), [unit, size] = sizeUnit(most);
  const { traces, entries } = overRanks(data.memoryNumbers, data.memory, ["most", "fullest rank"], unit, size);
  legend(plot, entries);
  const layout = { x: wholeNumbers(plot, "iteration", data.memoryNumbers), y: fromZero(unit, most / size) };
  return draw(plot, traces, layout, point => [data.memory.rank[point.pointNumber]]);
}

function hostMemory(plot, { rank, seconds, own, workers }) {
  const most = largest([...own, ...workers]), [unit, size] = sizeUnit(most);
  const series = [["the rank's process", "blue", own], ["its workers", "orange", workers]].filter(each => known(each[2]).length);
  const traces = series.map(([name, shade, values]) =>
    ({ ...line(seconds, scaled(values, size), name, shade, unit), hovertemplate: `after %{x} s<br>${name}: %{y:,.2f} ${unit}` }));
  legend(plot, series);
  return draw(plot, traces, { x: wholeNumbers(plot, "seconds", seconds.map(Math.round)), y: fromZero(unit, most / size) }, () => [rank]);
}

function peaks(plot, { marked, capacity }) {
  const most = largest(data.peaks), [unit, size] = sizeUnit(most), named = new Set(marked);
  const showsCapacity = capacity !== null;
  const shades = data.ranks.map(rank => colour(named.has(rank) ? "red" : "blue"));
  const form = data.ranks.length > MOST_BARS
    ? { mode: "markers", marker: { color: shades, size: data.ranks.map(rank => named.has(rank) ? 9 : 4), line: { width: 0 } } }
    : { type: "bar", width: data.ranks.length < 3 ? 0.4 : 0.7, marker: { color: shades } };
  const trace = { ...form, x: data.ranks, y: scaled(data.peaks, size), hovertemplate: `rank %{x}: %{y:,.2f} ${unit}` };
  const limit = { type: "line", xref: "paper", x0: 0, x1: 1, y0: capacity / size, y1: capacity / size, line: { color: colour("ink"), width: 1.5, dash: "dash" } };
  const entries = [["peak", "blue"], ...named.size ? [["named in the finding", "red"]] : []];
  legend(plot, showsCapacity ? [...entries, [`capacity, ${sizeText(capacity)}`, "ink"]] : entries);
  const margin = Math.max(0.6, data.ranks.length / 80), range = [data.ranks[0] - margin, data.ranks.at(-1) + margin];
  const layout = {
    x: { ...wholeNumbers(plot, "rank", data.ranks), range }, y: fromZero(unit, Math.max(most, showsCapacity ? capacity : 0) / size),
    shapes: showsCapacity ? [limit] : [],
  };
  return draw(plot, [trace], layout, point => [point.x]);
}

// Makes a button for each name, and returns the name that is chosen.
function choice(plot, names, first) {
  const chosen = plot.dataset.chosen ?? first;
  plot.querySelector(".choices").replaceChildren(...names.map(name => element("button", {
    type: "button", ariaPressed: name === chosen, onclick: () => { plot.dataset.chosen = name; drawPlot(plot); },
  }, name)));
  return chosen;
}

// `placeOf` gives the rank and the column that a cell's value is from. The colours span at least the values `deciding`.
function heatMap(plot, { name, across, ms, rows, columns, placeOf, columnName, deciding, clicked }) {
  // A floor on the span keeps noise from looking like a fault.
  const middle = median(deciding) ?? 0, floor = across === "iteration" ? 0.02 * median(data.points.time.most) : 0;
  const zmin = deciding.reduce((least, each) => Math.min(least, each), 0.95 * middle);
  const zmax = Math.max(largest(deciding), 1.3 * middle, floor) || 1;
  const text = ms.map((cells, row) => cells.map((value, column) => {
    const [rank, at] = placeOf(row, column);
    return `rank ${rank}, ${across} ${columnName(at)}<br>${name}: ${value === null ? "not measured" : `${significant(value)} ms`}`;
  }));
  const gap = rows.length <= 32 && columns.length <= plot.clientWidth / 10 ? 2 : 0, labels = columns.map(columnName);
  const colorscale = ["low", "middle", "high"].map((shade, index) => [index / 2, colour(shade)]);
  const trace = { type: "heatmap", z: ms, text, hoverinfo: "text", colorscale, zmin, zmax, showscale: false, xgap: gap, ygap: gap };
  const height = Math.min(320, Math.max(80, 30 * rows.length)), end = each => `${significant(Number(each.toPrecision(3)))} ms`;
  const [below, above] = [each => each < zmin, each => each > zmax].map(test => known(ms.flat()).some(test));
  const scale = [end(zmin) + (below ? " or less" : ""), element("i", { className: "scale" }), end(zmax) + (above ? " or more" : "")];
  plot.querySelector(".legend").replaceChildren(element("li", {}, ...deciding.length ? scale : ["This was not measured."]));
  const layout = {
    height: height + 56, x: everyFew(across, labels, Math.min(20, labelsAcross(plot, largest(labels.map(label => label.length))))),
    y: everyFew("rank", rows.map(String), height / 20, { autorange: "reversed" }),
  };
  return draw(plot, [trace], layout, point => clicked(...placeOf(...point.pointNumber)));
}

function ranks(plot, { first }) {
  const name = choice(plot, Object.keys(data.maps), first), map = data.maps[name], isPooled = "rankOffsets" in map;
  plot.querySelector(".caption").textContent = [
    { work: "Work is an iteration's time without its waiting.", waiting: "A slow rank waits least." }[name] ?? "These times include waiting.",
    ["work", "waiting"].includes(name) ? "Only the iterations that were timed in detail are shown." : "",
    isPooled ? "A cell covers several ranks or iterations, and shows the most unusual." : "",
  ].join(" ");
  const placeOf = (row, column) =>
    [map.rows[row] + (isPooled && map.rankOffsets[row][column]), map.columns[column] + (isPooled && map.columnOffsets[row][column])];
  // One long iteration must not wash out a rank that is always a little slow, so each row's quartiles decide.
  const sorted = map.ms.map(cells => known(cells).sort((a, b) => a - b)).filter(cells => cells.length);
  const deciding = sorted.flatMap(cells => [cells[cells.length >> 2], cells.at(-1 - (cells.length >> 2))]);
  return heatMap(plot, { ...map, name, across: "iteration", placeOf, columnName: String, deciding, clicked: (...place) => place });
}

function ring(plot, { ring: place, first }) {
  const { ranks, steps, ms: byField } = data.rings[place], size = Math.ceil(ranks.length / MOST_ROWS);
  const name = choice(plot, RING_FIELDS, first), starts = ranks.map((_, index) => index).filter(index => index % size === 0);
  const longest = starts.map(start => byField[name].map(values =>
    start + values.slice(start, start + size).reduce((best, value, index, own) => (value ?? -1) > (own[best] ?? -1) ? index : best, 0)));
  const ms = longest.map(indices => indices.map((index, step) => byField[name][step][index]));
  plot.querySelector(".caption").textContent = size > 1 ? `A row covers ${size} ranks, and shows the longest of them.` : "";
  return heatMap(plot, {
    name, across: "step", ms, rows: starts.map(start => ranks[start]), columns: steps.map((_, index) => index),
    placeOf: (row, step) => [ranks[longest[row][step]], step], columnName: step => plain(steps[step]),
    deciding: known(ms.flat()), clicked: rank => [rank],
  });
}

const PLOTS = { iterations, memory, hostMemory, peaks, ranks, ring };

function drawPlot(plot) {
  if (!plot.clientWidth || plot.closest("details:not([open])")) return;
  plot.dataset.width = plot.clientWidth;
  return PLOTS[plot.dataset.plot](plot, JSON.parse(plot.dataset.options));
}

const drawPlots = () => window.Plotly && Promise.all(all("[data-plot]").map(drawPlot));

async function startPlots() {
  for (const plot of all("[data-plot=ring]")) {
    const { rank } = JSON.parse(plot.dataset.options);
    if (rank !== null) showDetails(plot, rank);
  }
  await drawPlots();
  const redraw = plot => requestAnimationFrame(() => Number(plot.dataset.width) !== plot.clientWidth && drawPlot(plot));
  const sizes = new ResizeObserver(entries => entries.forEach(entry => redraw(entry.target)));
  for (const plot of all("[data-plot]")) {
    sizes.observe(plot);
    plot.closest("details")?.addEventListener("toggle", () => redraw(plot));
  }
}
