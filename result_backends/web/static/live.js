// Live regions.
//
// While <main> has `data-refresh`, the page is fetched again, and each element with `data-live`
// takes the content of its namesake. One with `data-part` takes its content from that address.
// Within them, give an id to whatever can come, go or move. `data-follow` stays scrolled to its end.

import { all, byId, patch } from "./dom.js";
import { isWatched, load, refreshes, showFreshness } from "./freshness.js";
import { localise } from "./times.js";

const INTERVAL = 2000;
const main = byId("main");
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// By a region's id, a function that updates it in a way of its own.
export const updaters = new Map();

// Nothing may move between a press and its release, or the click would miss.
let press = null;

function newPress() {
  let release;
  return { released: new Promise((resolve) => (release = resolve)), release };
}

addEventListener("pointerdown", ({ button }) => {
  if (button === 0) press ??= newPress();
}, true);
for (const type of ["pointerup", "pointercancel", "pointermove", "contextmenu"]) {
  addEventListener(type, (event) => {
    if (!press || (type === "pointermove" && event.buttons)) return;
    setTimeout(press.release); // which is after the click
    press = null;
  }, true);
}

// Makes a change to the page, once no button is held down.
export async function whenReleased(change) {
  while (press) await press.released;
  return change();
}

export function update(region, fresh) {
  const isScrolledUp = (box) => box.scrollTop + box.clientHeight < box.scrollHeight - 4;
  const left = all("[data-follow]", region).filter(isScrolledUp);
  patch(region, fresh);
  follow(all("[data-follow]", region).filter((box) => !left.includes(box)));
}

function follow(boxes) {
  for (const box of boxes) box.scrollTop = box.scrollHeight;
}

async function refreshPage() {
  const page = await load("page", location.href);
  if (!page) return false;
  if ("outage" in main.dataset) location.reload();
  localise(page);
  for (const region of all("[data-live]:not(#health)")) {
    const fresh = page.getElementById(region.id);
    if (fresh) await whenReleased(() => (updaters.get(region.id) ?? update)(region, fresh));
  }
  if (!("refresh" in page.getElementById("main").dataset)) delete main.dataset.refresh;
  showFreshness();
  return true;
}

async function refreshPart(part) {
  const page = await load(part.id, part.dataset.part, true);
  if (!page) return false;
  localise(page);
  await whenReleased(() => update(part, page.body));
  return true;
}

// Returns the milliseconds that a step took, or null if it failed.
async function timed(step) {
  const started = performance.now();
  return (await step()) ? performance.now() - started : null;
}

// Repeats a step until it has worked on a page that no longer refreshes. A slow one rests longer.
async function repeat(step, took) {
  for (let isLast = !refreshes(); !isLast || took === null; ) {
    await pause(Math.max(INTERVAL, 4 * (took ?? 0)));
    isLast = !refreshes();
    took = isWatched() ? await timed(step) : null;
  }
}

export async function goLive() {
  follow(all("[data-follow]"));
  showFreshness();
  repeat(() => !refreshes() || refreshPage(), 0);
  const target = () => byId(location.hash.slice(1));
  const wasThere = target();
  await Promise.all(all("[data-part]").map(async (part) => {
    const step = () => refreshPart(part);
    repeat(step, await timed(step));
  }));
  if (!wasThere) target()?.scrollIntoView();
}
