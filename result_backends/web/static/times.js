// Times in the reader's own zone.

import { all, byId } from "./dom.js";

const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit" };
const DAY = { month: "short", day: "numeric" };

export function localText(date, form) {
  const now = new Date();
  const day = form === "clock" || date.toDateString() === now.toDateString() ? {} : DAY;
  const year = day === DAY && date.getFullYear() !== now.getFullYear() ? "numeric" : undefined;
  const second = form === "short" ? undefined : CLOCK.second;
  return date.toLocaleString([], { ...day, year, ...CLOCK, second });
}

export function localise(root) {
  for (const time of all("time", root)) {
    const date = new Date(time.dateTime);
    time.textContent = localText(date, time.dataset.form);
    time.title = date.toLocaleString([], { dateStyle: "full", timeStyle: "long" });
  }
  for (const when of all("[data-when]", root)) {
    if (/^\d{4}-.*(Z|[+-]\d\d:\d\d)$/.test(when.textContent)) {
      when.textContent = localText(new Date(when.textContent));
    }
  }
}

// The server reads a typed time in this zone.
byId("filters")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  formData.set("zone", Intl.DateTimeFormat().resolvedOptions().timeZone);
  formData.set("offset", -new Date().getTimezoneOffset());
});
