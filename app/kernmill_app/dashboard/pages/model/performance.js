// A model's performance on held-out rows.

import { getJson } from "../../lib/api.js";
import { encodePath, h } from "../../lib/dom.js";
import {
  formatCount,
  formatInterval,
  formatMetricName,
  formatName,
  formatNumber,
  formatPercent,
  formatScore,
  formatSigned,
  getMetricFormatter,
} from "../../lib/format.js";
import { hasRole } from "../../lib/session.js";
import {
  buildAsyncView,
  buildCard,
  buildEmptyState,
  buildStat,
  buildStatusBadge,
  buildWarnings,
  renderInlineCode,
} from "../../ui/blocks.js";
import {
  buildAxis,
  buildBoundedAxis,
  buildHistogramDataset,
  buildPlot,
  buildReferenceLine,
  buildScatterDataset,
  computeExtent,
  zipPoints,
} from "../../ui/chart.js";
import { buildClassCurves } from "../../ui/curves.js";
import { buildLongTable, buildTable } from "../../ui/table.js";

const MAX_MATRIX_CLASSES = 12;

/** Builds the model's four summary statistics. */
export function buildSummaryStats({ metrics, solution, spec, n_kernels }) {
  const convergence = solution.converged ? "Converged" : "Stopped early";
  const buildSupportStat = (note) =>
    buildStat("Support vectors", formatNumber(solution.support_vectors), note);
  if (!metrics) {
    return h(
      "div.grid.stats",
      buildStat("Duality gap", formatNumber(solution.duality_gap), convergence),
      buildStat("Objective", formatNumber(solution.objective), "Of the dual problem"),
      buildStat(
        "Kernels",
        formatNumber(n_kernels),
        n_kernels > 1 ? "Weighted together" : "No weights to learn",
      ),
      buildSupportStat("Rows that it rests on"),
    );
  }
  const { metric, baseline } = metrics;
  const format = getMetricFormatter(metric);
  return h(
    "div.grid.stats",
    buildStat(
      formatMetricName(metric, metrics.positive_class),
      format(metrics.value),
      `95% interval: ${formatInterval(metrics.interval, format)}`,
    ),
    baseline
      ? buildStat("Baseline", format(baseline.value), `Always ${baseline.name}`)
      : buildStat("Expected", formatScore(1 - spec.nu), `As nu is ${formatNumber(spec.nu)}`),
    buildStat(
      "Rows scored",
      formatNumber(metrics.rows),
      metrics.time ? `Later rows, by ${metrics.time}` : formatName(metrics.method),
    ),
    buildSupportStat(`${convergence} at a gap of ${formatNumber(solution.duality_gap)}`),
  );
}

function buildScoresCard({ scores, baseline, positive_class: positiveClass }) {
  const columns = [
    ["Metric", (name) => formatMetricName(name, positiveClass)],
    ["Model", (name) => h("strong", getMetricFormatter(name)(scores[name].value)), "number"],
    [
      "95% interval",
      (name) => h("span.muted", formatInterval(scores[name].interval, getMetricFormatter(name))),
      "number wide",
    ],
    ["Baseline", (name) => getMetricFormatter(name)(baseline.scores[name]?.value), "number"],
  ];
  return buildCard("Scores", {}, buildTable("Scores", columns, Object.keys(scores)));
}

function buildBaselinesCard({ metric, baseline, comparisons }) {
  const allComparisons = [
    ["Baseline", baseline],
    ...Object.entries(comparisons).map(([name, comparison]) => [formatName(name), comparison]),
  ];
  const buildDifferenceCell = ([, comparison]) => [
    formatSigned(comparison.difference),
    h("small", formatInterval(comparison.interval, formatSigned)),
  ];
  const columns = [
    ["Rival", ([name]) => name],
    ["Its score", ([, comparison]) => getMetricFormatter(metric)(comparison.value), "number"],
    ["Model's lead", buildDifferenceCell, "number wide"],
    ["Model is", ([, comparison]) => buildStatusBadge(comparison.verdict), "number"],
  ];
  const description = `${formatName(metric)} on the same rows, in paired tests at 95%.`;
  return buildCard(
    "Against simpler models",
    { description },
    buildTable("Rivals", columns, allComparisons),
  );
}

function buildConfusionMatrixCard(classes, matrix) {
  const createHeadingBuilder = (scope) => (label) =>
    h("th", { scope, title: label }, String(label));
  const buildRow = (counts, actual) => {
    const total = counts.reduce((sum, count) => sum + count, 0) || 1;
    const buildCell = (count, predicted) => {
      const style = {
        "--share": count / total,
        "--tone": `var(--${actual === predicted ? "first" : "second"})`,
      };
      const title = `${formatPercent(count / total)} of ${classes[actual]} were called ${classes[predicted]}`;
      return h(count ? "td" : "td.none", { style, title }, formatNumber(count));
    };
    return h("tr", createHeadingBuilder("row")(classes[actual]), counts.map(buildCell));
  };
  const head = h(
    "thead",
    h("tr", h("th", h("span.unseen", "Actual")), classes.map(createHeadingBuilder("col"))),
  );
  const style = { "--classes": classes.length };
  const description = "Rows are the actual classes, and columns the predicted.";
  return buildCard(
    "Confusion matrix",
    { description },
    h(
      "div.matrix",
      h("table", { ariaLabel: "Confusion matrix", style }, head, h("tbody", matrix.map(buildRow))),
    ),
  );
}

