// Polls the server, and hands each snapshot to the panels.

import { Refusal, apiKey, call, replicaOf, setting } from "./api.js";
import { showCharts } from "./charts.js";
import { startChat } from "./chat.js";
import { showAdvice, showKinds, showPool } from "./pool.js";
import { showRequests, startRequests, wanted } from "./requests.js";
import { showTiers } from "./tiers.js";
import { bold, byId, element, fill, onResize } from "./view.js";

const POLL_MS = 2000;
const PATIENCE_MS = 10000;

const root = document.documentElement;
const dialog = byId("key-dialog");
const theme = setting("localStorage", "kvtide-theme");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let replica = new URLSearchParams(location.search).get("replica");
let latest = null;
let isBlank = true; // nothing has been shown or typed under any key
let timer = null;
let numPolls = 0;

async function poll() {
  clearTimeout(timer);
  const mine = ++numPolls;
  if (dialog.open || (document.hidden && latest)) return;
  const query = { ...wanted, replica };
  const result = await call("v1/cache/live", { query, signal: AbortSignal.timeout(PATIENCE_MS) })
    .then(async (response) => ({ ...(await response.json()), cause: query.cause, replica: replicaOf(response) }))
    .catch((error) => error);
  if (mine !== numPolls) return; // a later one has taken over
  timer = setTimeout(poll, POLL_MS);
  if (result instanceof Refusal && result.status === 401) {
    // A key is only ever entered on a blank page, so that no panel can keep anything of the one before.
    if (isBlank) askForKey(apiKey.get() ? "The server does not accept that key." : "");
    else location.reload();
    return;
  }
  isBlank = false;
  byId("sign-out").hidden = !apiKey.get();
  if (result.replica || result.param === "replica") showReplicaPicker();
  if (result instanceof Refusal) {
    showStatus("Offline", [["The server gives no figures.", `It answers: ${result.message}. This page keeps trying.`]]);
  } else if (result instanceof Error) {
    showStatus("Offline", [["The server is not answering.", "This page keeps trying."]]);
  } else {
    latest = result;
    draw();
    showStatus("Live", warnings(latest));
  }
}

function draw() {
  if (!latest) return;
  fill(byId("model"), latest.model);
  for (const show of [showCharts, showPool, showKinds, showAdvice, showTiers, showRequests]) show(latest);
}

function warnings({ pool, tiers }) {
  const remedy = "Blocks are evicted, and soon computed again. Raise --kv-cache-memory-bytes, or add a --kv-tier.";
  const down = tiers.filter((tier) => !tier.up);
  return [
    ...(pool.thrashing ? [["The cache is thrashing.", remedy]] : []),
    ...down.map((tier) => [`The tier ${tier.name} is failing.`, "Its blocks are computed until it recovers."]),
  ];
}

function showStatus(status, notices) {
  document.body.classList.toggle("stale", status !== "Live");
  fill(byId("status"), status);
  fill(byId("notices"), ...notices.map(([what, more]) => element("p", "notice", bold(what), ` ${more}`)));
}

function askForKey(complaint) {
  showStatus("Locked", []);
  fill(byId("key-error"), complaint);
  dialog.showModal();
}

function showReplicaPicker() {
  if (!byId("replica-picker").hidden) return;
  byId("replica-picker").hidden = false;
  byId("replica").value = replica ?? "0";
}

function watchReplica(number) {
  replica = byId("replica").value = number;
  history.replaceState(null, "", `?${new URLSearchParams({ replica })}`);
}

function applyTheme() {
  root.dataset.theme = theme.get() ?? (prefersDark.matches ? "dark" : "light");
  draw();
}

startRequests(poll);
startChat((servedBy) => {
  if (servedBy) watchReplica(servedBy); // the router chooses where a chat goes, so the page follows it there
  poll();
});
byId("replica").addEventListener("input", ({ target }) => {
  if (!target.validity.valid) return;
  watchReplica(target.value);
  poll();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.set(byId("key").value.trim());
  byId("key").value = "";
  dialog.close();
});
dialog.addEventListener("close", poll);
byId("sign-out").addEventListener("click", () => {
  apiKey.set("");
  location.reload();
});
// The Back button could otherwise revive a page from before a sign-out.
addEventListener("pageshow", ({ persisted }) => persisted && apiKey.get() && location.reload());
byId("theme").addEventListener("click", () => {
  theme.set(root.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
});
prefersDark.addEventListener("change", applyTheme);
document.addEventListener("visibilitychange", poll);
onResize(draw);

applyTheme();
if (root.dataset.needsKey === "true" && !apiKey.get()) askForKey("");
else poll();
