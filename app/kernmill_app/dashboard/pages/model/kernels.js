// A model's kernel weights and column scales. Of up to a million kernels, the heaviest are fetched.

import { getJson } from "../../lib/api.js";
import { encodePath, h } from "../../lib/dom.js";
import {
  formatColumnName,
  formatCount,
  formatInterval,
  formatName,
  formatNumber,
  formatPercent,
  formatPrecise,
} from "../../lib/format.js";
import { buildBar, buildCard, buildDescriptionList, buildStat } from "../../ui/blocks.js";
import { buildAxis, buildLineDataset, buildPlot } from "../../ui/chart.js";
import { buildLongTable, buildTable, loadPagedTable } from "../../ui/table.js";

const MAX_FETCHED_KERNELS = 10_000;
const VISIBLE_ROWS = 15;
const PLOT_POINTS = 300;
const MAX_SCALED_KERNELS = 4;

const formatColumns = ({ columns }) => {
  if (!Array.isArray(columns))
    return columns === "all" ? "All columns" : (columns ?? "Gram matrix");
  return columns.length > 3
    ? formatCount(columns.length, "column")
    : columns.map(formatColumnName).join(", ");
};

function computeCumulativeShares(kernels) {
  let sum = 0;
  return kernels.map(({ share }) => (sum += share));
}

function buildCumulativeShareCard(cumulativeShares, kernelCount) {
  // Sample ranks at equal logarithmic spacing.
  const ranks = new Set(
    Array.from({ length: PLOT_POINTS + 1 }, (_, step) =>
      Math.round(cumulativeShares.length ** (step / PLOT_POINTS)),
    ),
  );
  const data = [...ranks].map((x) => ({
    x,
    y: cumulativeShares[x - 1],
    tooltipText: `The heaviest ${formatNumber(x)}: ${formatPercent(cumulativeShares[x - 1])}`,
  }));
  const afterBuildTicks = (scale) =>
    (scale.ticks = scale.ticks.filter(({ value }) => /^10*$/.test(value)));
  const scales = {
    x: buildAxis("Kernels, heaviest first", {
      type: "logarithmic",
      min: 1,
      max: cumulativeShares.length,
      afterBuildTicks,
    }),
    y: buildAxis("Share of the weight", {
      min: 0,
      max: 1,
      format: (share) => `${Math.round(100 * share)}%`,
      ticks: { stepSize: 0.25 },
    }),
  };
  const description =
    cumulativeShares.length < kernelCount
      ? `The heaviest ${formatNumber(cumulativeShares.length)} of ${formatNumber(kernelCount)}.`
      : "Their running total.";
  return buildCard(
    "How the weight is spread",
    { description },
    buildPlot("The running total of the kernels' shares", [buildLineDataset(data)], scales),
  );
}

function buildColumnSharesCard(kernels, kernelCount) {
  const shares = new Map();
  for (const kernel of kernels) {
    const key = JSON.stringify(kernel.columns);
    shares.set(key, {
      name: formatColumns(kernel),
      share: (shares.get(key)?.share ?? 0) + kernel.share,
    });
  }
  if (shares.size < 2 || shares.size === kernels.length) return null;
  const topColumns = [...shares.values()].sort((a, b) => b.share - a.share).slice(0, 7);
  const columns = [
    ["Columns", ({ name }) => name],
    [h("span.unseen", "Size"), ({ share }) => buildBar(0, share / topColumns[0].share), "grow"],
    ["Share", ({ share }) => formatPercent(share), "number"],
  ];
  const description =
    kernels.length < kernelCount
      ? `Summed over the heaviest ${formatNumber(kernels.length)} kernels.`
      : "Summed over their kernels.";
  return buildCard(
    "Heaviest columns",
    { description },
    h("div.rows.compact", buildTable("Heaviest columns", columns, topColumns)),
  );
}

