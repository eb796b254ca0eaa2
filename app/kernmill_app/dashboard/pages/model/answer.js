// One prediction, and the additive contributions to its score.

import { h } from "../../lib/dom.js";
import {
  createFixedFormatter,
  formatCell,
  formatColumnName,
  formatInterval,
  formatNumber,
  formatPercent,
  formatPrecise,
  formatSigned,
  formatTitle,
} from "../../lib/format.js";
import { buildBar, buildCard, buildWarnings } from "../../ui/blocks.js";
import { buildLegend, computeExtent } from "../../ui/chart.js";
import { buildTable } from "../../ui/table.js";
import { buildSupportVectorColumns } from "./support.js";

const MAX_CLASSES = 5;
export const COVERAGE = 0.9;

function formatPrediction({ task }, prediction) {
  if (task === "one_class") return prediction > 0 ? "Inlier" : "Outlier";
  return task === "regression" ? formatPrecise(prediction) : String(prediction);
}

function buildProbabilityTable(classes, probabilities, prediction) {
  const rankedClasses = classes
    .map((label, index) => [label, probabilities[index]])
    .sort((a, b) => b[1] - a[1]);
  const columns = [
    ["Class", ([label]) => String(label)],
    [
      h("span.unseen", "Size"),
      ([label, probability]) => buildBar(0, probability, label === prediction ? "solid" : "faint"),
      "grow",
    ],
    ["Probability", ([, probability]) => formatPercent(probability), "number"],
  ];
  return h(
    "div.rows.compact",
    buildTable("Probabilities", columns, rankedClasses.slice(0, MAX_CLASSES)),
  );
}

function getDirectionLabels({ task }, explanation) {
  if (task === "classification")
    return [`Towards ${explanation.class}`, `Towards ${explanation.against}`];
  return task === "regression" ? ["Raises it", "Lowers it"] : ["More usual", "More unusual"];
}

function describeContributions({ by, background, units, target_offset: offset }) {
  const sentences = [`Each ${by}'s exact part of the score.`];
  if (background) {
    const reference =
      background.of === "zeros"
        ? "the empty row"
        : `the cells of ${formatNumber(background.rows)} ${background.of}`;
    sentences.push(`They are Shapley values, relative to ${reference}.`);
  }
  if (units === "log_target") {
    const addend = offset ? ` plus ${formatPrecise(offset)}` : "";
    sentences.push(`The score is the logarithm of the prediction${addend}.`);
  }
  return sentences.join(" ");
}

function buildWordsCard([name, words]) {
  const columns = [
    ["Word", ([word]) => word],
    ["Adds", ([, value]) => formatSigned(value), "number"],
  ];
  const rankedWords = Object.entries(words).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
  return buildCard(
    `Words in ${name}`,
    { description: "The words that make up most of this column's part." },
    h("div.rows.compact", buildTable(`Words in ${name}`, columns, rankedWords)),
  );
}

/** A waterfall: each bar starts where the one above it ends. */
function buildContributionsCard(model, row, explainResponse) {
  const { by } = explainResponse;
  const [explanation] = explainResponse.explanations;
  const { base, contributions, rest } = explanation;
  const buildLabel = (name) => [
    by === "view" && name === "all" ? "All columns" : formatColumnName(name),
    by === "column" && h("span.muted", ` = ${formatCell(row.get(name), "missing")}`),
  ];
  const terms = Object.entries(contributions)
    .sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]))
    .map(([name, value]) => [buildLabel(name), value]);
  if (Math.abs(rest) > 1e-9 * Math.abs(explanation.score - base))
    terms.push([h("span.muted", `Other ${by}s`), rest]);
  const maxMagnitude = Math.max(
    ...[base, explanation.score, ...terms.map(([, value]) => value)].map(Math.abs),
  );
  const [formatTotal, formatChange] = [
    createFixedFormatter(maxMagnitude),
    createFixedFormatter(maxMagnitude, "exceptZero"),
  ];
  let sum = base;
  const steps = terms.map(([name, value]) => ({
    name,
    from: sum,
    to: (sum += value),
    text: formatChange(value),
  }));
  const buildTotalRow = (name, value) => ({
    name: h("strong", name),
    from: value,
    to: value,
    text: h("strong", formatTotal(value)),
    tone: "mark",
  });
  const lines = [buildTotalRow("Base", base), ...steps, buildTotalRow("Score", explanation.score)];
  const [low, high] = computeExtent(lines.map(({ to }) => to));
  const normalize = (value) => (value - low) / (high - low);
  const columns = [
    ["Part", ({ name }) => name],
    [
      h("span.unseen", "Size"),
      ({ from, to, tone }) =>
        buildBar(normalize(from), normalize(to), tone ?? (to < from ? "second" : "first")),
      "grow",
    ],
    ["Adds", ({ text }) => text, "number"],
  ];
  const [positiveLabel, negativeLabel] = getDirectionLabels(model, explanation);
  return buildCard(
    "Why",
    { description: describeContributions(explainResponse) },
    buildLegend([
      ["first", positiveLabel],
      ["second", negativeLabel],
    ]),
    h("div.rows.compact", buildTable("Contributions", columns, lines)),
  );
}

function buildSupportVectorsCard(vectors) {
  const description = "The training rows that move this score most.";
  return buildCard(
    "Influential support vectors",
    { description },
    buildTable("Support vectors", buildSupportVectorColumns(vectors, 3, formatSigned), vectors),
  );
}

/** `predictResponse` and `explainResponse` are the API's responses for `row`. */
export function buildPredictionResult(model, row, predictResponse, explainResponse) {
  const [[prediction], [explanation]] = [predictResponse.predictions, explainResponse.explanations];
  const caption =
    model.task === "one_class" ? "This row is an" : `Predicted ${formatTitle(model.spec)}`;
  const bounds = predictResponse.intervals?.[0];
  const hasContributions = explainResponse.by === "column" || model.n_kernels > 1;
  return [
    h(
      "section.card",
      h("div", h("h2.caption", caption), h("strong.verdict", formatPrediction(model, prediction))),
      bounds &&
        h("p.muted", `${100 * COVERAGE}% interval: ${formatInterval(bounds, formatPrecise)}`),
      buildWarnings(predictResponse.warnings),
      predictResponse.probabilities &&
        buildProbabilityTable(model.classes, predictResponse.probabilities[0], prediction),
    ),
    hasContributions && buildContributionsCard(model, row, explainResponse),
    ...Object.entries(explanation.words ?? {}).map(buildWordsCard),
    explanation.support_vectors?.length > 0 && buildSupportVectorsCard(explanation.support_vectors),
  ];
}
