// Fetching what is new, and saying whether the page is live, paused or old.

import { byId, patchNode } from "./dom.js";
import { localText } from "./times.js";

// Milliseconds by which an answer may be late before the page counts as old.
const PATIENCE = 5000;
const SILENT = "The dashboard's server does not answer.";
const LABELS = { live: "Live", paused: "Paused", old: "Not live" };

const main = byId("main");
const opened = new Date();
// For each source: when it last answered, how long that took, and what is wrong with it.
const sources = new Map();
let isPaused = false;

export const refreshes = () => "refresh" in main.dataset;
export const isWatched = () => !isPaused && !document.hidden;

export function showFreshness() {
  const failing = [...sources.values()].filter((source) => source.problem);
  const isOutage = "outage" in main.dataset;
  const state = failing.length || isOutage ? "old" : !refreshes() ? "still" : isPaused ? "paused" : "live";
  document.documentElement.dataset.freshness = state;
  byId("banner").hidden = isOutage || !failing.length;
  if (failing.length) {
    const since = new Date(Math.min(...failing.map((source) => source.at)));
    const text = `This page is old: it is from ${localText(since)}. ${failing[0].problem}`;
    if (byId("banner").textContent !== text) byId("banner").textContent = text;
  }
  if (byId("live")) {
    byId("live").hidden = !refreshes();
    byId("live").textContent = LABELS[isPaused ? "paused" : state] ?? "";
    byId("live").setAttribute("aria-pressed", !isPaused);
  }
}

// Returns the document at `address`, or null after saying what is wrong with the source `name`.
// A source that may be slow has any time for its first answer.
export async function load(name, address, mayBeSlow = false) {
  if (!sources.has(name)) sources.set(name, { at: opened, took: mayBeSlow ? null : 0, limit: 30000 });
  const source = sources.get(name);
  const report = (problem) => {
    source.problem = problem;
    showFreshness();
  };
  const started = performance.now();
  const request = new AbortController();
  const timers = [
    source.took !== null && setTimeout(() => report(source.problem ?? SILENT), PATIENCE + 2 * source.took),
    // A connection may be lost without a word. The next has longer, in case the store is only slow.
    setTimeout(() => {
      source.limit *= 2;
      request.abort();
    }, source.limit),
  ];
  try {
    const response = await fetch(address, { signal: request.signal });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const [problem, health] = [page.getElementById("problem"), page.getElementById("health")];
    if (health && byId("health")) patchNode(byId("health"), health);
    if (!problem && (response.ok || page.getElementById("main"))) {
      Object.assign(source, { at: new Date(), took: performance.now() - started });
      report(null);
      return page;
    }
    const words = [...(problem?.children ?? [])].map((part) => part.textContent).join(". ");
    report(words || `The server answered with error ${response.status}.`);
  } catch {
    report(SILENT);
  } finally {
    timers.forEach(clearTimeout);
  }
  return null;
}

byId("live")?.addEventListener("click", () => {
  isPaused = !isPaused;
  showFreshness();
});
