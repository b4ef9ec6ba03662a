"use strict";
document.getElementById("rb-all")?.addEventListener("change", ({ target }) => {
  for (const box of target.form.querySelectorAll("input[name=id]")) box.checked = target.checked;
});
