// The page is whole without this. It adds the values under the pointer, and hiding a run.
"use strict";

function element(tag, text) {
  const made = document.createElement(tag);
  made.textContent = text;
  return made;
}

function readoutRow(curve, [, steps, value]) {
  const row = element("div", "");
  const name = element("span", curve.dataset.label);
  name.className = "name";
  name.dataset.colour = curve.dataset.colour;
  row.append(name, " ", element("b", value), " ", element("small", steps));
  return row;
}

for (const plot of document.querySelectorAll(".plot")) {
  const cursor = plot.querySelector(".cursor");
  const readout = plot.querySelector(".readout");

  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const x = Math.min(100, Math.max(0, (100 * (event.clientX - box.left)) / box.width));
    const nearer = (one, other) => (Math.abs(one[0] - x) <= Math.abs(other[0] - x) ? one : other);
    const curves = [...plot.querySelectorAll(".curve:not(.off)")];
    readout.replaceChildren(...curves.map((curve) => readoutRow(curve, JSON.parse(curve.dataset.readings).reduce(nearer))));
    cursor.hidden = readout.hidden = curves.length === 0;
    cursor.style.left = readout.style.left = `${x}%`;
    readout.style.translate = `${-x}% 0`;
  });
  plot.addEventListener("pointerleave", () => {
    cursor.hidden = readout.hidden = true;
  });
}

for (const box of document.querySelectorAll("nav input")) {
  box.addEventListener("change", () => {
    for (const part of document.querySelectorAll(`[data-run="${box.value}"]`)) {
      part.classList.toggle("off", !box.checked);
    }
  });
}
