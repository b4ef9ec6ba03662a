// Keeps #rb-live up to date. A slow answer is asked for less often.
"use strict";
(async () => {
  const [region, stale] = ["rb-live", "rb-stale"].map((id) => document.getElementById(id));
  // Each page has another CSRF token, which is no news.
  const news = (element) => element.innerHTML.replace(/name="csrfmiddlewaretoken" value="\w+"/g, "");
  let isPressed = false;
  addEventListener("pointerdown", () => (isPressed = true), true);
  for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
    addEventListener(type, () => setTimeout(() => (isPressed = false)), true);
  }

  async function fetchRegion() {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(15000) });
      return new DOMParser().parseFromString(await response.text(), "text/html").getElementById("rb-live");
    } catch {
      return null;
    }
  }

  for (let took = 0; ; ) {
    await new Promise((resolve) => setTimeout(resolve, Math.max(2000, Math.min(4 * took, 30000))));
    if (document.hidden) continue;
    const started = performance.now();
    const fresh = await fetchRegion();
    took = performance.now() - started;
    stale.hidden = Boolean(fresh);
    const selection = getSelection();
    const isInUse = isPressed || (!selection.isCollapsed && region.contains(selection.anchorNode));
    if (!fresh || isInUse || news(fresh) === news(region)) continue;
    const focused = region.contains(document.activeElement) && document.activeElement.id;
    region.replaceChildren(...fresh.childNodes);
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  }
})();
