"use strict";
document.getElementById("rb-all")?.addEventListener("change", ({ target }) => {
  for (const box of target.form.querySelectorAll("input[name=id]")) box.checked = target.checked;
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
