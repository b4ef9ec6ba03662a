// The list of tasks: selecting rows, and holding them still.

import { all, byId, patch } from "./dom.js";
import { load } from "./freshness.js";
import { update, updaters, whenReleased } from "./live.js";
import { localise } from "./times.js";

// Servers and proxies refuse a much longer address.
const LONGEST_QUERY = 3000;
// A page without the search box opens the list with this fragment.
const TO_SEARCH = "#search";

const ticks = () => all("input[type=checkbox][name=id]");

function showSelection() {
  const status = byId("selected");
  if (!status) return;
  const count = ticks().filter((tick) => tick.checked).length;
  const idle = !count && byId("list").elements.scope.value === "selected";
  status.textContent = count ? `${count} selected` : "";
  for (const button of all("#list button:not([title])")) button.disabled = idle;
  if (byId("all")) {
    byId("all").checked = count > 0 && count === ticks().length;
    byId("all").indeterminate = count > 0 && count < ticks().length;
  }
}

byId("list")?.addEventListener("change", ({ target }) => {
  if (target.id === "all") for (const tick of ticks()) tick.checked = target.checked;
  if (target.type === "checkbox") byId("list").elements.scope.value = "selected";
  showSelection();
});

// Whether the reader may be aiming at a row, so that none may move. A finger gives no warning.
function isChoosing(list) {
  if (!list.querySelector("tbody tr")) return false;
  const isBusy = list.querySelector("input:checked, :focus-visible") || list.parentNode.matches(":hover");
  const isCopying = !getSelection().isCollapsed && getSelection().containsNode(list, true);
  return Boolean(isBusy) || isCopying || matchMedia("(hover: none)").matches;
}

// Brings the state and the result of each row that `fresh` has up to date, and moves nothing.
function updateCells(fresh) {
  for (const row of all("tr[id]", fresh)) {
    for (const [n, cell] of [...(byId(row.id)?.cells ?? [])].entries()) {
      if (cell.matches(".tick, .task")) continue;
      for (const name of ["className", "title"]) cell[name] = row.cells[n][name];
      patch(cell, row.cells[n]);
    }
  }
}

// Asks for the rows that the list still holds, although they have left its page or its filter.
async function updateLeavers(list, rows) {
  const queries = [];
  for (const row of rows) {
    const param = `id=${encodeURIComponent(row.dataset.key)}&`;
    if (queries.at(-1)?.length + param.length < LONGEST_QUERY) queries.push(queries.pop() + param);
    else queries.push(param);
  }
  for (const query of queries) {
    const page = await load("page", `${list.dataset.rows}?${query}`);
    if (!page) return;
    localise(page);
    await whenReleased(() => updateCells(page));
  }
}

updaters.set("rows", async (list, fresh) => {
  const isHeld = isChoosing(list);
  const [rows, wanted] = [all("tr[id]", list), all("tr[id]", fresh).map((row) => row.id)];
  byId("held").hidden = !isHeld || String(rows.map((row) => row.id)) === String(wanted);
  if (isHeld) {
    updateCells(fresh);
    await updateLeavers(list, rows.filter((row) => !wanted.includes(row.id)));
  } else {
    update(list, fresh);
    showSelection();
  }
});

document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=checkbox]), select");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const links = all(".tasks .task > a");
  const at = links.findIndex((link) => link.closest("tr").contains(document.activeElement));
  if (event.key === "/" && byId("q")) byId("q").focus();
  else if (event.key === "/" && byId("to-tasks")) location.assign(byId("to-tasks").href + TO_SEARCH);
  else if (event.key === "j") links[at + 1]?.focus();
  else if (event.key === "k") links[at - 1]?.focus();
  else if (event.key === "x") links[at]?.closest("tr").querySelector("input")?.click();
  else return;
  event.preventDefault();
});

showSelection();
if (location.hash === TO_SEARCH) {
  history.replaceState(history.state, "", location.pathname + location.search);
  byId("q")?.focus();
}
