"use strict";

const figures = JSON.parse(document.getElementById("charts").textContent);
const waiting = new Set(document.querySelectorAll("[data-chart]"));
const options = {
  responsive: true,
  displaylogo: false,
  // Named one by one, because plotly's own set has a button that uploads the chart.
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};

function draw(element) {
  if (!waiting.delete(element)) return;
  const { data, layout } = figures[element.dataset.chart];
  layout.font.family = getComputedStyle(element).fontFamily;
  Plotly.newPlot(element, data, layout, options);
}

// A page may hold hundreds of charts, so all but the first are drawn as they come near the screen.
const watcher = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && draw(entry.target)),
  { rootMargin: "1200px" },
);
[...waiting].forEach((element, index) => (index < 12 ? draw(element) : watcher.observe(element)));
addEventListener("beforeprint", () => waiting.forEach(draw));
