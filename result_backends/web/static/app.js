// The server renders everything. This adds local times, live refresh and a few conveniences.

import { byId } from "./dom.js";
import "./list.js";
import { goLive } from "./live.js";
import { localise } from "./times.js";

byId("theme")?.addEventListener("click", () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
  localStorage.setItem("rb-theme", root.theme);
});

// This way of copying also works on a page that came over plain HTTP.
document.addEventListener("click", ({ target }) => {
  if (!target.dataset.copy) return;
  document.oncopy = ({ clipboardData }) => {
    clipboardData.setData("text/plain", JSON.parse(target.dataset.copy));
    return false;
  };
  target.textContent = document.execCommand("copy") ? "Copied" : "Cannot copy";
  document.oncopy = null;
});

localise(document);
if (byId("theme")) byId("theme").hidden = false;
goLive();
