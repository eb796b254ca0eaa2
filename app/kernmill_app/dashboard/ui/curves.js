// ROC, precision-recall and calibration plots, of one model or of two together.

import { h, setChildren } from "../lib/dom.js";
import { formatCount, formatPercent, formatScore } from "../lib/format.js";
import { buildCard, buildSectionHeader } from "./blocks.js";
import { buildAxis, buildLineDataset, buildPlot, buildReferenceLine, zipPoints } from "./chart.js";
import { buildField, buildSelect } from "./controls.js";

const buildUnitAxis = (title) => buildAxis(title, { min: 0, max: 1, ticks: { stepSize: 0.25 } });

function buildPanel(title, description, datasets, x, y) {
  return buildCard(
    title,
    { description },
    buildPlot(`${title}. ${description}`, datasets, { x: buildUnitAxis(x), y: buildUnitAxis(y) }),
  );
}

function buildCalibrationLine({ calibration: { predicted, observed, rows }, tone }) {
  const formatTooltip = (bin) => [
    `Predicted ${formatPercent(predicted[bin])}, observed ${formatPercent(observed[bin])}`,
    formatCount(rows[bin], "row"),
  ];
  const data = zipPoints(predicted, observed).map((point, bin) => ({
    ...point,
    tooltipText: formatTooltip(bin),
  }));
  const pointRadius = rows.map((rowCount) => 2 + 4 * Math.sqrt(rowCount / Math.max(...rows)));
  return buildLineDataset(data, tone, { pointRadius, borderWidth: 1.5 });
}

/** Each entry is one class of a model's diagnostics, with a `tone` and its `share` of the rows. */
function buildPanels(entries) {
  const formatValues = (name) => entries.map((entry) => formatScore(entry[name])).join(" and ");
  const buildLines = (name, x, y) =>
    entries.map((entry) => buildLineDataset(zipPoints(entry[name][x], entry[name][y]), entry.tone));
  const calibrated = entries.filter((entry) => entry.calibration);
  const { share, label } = entries[0];
  return h(
    "div.grid.thirds",
    buildPanel(
      "ROC",
      `Area for class ${label}: ${formatValues("roc_auc")}`,
      [
        ...buildLines("roc", "false_positive_rate", "true_positive_rate"),
        buildReferenceLine([0, 1], [0, 1]),
      ],
      "False positive rate",
      "True positive rate",
    ),
    buildPanel(
      "Precision and recall",
      `Average precision: ${formatValues("average_precision")}`,
      [
        ...buildLines("precision_recall", "recall", "precision"),
        buildReferenceLine([0, 1], [share, share]),
      ],
      "Recall",
      "Precision",
    ),
    calibrated.length > 0 &&
      buildPanel(
        "Calibration",
        "Larger dots hold more rows",
        [...calibrated.map(buildCalibrationLine), buildReferenceLine([0, 1], [0, 1])],
        "Predicted probability",
        "Observed share",
      ),
  );
}

/** Plots each model's `diagnostics` in its tone, with a class selector if there are several. */
export function buildClassCurves(diagnostics, tones) {
  const createEntryFinder = (label) => (modelDiagnostics, index) => {
    const entry = modelDiagnostics.classes.find((entry) => entry.label === label);
    return entry && { ...entry, tone: tones[index], share: entry.rows / modelDiagnostics.rows };
  };
  const labels = diagnostics[0].classes
    .map(({ label }) => label)
    .filter((label) => diagnostics.every(createEntryFinder(label)));
  if (!labels.length) return null;
  const container = h("div");
  const showClass = (label) =>
    setChildren(container, buildPanels(diagnostics.map(createEntryFinder(label))));
  showClass(labels[0]);
  if (labels.length === 1) return container;
  const picker = buildSelect(labels, { onchange: () => showClass(labels[picker.selectedIndex]) });
  return [
    buildSectionHeader("One class against the rest", null, buildField("Class", picker)),
    container,
  ];
}