/** Builds a table of columns by kernels, or returns null if no kernel has column scales. */
function buildScalesCard(allKernels) {
  const kernels = allKernels.filter(({ scales }) => scales).slice(0, MAX_SCALED_KERNELS);
  const scaleMaps = kernels.map(({ scales }) => new Map(Object.entries(scales)));
  // Kernels differ in units, so each one's scales are normalized to sum to its share.
  const totals = new Map();
  scaleMaps.forEach((scales, index) => {
    const sum = [...scales.values()].reduce((sum, scale) => sum + scale, 0) || 1;
    for (const [name, scale] of scales)
      totals.set(name, (totals.get(name) ?? 0) + (kernels[index].share * scale) / sum);
  });
  if (!totals.size) return null;
  const rows = [...totals].sort(([, a], [, b]) => b - a);
  const columns = [
    ["Column", ([name]) => formatColumnName(name)],
    [h("span.unseen", "Size"), ([, total]) => buildBar(0, total / rows[0][1]), "grow"],
    ...kernels.map(({ type }, index) => [
      formatName(type),
      ([name]) => formatPrecise(scaleMaps[index].get(name)),
      index ? "number wide" : "number",
    ]),
  ];
  const description =
    "Each multiplies a column's term in one kernel. The bar is their average, by the kernels' shares.";
  return buildCard(
    "Column scales",
    { description },
    h("div.rows.compact", buildLongTable("Column scales", columns, rows, VISIBLE_ROWS)),
  );
}

function buildSingleKernelCard({ type, columns, ...kernel }) {
  const parameters = ["gamma", "degree", "coef0", "power"].filter((name) => name in kernel);
  const rows = [
    ["Type", formatName(type)],
    ["Reads", formatColumns({ columns })],
    ...parameters.map((name) => [name, formatNumber(kernel[name])]),
  ];
  return buildCard(
    "One kernel",
    { description: "There are no kernel weights to learn." },
    buildDescriptionList(rows),
  );
}

export async function loadKernelsTab(model) {
  const [route, kernelCount] = [encodePath`models/${model.id}/kernels`, model.n_kernels];
  const { items } = await getJson(route, { limit: MAX_FETCHED_KERNELS });
  if (kernelCount === 1) return [buildSingleKernelCard(items[0]), buildScalesCard(items)];
  const cumulativeShares = computeCumulativeShares(items);
  const formatKernelsForShare = (share) => {
    const index = cumulativeShares.findIndex((sum) => sum >= share);
    return index < 0 ? `Over ${formatNumber(cumulativeShares.length)}` : formatNumber(index + 1);
  };
  const buildFoldRange = ({ share_over_folds: folds }) =>
    h("span.muted", formatInterval([folds.min, folds.max], formatPercent));
  const columns = [
    ["Kernel", (kernel) => kernel.name],
    [h("span.unseen", "Size"), ({ share }) => buildBar(0, share / items[0].share), "grow"],
    ["Share", ({ share }) => formatPercent(share), "number"],
    items[0].share_over_folds && ["Range over folds", buildFoldRange, "number wide"],
    ["Weight", ({ weight }) => formatPrecise(weight), "number wide"],
  ].filter(Boolean);
  const firstPage = {
    items: items.slice(0, VISIBLE_ROWS),
    next: kernelCount > VISIBLE_ROWS && VISIBLE_ROWS,
  };
  return [
    h(
      "div.grid.stats",
      buildStat("Kernels", formatNumber(kernelCount), "Weighted together"),
      buildStat("Half of the weight", formatKernelsForShare(0.5), "Kernels hold it"),
      buildStat("80% of the weight", formatKernelsForShare(0.8), "Kernels hold it"),
      model.spec.kernels[0].weight
        ? buildStat("Weights", "Fixed", "Shares count each kernel's variance")
        : buildStat("Weight norm, p", formatNumber(model.spec.p), "Nearer 1 keeps fewer"),
    ),
    kernelCount > VISIBLE_ROWS &&
      h(
        "div.grid",
        buildCumulativeShareCard(cumulativeShares, kernelCount),
        buildColumnSharesCard(items, kernelCount),
      ),
    buildCard(
      "Kernel weights",
      { description: "Heaviest first." },
      h("div.rows.compact", await loadPagedTable("Kernel weights", columns, route, {}, firstPage)),
    ),
    buildScalesCard(items),
  ];
}
