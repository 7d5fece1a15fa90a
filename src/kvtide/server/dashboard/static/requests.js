// The latest requests: where their prompts came from, and where their time went.

import { bar, bold, byId, count, duration, element, fill, fillByKey, sum } from "./view.js";

const FIRST_ROWS = 20;
const MORE_ROWS = 100;
const MAX_ROWS = 1000; // the server keeps no more
const NUM_COLUMNS = 9;

const CAUSES = {
  hit: { colour: "reused", label: "hit", meaning: "Its start was cached, and the rest is new." },
  never_seen: { colour: "queue", label: "new text", meaning: "Nothing like it was cached." },
  changed: { colour: "shared", label: "changed", meaning: "Known text behind an edit, such as a time stamp." },
  evicted: { colour: "tier", label: "evicted", meaning: "It was cached once. More memory would keep it." },
  no_snapshot: { colour: "live", label: "no snapshot", meaning: "Known text, with no snapshot to resume from. It left one." },
  error: { colour: "computed", label: "error", meaning: "It was refused, or it failed." },
};
// The server tells a remote viewer of a change only under a salt, since the earlier prompt may be somebody else's.
const REMOTE_CAUSES = {
  ...CAUSES,
  never_seen: {
    ...CAUSES.never_seen,
    label: "new or changed text",
    meaning: "A cache_salt tells the two apart.",
  },
};
const ERRORS = ["invalid", "refused", "failed"];
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** Which requests to ask the server for. */
export const wanted = { limit: FIRST_ROWS, cause: null };

let listed = ""; // which list the rows belong to

const totalSeconds = (request) => sum(Object.values(request.seconds));
const cachedTokens = (request) => request.pool_tokens + sum(Object.values(request.tier_tokens));
const causesFor = (isLocal) => (isLocal ? CAUSES : REMOTE_CAUSES);
const tag = ({ colour, label }) => element("span", `tag ${colour}`, label);

/** `refresh` is called when `wanted` has changed. */
export function startRequests(refresh) {
  for (const cause of ["", ...Object.keys(CAUSES)]) {
    const radio = Object.assign(element("input"), { type: "radio", name: "cause", value: cause, checked: !cause });
    byId("causes").append(element("label", CAUSES[cause]?.colour, radio, element("span", "", CAUSES[cause]?.label ?? "all")));
  }
  byId("causes").addEventListener("change", ({ target }) => {
    Object.assign(wanted, { limit: FIRST_ROWS, cause: target.value || null });
    refresh();
  });
  byId("older").addEventListener("click", () => {
    wanted.limit = Math.min(MAX_ROWS, wanted.limit + MORE_ROWS);
    refresh();
  });
}

export function showRequests(snapshot) {
  const { requests, requests_hidden, more_requests, is_local, running, waiting, cause, replica } = snapshot;
  const causes = causesFor(is_local);
  fill(byId("load"), bold(count(running)), " running · ", bold(count(waiting)), " waiting");
  const isPossible = (one) => one !== CAUSES.no_snapshot || "kinds" in snapshot;
  for (const radio of byId("causes").elements) {
    fill(radio.nextSibling, causes[radio.value]?.label ?? "all");
    radio.parentElement.hidden = !isPossible(causes[radio.value]);
  }
  fill(byId("meanings"), ...Object.values(causes).filter(isPossible).map((one) => element("li", "", tag(one), ` ${one.meaning}`)));
  byId("causes").hidden = byId("meanings").hidden = Boolean(requests_hidden);
  byId("older").hidden = !more_requests || requests.length >= MAX_ROWS;
  fill(byId("no-rows"), requests.length ? "" : whyEmpty(requests_hidden, causes[cause]));

  if (listed !== `${replica} ${cause}`) byId("rows").replaceChildren();
  listed = `${replica} ${cause}`;
  // The bars' scale moves in steps, or a running request would have every row redrawn at each poll.
  const longest = 1.5 ** Math.ceil(Math.log(Math.max(...requests.map(totalSeconds))) / Math.log(1.5));
  const look = { longest, is_local, blockTokens: snapshot.block_tokens };
  fillByKey(byId("rows"), requests.map((request) => [request.id ?? request.time, { request, ...look }]), row);
}

function whyEmpty(isHidden, cause) {
  if (isHidden) {
    return (
      "Requests are hidden: this server has no API key, so it cannot tell yours from other people's. " +
      "Start it with --api-key, or open this page on its own machine without a proxy."
    );
  }
  return cause ? `No recent request is marked “${cause.label}”.` : "No requests yet. Send one from the chat box.";
}

function row({ request, longest, is_local, blockTokens }) {
  const causes = causesFor(is_local);
  const name = element("span", "name clip", request.client_id ?? request.id ?? request.route);
  name.title = [request.route, request.id, request.client_id].filter(Boolean).join("\n");
  const first = element("td", "", element("span", "faint", CLOCK.format(new Date(request.time))), name);
  if (ERRORS.includes(request.outcome)) {
    const label = `${request.outcome} ${request.status}`;
    const why = element("td", "why", tag({ ...causes.error, label }), ` ${request.reason ?? request.error ?? ""}`);
    return element("tr", "", first, Object.assign(why, { colSpan: NUM_COLUMNS - 1 }));
  }
  const time = (seconds) => element("td", seconds < 0.0005 ? "number faint" : "number", duration(seconds));
  const split = element("td", "split", bar(request.seconds, longest));
  split.title = duration(totalSeconds(request));
  return element(
    "tr",
    "",
    first,
    element("td", "number", bold(count(cachedTokens(request))), element("span", "faint", ` / ${count(request.prompt_tokens)}`)),
    element("td", "notes", ...notes(request, causes, blockTokens).map(tag)),
    element("td", "number", count(request.output_tokens)),
    ...Object.values(request.seconds).map(time),
    split,
  );
}

function notes(request, causes, blockTokens) {
  const { miss, outcome, preemptions } = request;
  return [
    miss ? causes[miss] : cachedTokens(request) && causes.hit,
    request.prompt_tokens <= blockTokens && { colour: "queue", label: "too short to hit" },
    outcome !== "finished" && { colour: outcome === "running" ? "live" : "queue", label: outcome },
    preemptions && { colour: "tier", label: `preempted ${preemptions}×` },
  ].filter(Boolean);
}
