// The map of the pool's blocks, and what a larger pool would bring.

import { bar, bold, byId, bytes, colourOf, count, element, fill, legendItem, pageLook, percent } from "./view.js";

const STATES = ["free", "cached", "reused", "live", "shared", "transfer"]; // by a cell's digit
const LABELS = {
  live: "Live",
  shared: "Live, shared",
  transfer: "In transfer",
  reused: "Cached, reused",
  cached: "Cached",
  free: "Free",
};
const KINDS = { full: "Full rows", window: "Window rows", state: "State", snapshot: "State snapshots" };
const EVENTS = { taken: "taken", resumed: "resumed from", loaded: "from tiers", missed: "missed", absent: "absent" };
const WORTHWHILE = 0.03; // of hit rate; the estimate is no finer than this

let drawn = { look: "", cells: "" };

export function showPool({ pool, map, kinds, block_bytes, block_tokens, several_tenants }) {
  const facts = [
    bytes(pool.blocks * block_bytes),
    `${count(pool.blocks)} blocks of ${kinds ? bytes(block_bytes) : `${block_tokens} tokens`}`,
    !several_tenants && `${count(pool.wasted_slots)} slots wasted`,
    map.blocks_per_cell > 1 && `a cell for every ${count(map.blocks_per_cell)} blocks`,
    several_tenants && "totals of all API keys",
  ];
  fill(byId("pool-size"), facts.filter(Boolean).join(" · "));
  const states = several_tenants ? ["live", "cached", "free"] : Object.keys(LABELS);
  fill(byId("map-legend"), ...states.map((state) => legendItem(state, LABELS[state], count(map.counts[state]))));
  const canvas = byId("map");
  canvas.ariaLabel = `The pool's blocks: ${states.map((state) => `${map.counts[state]} ${state}`).join(", ")}`;
  const look = `${pageLook()} ${map.cells.length}`;
  if (look !== drawn.look) {
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    drawn = { look, cells: "", colours: STATES.map(colourOf) };
  }
  drawChanges(canvas, map.cells);
  drawn.cells = map.cells;
}

/** Only a model with windows or recurrent state has kinds. */
export function showKinds({ pool, kinds, snapshots, block_bytes }) {
  const rows = Object.entries(kinds ?? {}).flatMap(([kind, { held, cached }]) => [
    element("span", "", KINDS[kind]),
    bar({ live: held, cached }, pool.blocks),
    element("small", "", `${bytes(held * block_bytes)} live · ${bytes(cached * block_bytes)} cached`),
  ]);
  fill(byId("kinds"), ...rows);
  const events = Object.entries(snapshots ?? {}).map(([event, n]) => element("li", "", bold(count(n)), ` ${EVENTS[event]}`));
  fill(byId("snapshots"), element("li", "", "Snapshots"), ...events);
  byId("kinds").hidden = !kinds;
  byId("snapshots").hidden = !snapshots;
}

function drawChanges(canvas, cells) {
  const { width, height } = canvas;
  const rows = Math.max(1, Math.round(Math.sqrt((cells.length * height) / width)));
  const columns = Math.ceil(cells.length / rows);
  // Edges fall on whole pixels, or the gaps between small cells would blur.
  const left = (column) => Math.round((column * width) / columns);
  const top = (row) => Math.round((row * height) / rows);
  const side = height / rows;
  const gap = Math.max(1, Math.round(Math.min(side / 7, 3 * devicePixelRatio)));
  const context = canvas.getContext("2d");
  for (let index = 0; index < cells.length; index++) {
    if (cells[index] === drawn.cells[index]) continue;
    // Column by column: the pool fills from its first block, and so reads like a gauge.
    const [column, row] = [Math.floor(index / rows), index % rows];
    context.fillStyle = drawn.colours[cells[index]];
    context.fillRect(left(column), top(row), left(column + 1) - left(column) - gap, top(row + 1) - top(row) - gap);
  }
}

export function showAdvice({ advice, pool, block_bytes, several_tenants }) {
  const size = pool.blocks * block_bytes;
  const rates = { 1: advice?.hit_rate, 2: advice?.hit_rate_at_2x, 4: advice?.hit_rate_at_4x };
  const rows = Object.entries(rates).flatMap(([factor, rate]) => [
    element("span", "", `${factor > 1 ? `${factor}×` : "Now"} `, element("small", "", bytes(factor * size))),
    bar(advice ? { reused: rates[1], cached: rate - rates[1] } : {}, 1),
    bold(percent(rate)),
  ]);
  fill(byId("estimates"), ...rows);
  fill(byId("verdict"), ...verdict(advice, rates, size, several_tenants));
}

function verdict(advice, rates, size, hasSeveralTenants) {
  if (hasSeveralTenants) return ["It draws on every API key's traffic, so it is only in /metrics."];
  if (!advice) return ["An estimate appears once requests have been served."];
  const basis = ` Estimated from the reuse distances of ${count(advice.requests)} request${advice.requests > 1 ? "s" : ""}.`;
  const factor = [2, 4].find((factor) => rates[factor] - rates[1] >= WORTHWHILE);
  if (!factor) return [bold("More memory would add little."), basis];
  const saved = (rates[factor] - rates[1]) / (1 - rates[1]);
  return [bold(`A pool of ${bytes(factor * size)} would avoid ${percent(saved)} of its misses.`), basis];
}
