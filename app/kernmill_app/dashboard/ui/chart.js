// Plots, drawn by Chart.js in the theme's colours.

import { h } from "../lib/dom.js";
import { formatNumber } from "../lib/format.js";

const { Chart } = window;
const colorCache = new Map();

/** Returns a getter for a CSS colour variable. Chart.js calls it on each draw, so themes apply. */
export const createColorGetter =
  (name, opacity = 1) =>
  () => {
    if (!colorCache.has(name)) {
      const probe = document.body.appendChild(h("span", { style: { color: `var(--${name})` } }));
      colorCache.set(name, getComputedStyle(probe).color);
      probe.remove();
    }
    return Chart.helpers.color(colorCache.get(name)).alpha(opacity).rgbString();
  };

export function repaintCharts() {
  colorCache.clear();
  Object.values(Chart.instances).forEach((chart) => chart.update());
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaintCharts);
document.fonts.addEventListener("loadingdone", repaintCharts);
Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false, locale: "en-US" });
Object.assign(Chart.defaults.font, { family: "Inter, system-ui, sans-serif", size: 11 });
Object.assign(Chart.defaults.plugins.tooltip, { displayColors: false, padding: 8 });
Chart.defaults.plugins.legend.display = false;

// A custom element, so that the chart is destroyed when it is removed from the DOM.
customElements.define(
  "km-plot",
  class extends HTMLElement {
    connectedCallback() {
      this.chart = new Chart(this.firstChild, this.config);
    }
    disconnectedCallback() {
      this.chart.destroy();
    }
  },
);

/** `format` formats the axis ticks and the tooltip values. */
export function buildAxis(title, { format = formatNumber, ticks, grid, ...overrides } = {}) {
  return {
    type: "linear",
    title: { display: Boolean(title), text: title, color: createColorGetter("muted") },
    ticks: {
      color: createColorGetter("muted"),
      maxTicksLimit: 6,
      maxRotation: 0,
      callback: format,
      ...ticks,
    },
    grid: { color: createColorGetter("line", 0.7), tickColor: "transparent", ...grid },
    border: { display: false },
    ...overrides,
  };
}

/** Builds an axis bounded by exactly `min` and `max`, with round ticks in between. */
export const buildBoundedAxis = (title, [min, max], { ticks, ...overrides } = {}) =>
  buildAxis(title, {
    ...(min < max && { min, max }),
    ticks: { includeBounds: false, ...ticks },
    ...overrides,
  });

/** Returns [min, max] of `values`, padded on both sides by the fraction `margin` of the range. */
export function computeExtent(values, margin = 0) {
  const [low, high] = [Math.min, Math.max].map((reducer) => values.reduce((a, b) => reducer(a, b)));
  return [low - margin * (high - low), high + margin * (high - low)];
}

export const zipPoints = (xs, ys) => xs.map((x, index) => ({ x, y: ys[index] }));

export const buildLineDataset = (data, tone = "first", overrides = {}) => ({
  type: "line",
  data,
  clip: 8,
  borderColor: createColorGetter(tone),
  backgroundColor: createColorGetter(tone),
  borderWidth: 2,
  borderJoinStyle: "round",
  pointRadius: 0,
  ...overrides,
});

/** Builds a dashed line that has no tooltip. */
export const buildReferenceLine = (xs, ys) =>
  buildLineDataset(zipPoints(xs, ys), "faint", {
    borderWidth: 1,
    borderDash: [4, 4],
    pointHoverRadius: 0,
    hideTooltip: true,
    order: 1,
  });

export const buildScatterDataset = (data, tone = "first") =>
  buildLineDataset(data, tone, {
    type: "scatter",
    pointRadius: 2.5,
    borderWidth: 0,
    backgroundColor: createColorGetter(tone, 0.5),
  });

/** A histogram, whose bins may differ in width. */
export const buildHistogramDataset = (edges, heights, tone, opacity, overrides) =>
  buildLineDataset(zipPoints(edges, [...heights, heights.at(-1)]), tone, {
    stepped: "before",
    fill: "origin",
    borderWidth: 0,
    pointHoverRadius: 0,
    backgroundColor: createColorGetter(tone, opacity),
    ...overrides,
  });

function describePoint({ chart, raw, parsed, dataset }) {
  if (raw.tooltipText) return raw.tooltipText;
  const lines = ["x", "y"].map((name) => {
    const { title, ticks } = chart.config.options.scales[name];
    return `${title.text ? `${title.text}: ` : ""}${ticks.callback(parsed[name])}`;
  });
  return dataset.label ? [dataset.label, ...lines] : lines;
}

/** `description` is the accessible name. A point's `tooltipText` overrides its tooltip. */
export function buildPlot(description, datasets, scales, type = "scatter") {
  const tooltip = {
    filter: ({ dataset }) => !dataset.hideTooltip,
    callbacks: { title: () => "", label: describePoint },
  };
  const options = {
    scales,
    interaction: { mode: "nearest", intersect: false },
    plugins: { tooltip },
  };
  const config = { type, data: { datasets }, options };
  return h("km-plot", { config }, h("canvas", { role: "img", ariaLabel: description }));
}

/** Entries are [tone, text]. */
export const buildLegend = (entries) =>
  h(
    "ul.legend",
    entries.map(([tone, text]) => h("li", h(`span.swatch.${tone}`), text)),
  );