/** Used instead of the confusion matrix above MAX_MATRIX_CLASSES classes. */
function buildMisclassificationsCard(classes, matrix) {
  const cells = matrix.flatMap((counts, actual) =>
    counts.map((rows, predicted) => ({ rows, actual, predicted })),
  );
  const misclassifications = cells
    .filter((cell) => cell.rows && cell.actual !== cell.predicted)
    .sort((a, b) => b.rows - a.rows);
  const columns = [
    ["Actual", ({ actual }) => String(classes[actual])],
    ["Predicted", ({ predicted }) => String(classes[predicted])],
    ["Rows", ({ rows }) => formatNumber(rows), "number"],
  ];
  const description = `The largest cells off the diagonal of the confusion matrix, of ${classes.length} classes.`;
  return buildCard(
    "Commonest mistakes",
    { description },
    misclassifications.length
      ? buildLongTable("Mistakes", columns, misclassifications, 6)
      : h("p.muted", "There were none."),
  );
}

function buildPerClassCard(entries) {
  const columns = [
    ["Class", ({ label }) => String(label)],
    ["Rows", ({ rows }) => formatNumber(rows), "number"],
    ...["precision", "recall", "f1"].map((name) => [
      formatName(name),
      (entry) => formatScore(entry[name]),
      "number",
    ]),
  ];
  return buildCard("By class", {}, buildLongTable("By class", columns, entries, 6));
}

function buildHistogramCard(title, description, name, { edges, rows }) {
  const scales = {
    x: buildBoundedAxis(name, computeExtent(edges)),
    y: buildAxis("Rows", { min: 0, ticks: { precision: 0 } }),
  };
  const datasets = [
    buildHistogramDataset(edges, rows, "first", 0.6),
    buildReferenceLine([0, 0], [0, Math.max(...rows)]),
  ];
  return buildCard(title, { description }, buildPlot(`${title}. ${description}`, datasets, scales));
}

function buildRegressionPlots({ points: { actual, predicted }, residuals }) {
  const bounds = computeExtent(predicted, 0.04);
  const buildScatterCard = (title, description, name, ys, referenceYs) =>
    buildCard(
      title,
      { description },
      buildPlot(
        `${title}. ${description}`,
        [buildScatterDataset(zipPoints(predicted, ys)), buildReferenceLine(bounds, referenceYs)],
        {
          x: buildBoundedAxis("Predicted", bounds),
          y: buildBoundedAxis(name, computeExtent([...ys, ...referenceYs], 0.04)),
        },
      ),
    );
  const errors = actual.map((value, row) => value - predicted[row]);
  return h(
    "div.grid.thirds",
    buildScatterCard(
      "Actual and predicted",
      formatCount(actual.length, "held-out row"),
      "Actual",
      actual,
      bounds,
    ),
    buildScatterCard("Residuals", "Actual less predicted", "Residual", errors, [0, 0]),
    buildHistogramCard("Spread of residuals", "All held-out rows", "Residual", residuals),
  );
}

async function loadDiagnosticPlots(model) {
  const diagnostics = await getJson(encodePath`models/${model.id}/diagnostics`);
  if (diagnostics.regression) return buildRegressionPlots(diagnostics.regression);
  if (diagnostics.scores)
    return buildHistogramCard(
      "Held-out scores",
      "A row below 0 is an outlier.",
      "Score",
      diagnostics.scores,
    );
  return buildClassCurves([diagnostics], ["first"]);
}

export function buildPerformanceTab(model) {
  const { metrics, classes } = model;
  const summary = [buildSummaryStats(model), buildWarnings(model.warnings)];
  if (!metrics) {
    const text = renderInlineCode(
      "No rows were held out. To get scores, train again with `evaluate` left at its default.",
    );
    return [summary, h("div.card", buildEmptyState("activity", "Not evaluated", text))];
  }
  const cards = metrics.baseline ? [buildScoresCard(metrics), buildBaselinesCard(metrics)] : [];
  const buildConfusionCard =
    classes?.length > MAX_MATRIX_CLASSES ? buildMisclassificationsCard : buildConfusionMatrixCard;
  const columns = classes
    ? [
        h("div.stack", cards),
        h(
          "div.stack",
          buildConfusionCard(classes, metrics.confusion_matrix),
          buildPerClassCard(metrics.per_class),
        ),
      ]
    : cards;
  return [
    summary,
    hasRole("train") && buildAsyncView(loadDiagnosticPlots, model),
    h("div.grid.optional", columns),
  ];
}
