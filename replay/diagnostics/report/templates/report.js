"use strict";

const AXIS = {
  automargin: true, gridcolor: "#eef2f7", zeroline: false, zerolinecolor: "#cbd5e1", nticks: 6,
  title: { standoff: 4, font: { size: 11 } },
};
const STYLE = {
  font: { family: "Inter, system-ui, sans-serif", size: 11, color: "#64748b" },
  margin: { l: 8, r: 6, t: 6, b: 8, pad: 3 },
  hoverlabel: { bgcolor: "white", bordercolor: "#e2e8f0", font: { color: "#0f172a" }, namelength: 40 },
  showlegend: false,
  xaxis: AXIS,
  yaxis: AXIS,
};

const figures = new Map(
  [...document.querySelectorAll(".plot")].map((plot) => [plot, JSON.parse(plot.firstElementChild.textContent)]),
);
const hiddenRuns = new Set();

// A plot takes its size from its box, so those in closed sections and other tabs wait until they are shown.
function draw(within) {
  for (const plot of within.querySelectorAll(".plot")) {
    if (plot.closest("details:not([open]), [hidden]")) continue;
    const { data, layout } = figures.get(plot);
    const traces = data.map((trace) => ({ ...trace, visible: !hiddenRuns.has(trace.meta) }));
    const styled = { ...structuredClone(layout), template: { layout: STYLE } };
    Plotly.react(plot, traces, styled, { displayModeBar: false, responsive: true });
  }
  // A long completion scrolls, and would hide the token that it was chosen for.
  for (const token of within.querySelectorAll(".token.worst")) {
    const box = token.parentElement;
    if (token.offsetTop + token.offsetHeight > box.clientHeight) box.scrollTop = token.offsetTop - box.clientHeight / 2;
  }
}

function toggleRun(button) {
  const run = Number(button.dataset.toggle);
  const show = hiddenRuns.delete(run);
  if (!show) hiddenRuns.add(run);
  button.setAttribute("aria-pressed", show);
  for (const element of document.querySelectorAll(`[data-run="${run}"]`)) element.hidden = !show;
  draw(document);
}

function showTab(run) {
  for (const card of document.querySelectorAll(".card")) {
    if (!card.querySelector(`.pane[data-tab="${run}"]`)) continue;
    for (const pane of card.querySelectorAll(".pane")) pane.hidden = pane.dataset.tab !== run;
    for (const tab of card.querySelectorAll("button")) tab.setAttribute("aria-pressed", tab.dataset.tab === run);
    draw(card);
  }
}

for (const button of document.querySelectorAll("button[data-toggle]")) button.onclick = () => toggleRun(button);
for (const button of document.querySelectorAll("button[data-tab]")) button.onclick = () => showTab(button.dataset.tab);
for (const section of document.querySelectorAll("details.more")) section.ontoggle = () => draw(section);
draw(document);
