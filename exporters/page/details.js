// The details of a rank, and of an iteration, which open beside the chart that was clicked.
"use strict";
const RING_FIELDS = ["comm", "compute", "wait", "total"];
const decimals = (value, least, most = least) =>
  value.toLocaleString("en", { minimumFractionDigits: least, maximumFractionDigits: most });
const significant = value => value.toLocaleString("en", { maximumFractionDigits: 3 });
const sizeText = mib => mib >= 1024 ? `${decimals(mib / 1024, 2)} GiB` : `${decimals(mib, 1)} MiB`;
const caption = text => element("p", { className: "caption" }, text);

// A row is a name, and then numbers. Null is not known: its cell is blank, and a column of nothing else is left out.
function detailsTable(title, heads, rows, textOf) {
  const columns = heads.map((_, index) => index).filter(index => rows.some(row => row[index] !== null));
  const cell = (row, index, place) => {
    const made = element("td", { className: "number" }, index === 0 ? row[0] : row[index] === null ? "" : textOf(row[index], index));
    if (row[index] !== null) made.dataset.value = index === 0 ? place : row[index];
    return made;
  };
  const head = columns.map(index => element("th", { className: "number" }, element("button", { type: "button" }, heads[index])));
  const body = rows.map((row, place) => element("tr", {}, ...columns.map(index => cell(row, index, place))));
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body));
  for (const heading of head) heading.onclick = () => sortBy(heading);
  return [element("h4", {}, title), element("div", { className: "scroller" }, table)];
}

// Those of the ring that the chart shows, or else of the first ring that the rank is in.
function ringSteps(rank, wanted) {
  const ring = (wanted === undefined ? data.rings : [data.rings[wanted]]).find(each => each.ranks.includes(rank));
  if (!ring) return data.rings.length ? [caption("This page has no ring steps of this rank.")] : [];
  const index = ring.ranks.indexOf(rank);
  const rows = ring.steps.map((step, at) => [step, ...RING_FIELDS.map(field => ring.ms[field][at][index])]);
  const known = rows.filter(row => row.slice(1).some(ms => ms !== null));
  const places = known.some(row => row.slice(1).some(ms => ms >= 1)) ? 2 : 3;
  const textOf = ms => decimals(ms, Math.max(0, Math.min(places, data.ringDigits - 1 - Math.floor(Math.log10(ms || 1)))));
  const [title, table] = detailsTable(`Steps of the ${ring.about}, in ms`, ["Step", "Comm", "Compute", "Wait", "Total"], known, textOf);
  return [title, ...data.ringDigits < 4 ? [caption(`These are rounded to ${data.ringDigits} significant digits.`)] : [], table];
}

function rankTimes(rank, index) {
  if (!data.whole) return [];
  if (data.whole.time[index] === null) return [caption(`It ran no iteration of ${data.phase}.`)];
  const rows = Object.entries({ ...data.whole, ...data.parts }).map(([name, values]) => [name, values[index], data.medians[name] ?? null]);
  return [
    ...detailsTable("A mean iteration, in ms", ["", `Rank ${rank}`, "Median rank"], rows.filter(row => row[1] !== null), ms => decimals(ms, 2)),
    ...Object.keys(data.parts).length ? [caption("Each part includes its waiting.")] : [],
  ];
}

function rankDetails(rank, ring) {
  const index = data.ranks.indexOf(rank);
  if (index < 0) return [caption(`There is no record of rank ${rank}.`)];
  const peak = data.peaks[index], when = data.peakText[index];
  return [
    caption([data.hosts[index], data.states[index]].filter(Boolean).join(", ")),
    ...ringSteps(rank, ring),
    ...rankTimes(rank, index),
    ...peak === null ? [] : [element("h4", {}, `Peak memory: ${sizeText(peak)}`), caption(when)],
  ];
}

function iterationDetails(number) {
  const index = data.numbers.indexOf(number);
  if (index < 0) return [];
  const rows = Object.entries(data.points).map(([name, each]) => [name, each.median[index], each.most[index], each.rank[index]]);
  const title = `Iteration ${number}${data.spikes[index] ? ", a spike" : ""}, in ms`;
  const textOf = (value, column) => column === 3 ? String(value) : decimals(value, 2);
  return detailsTable(title, ["", "Median rank", "Longest", "On rank"], rows.filter(row => row[2]), textOf);
}

function showDetails(inside, rank, iteration) {
  const holder = inside.closest(".with-details"), plot = holder.querySelector("[data-plot]");
  const ring = plot ? JSON.parse(plot.dataset.options).ring : undefined;
  const content = element("div", { className: "content", ariaLive: "polite" });
  const input = element("input", { type: "number", min: 0, value: rank });
  const close = element("button", { type: "button" }, "Close");
  const top = element("div", { className: "top" }, element("label", {}, "Rank", input), close);
  const mark = chosen => all("tr[data-rank]", holder).forEach(row => row.classList.toggle("chosen", row === chosen));
  const fill = rank => content.replaceChildren(...rankDetails(rank, ring), ...iteration === undefined ? [] : iterationDetails(iteration));
  input.oninput = () => { if (input.value) { fill(Number(input.value)); mark(null); } };
  close.onclick = () => { top.parentNode.remove(); mark(null); };
  holder.querySelector(".details")?.remove();
  holder.append(element("aside", { className: "details" }, top, content));
  fill(rank);
  mark(inside);
}
