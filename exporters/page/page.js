// Starts the page: its theme, its tables, its flame graphs and, if it has any, its plots.
"use strict";
const byId = id => document.getElementById(id);
const all = (selector, inside = document) => [...inside.querySelectorAll(selector)];
let data;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function unpacked(holder) {
  const bytes = Uint8Array.from(atob(holder.textContent), character => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

// The first click puts the largest number first, or sorts names from A to Z. Blank cells always come last.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], before = heading.getAttribute("aria-sort");
  const isAscending = before ? before === "descending" : heading.cellIndex === 0 || !heading.matches(".number, .bar");
  for (const each of heading.parentNode.cells) each.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
  const keyed = [...body.rows].map(row => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent };
  });
  const names = new Intl.Collator("en", { numeric: true });
  const order = (a, b) => typeof a === "number" && typeof b === "number" ? a - b : names.compare(a, b);
  keyed.sort((a, b) => (a.key === "") - (b.key === "") || order(a.key, b.key) * (isAscending ? 1 : -1));
  for (const { row } of keyed) body.append(row);
}

async function startTable(holder) {
  const body = holder.querySelector("tbody"), packed = holder.querySelector("script"), cut = holder.querySelector(".cut");
  const most = Number(holder.dataset.shown), more = element("button", { type: "button", className: "more" });
  if (packed) body.insertAdjacentHTML("beforeend", await unpacked(packed));
  let isWhole = body.rows.length <= most;
  function show() {
    [...body.rows].forEach((row, index) => { row.hidden = !isWhole && index >= most; });
    more.textContent = isWhole ? `Show only ${most} rows` : `Show all ${body.rows.length.toLocaleString("en")} rows`;
    if (cut) cut.hidden = !isWhole;
  }
  more.onclick = () => { isWhole = !isWhole; show(); };
  for (const button of all("th button", holder)) button.onclick = () => { sortBy(button.parentNode); show(); };
  if (!isWhole) holder.append(more);
  show();
}

function startFlame(flame) {
  for (const button of all("button", flame)) button.onclick = () => {
    for (const call of all(".call", flame)) call.classList.toggle("zoomed", call.contains(button));
    flame.querySelector(".caption").textContent = `${button.title}. Click the top box to zoom out.`;
  };
}

function startTheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)"), root = document.documentElement;
  const use = isDark => { root.dataset.theme = isDark ? "dark" : "light"; drawPlots(); };
  dark.onchange = () => use(dark.matches);
  byId("theme").onclick = () => use(root.dataset.theme !== "dark");
  byId("theme").hidden = false;
  use(dark.matches);
}

function startChoosing() {
  function choose(event) {
    const chosen = event.target.closest("[data-rank]");
    if (chosen && (event.type === "click" || event.key === "Enter")) showDetails(chosen, Number(chosen.dataset.rank));
  }
  document.body.onclick = document.body.onkeydown = choose;
}

(async () => {
  startTheme();
  all(".flame").forEach(startFlame);
  await Promise.all(all(".table").map(startTable));
  if (byId("data")) {
    data = JSON.parse(await unpacked(byId("data")));
    startChoosing();
  }
  if (byId("library")) {
    document.head.append(element("script", {}, await unpacked(byId("library"))));
    await startPlots();
  }
  document.body.dataset.drawn = "yes";
})();
