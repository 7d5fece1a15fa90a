// The tiers, and the bytes that flow between each of them and the pool.

import { bar, bold, byId, bytes, count, duration, element, fill, legendItem, percent, sum } from "./view.js";

const RATE_SECONDS = 6;

let earlier = []; // snapshots, oldest first

export function showTiers(snapshot) {
  const { tiers, pool, trends, clock, replica } = snapshot;
  const isRecent = (one) => one.replica === replica && one.clock < clock && one.clock >= clock - RATE_SECONDS;
  earlier = [...earlier.filter(isRecent), snapshot];
  const [asked, found, loaded] = [trends.prompt_tokens, trends.pool_tokens, trends.tier_tokens].map(sum);
  fill(
    byId("sources"),
    element("li", "", "Prompt tokens"),
    legendItem("pool", "from the pool", percent(found / asked)),
    legendItem("tier", "from tiers", percent(loaded / asked)),
    legendItem("computed", "computed", percent(1 - (found + loaded) / asked)),
  );
  const hub = element(
    "div",
    "node",
    bold("Pool"),
    bar({ live: pool.held, reused: pool.cached }, pool.blocks),
    element("small", "", `${percent((pool.held + pool.cached) / pool.blocks)} full`),
  );
  hub.style.gridRow = `span ${tiers.length || 1}`;
  const advice = "No tier is set, so an evicted block is computed again. --kv-tier keeps it on disk, in Redis or on S3.";
  const rows = tiers.flatMap((tier, level) => [lanes(tier, level, clock), node(tier)]);
  fill(byId("flow"), hub, ...(tiers.length ? rows : [element("p", "node absent", advice)]));
}

function lanes(tier, level, clock) {
  const lane = (classes, verb, field) => {
    if (!(field in tier)) return element("div", `lane ${classes}`, verb);
    const rate = (tier[field] - earlier[0].tiers[level]?.[field]) / (clock - earlier[0].clock);
    const figures = rate > 0 ? [bold(`${bytes(rate)}/s`), ` · ${bytes(tier[field])}`] : [bytes(tier[field])];
    return element("div", `lane ${classes}${rate > 0 ? " moving" : ""}`, `${verb} `, ...figures);
  };
  return element("div", "lanes", lane("out pool", "stored", "written_bytes"), lane("in tier", "loaded", "read_bytes"));
}

function node(tier) {
  const facts = [
    (tier.codec === "raw" ? "raw" : `${tier.codec} (lossy)`) + (tier.compression_ratio ? `, ${tier.compression_ratio.toFixed(2)}×` : ""),
    "loaded" in tier && `${count(tier.loaded)} hits`,
    tier.latency_seconds && `answers in ${tier.latency_seconds < 0.001 ? "under 1 ms" : duration(tier.latency_seconds)}`,
    tier.queued_writes && `${count(tier.queued_writes)} writes queued`,
    `${count(tier.errors)} error${tier.errors === 1 ? "" : "s"}`,
  ];
  const size = bytes(tier.bytes) + (tier.capacity_bytes ? ` of ${bytes(tier.capacity_bytes)}` : "");
  const name = Object.assign(element("b", "clip", tier.name), { title: tier.name });
  return element(
    "div",
    tier.up ? "node" : "node bad",
    element("div", "heading", name, element("small", "", tier.up ? size : "failing")),
    tier.capacity_bytes && bar({ tier: tier.bytes ?? 0 }, tier.capacity_bytes),
    element("small", "", facts.filter(Boolean).map((fact) => fact.replaceAll(" ", "\u00a0")).join(" · ")),
  );
}
