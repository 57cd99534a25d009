// The page is complete without this. It adds hiding a setting, readings under the pointer, and zoom.
"use strict";

for (const button of document.querySelectorAll(".legend button")) {
  button.addEventListener("click", () => {
    const hide = button.getAttribute("aria-pressed") === "true";
    button.setAttribute("aria-pressed", String(!hide));
    const marks = button.closest("section").querySelectorAll(`.plot .${button.dataset.setting}`);
    for (const mark of marks) mark.classList.toggle("hidden", hide);
  });
}

for (const picture of document.querySelectorAll(".exhibit img")) {
  picture.addEventListener("click", () => picture.parentElement.classList.toggle("large"));
}

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const cursor = element("div", { className: "cursor" });
const reading = element("div", { className: "reading" });

function read(plot, event) {
  const box = plot.getBoundingClientRect();
  const pointer = (1000 * (event.clientX - box.left)) / box.width;
  const curves = [...plot.querySelectorAll("[data-readings]:not(.hidden)")].map((curve) => {
    const [places, values] = JSON.parse(curve.dataset.readings);
    return { name: curve.classList[0], places, values };
  });
  const nearest = (places, to) => places.reduce((a, b) => (Math.abs(b - to) < Math.abs(a - to) ? b : a));
  const all = curves.flatMap((curve) => curve.places);
  if (!all.length) return;
  const place = nearest(all, pointer);
  const from = Number(plot.dataset.from);
  const x = from + ((Number(plot.dataset.to) - from) * place) / 1000;
  const heading = `${x.toLocaleString("en", { maximumSignificantDigits: 3 })} ${plot.dataset.unit}`;
  const rows = curves
    .filter(({ places }) => places[0] <= place && place <= places.at(-1))
    .map(({ name, places, values }) => ({ name, value: values[places.indexOf(nearest(places, place))] }))
    .sort((a, b) => b.value - a.value)
    .slice(0, 12)
    .map(({ name, value }) => {
      const row = element("div");
      const setting = plot.closest("section").querySelector(`.legend .${name}`).cloneNode(true);
      row.append(setting, element("b", { textContent: value }));
      return row;
    });
  reading.replaceChildren(element("small", { textContent: heading }), ...rows);
  cursor.style.left = `${place / 10}%`;
  plot.append(cursor);
  document.body.append(reading);
  const fits = event.clientX + reading.offsetWidth + 30 < innerWidth;
  reading.style.left = `${Math.max(4, fits ? event.clientX + 14 : event.clientX - reading.offsetWidth - 14)}px`;
  reading.style.top = `${Math.max(4, Math.min(event.clientY + 14, innerHeight - reading.offsetHeight - 4))}px`;
}

for (const plot of document.querySelectorAll(".plot[data-unit]")) {
  plot.addEventListener("pointermove", (event) => read(plot, event));
  plot.addEventListener("pointerleave", () => [cursor, reading].forEach((one) => one.remove()));
}
