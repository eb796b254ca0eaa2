// Two models side by side.

import { getAllItems, getChoices, getJson } from "../lib/api.js";
import { encodePath, h } from "../lib/dom.js";
import {
  formatBytes,
  formatCount,
  formatInterval,
  formatName,
  formatNumber,
  formatScaledKernels,
  formatTitle,
  getMetricFormatter,
} from "../lib/format.js";
import { hasRole } from "../lib/session.js";
import {
  buildAsyncView,
  buildCard,
  buildNotice,
  buildPageHeader,
  buildTimestamp,
} from "../ui/blocks.js";
import { buildClassCurves } from "../ui/curves.js";
import { buildAliasBadges, buildDatasetName, buildShortId } from "../ui/links.js";
import { buildPromoteButton } from "../ui/promote.js";
import { buildTable } from "../ui/table.js";

const TONES = ["first", "second"];
const SETTINGS = [
  "loss",
  "C",
  "p",
  "epsilon",
  "nu",
  "scale",
  "target_transform",
  "target_offset",
  "normalize",
  "centers",
  "class_weight",
  "group",
  "weight",
  "ignore",
  "seed",
];

const buildSwatch = (index) => h(`span.swatch.${TONES[index]}`);
const buildHeading = (model, index) => [buildSwatch(index), buildShortId(model.id)];
const haveSameTarget = (a, b) => a.task === b.task && a.spec.target === b.spec.target;

function haveSameEvaluationRows(...models) {
  const [a, b] = models.map(({ spec, lineage, metrics }) =>
    JSON.stringify([spec.evaluate.dataset ?? lineage.sha256 ?? spec.dataset, metrics?.rows]),
  );
  return a === b;
}

function buildSummaryCard(model, index, aliases) {
  const title = [
    buildSwatch(index),
    h("a", { href: encodePath`#/models/${model.id}` }, formatTitle(model.spec)),
    " ",
    buildAliasBadges(aliases, model.id),
  ];
  const description = [
    buildShortId(model.id),
    " · ",
    buildDatasetName(model.spec.dataset),
    " · ",
    buildTimestamp(model.created_at),
  ];
  return buildCard(title, { description, actions: buildPromoteButton(model) });
}

function buildScoresCard(models, comparable, { metrics: metricDefinitions }) {
  const isLowerBetter = (name) =>
    metricDefinitions.find((metric) => metric.name === name)?.lower_is_better;
  const scores = models.map(({ metrics }) => metrics?.scores ?? {});
  const names = [...new Set(scores.flatMap(Object.keys))];
  if (!names.length)
    return buildNotice("info", "Neither model was evaluated, so there are no scores.");
  const buildCell = (index) => (name) => {
    const [estimate, otherEstimate] = [scores[index][name], scores[1 - index][name]];
    if (!estimate) return formatNumber(null);
    const improvement = (estimate.value - otherEstimate?.value) * (isLowerBetter(name) ? -1 : 1);
    const format = getMetricFormatter(name);
    const isBetter =
      comparable &&
      name !== "inlier_rate" &&
      improvement > 0 &&
      format(estimate.value) !== format(otherEstimate.value);
    const areIntervalsDisjoint =
      isBetter &&
      (estimate.interval[0] > otherEstimate.interval[1] ||
        estimate.interval[1] < otherEstimate.interval[0]);
    const value = h(
      isBetter ? "strong" : "span",
      { className: areIntervalsDisjoint && "ahead" },
      format(estimate.value),
    );
    return [value, h("small", formatInterval(estimate.interval, format))];
  };
  const columns = [
    ["Metric", formatName],
    ...models.map((model, index) => [buildHeading(model, index), buildCell(index), "number"]),
  ];
  const description = comparable
    ? "The leader is bold, and green where the 95% intervals do not overlap."
    : "With 95% intervals.";
  return buildCard("Scores", { description }, buildTable("Scores", columns, names));
}

function formatSetting(value) {
  if (Array.isArray(value))
    return value.length > 5
      ? formatCount(value.length, "column")
      : value.join(", ") || formatNumber(null);
  if (value == null || typeof value === "number") return formatNumber(value);
  return typeof value === "string" ? value : JSON.stringify(value);
}

function buildSettingsCard(models) {
  const differs = (name) =>
    new Set(models.map(({ spec }) => JSON.stringify(spec[name] ?? null))).size > 1;
  const rows = [
    ["Kernels", (model) => formatScaledKernels(model.spec, model.n_kernels)],
    ...SETTINGS.filter(differs).map((name) => [
      h("code", name),
      ({ spec }) => formatSetting(spec[name]),
    ]),
    ["Support vectors", ({ solution }) => formatNumber(solution.support_vectors)],
    ["Duality gap", ({ solution }) => formatNumber(solution.duality_gap)],
    ["File size", ({ size }) => formatBytes(size)],
    ["Evaluation", ({ metrics }) => (metrics ? formatName(metrics.method) : "None")],
    ["Rows scored", ({ metrics }) => formatNumber(metrics?.rows)],
  ];
  const columns = models.map((model, index) => [
    buildHeading(model, index),
    ([, buildCell]) => buildCell(model),
  ]);
  const description = "Settings that are the same in both are left out.";
  return buildCard(
    "How they were made",
    { description },
    buildTable("Settings", [["Setting", ([name]) => name], ...columns], rows),
  );
}

async function loadCurves(models) {
  const diagnostics = await Promise.all(
    models.map(({ id }) => getJson(encodePath`models/${id}/diagnostics`)),
  );
  return buildClassCurves(diagnostics, TONES);
}

export async function loadComparePage({ query }) {
  const ids = [query.get("a"), query.get("b")];
  if (!ids.every(Boolean))
    return buildNotice(
      "info",
      h("h1.unseen", "Compare"),
      "Tick two ",
      h("a", { href: "#/models" }, "models"),
      " to compare them.",
    );
  const [choices, aliases, ...models] = await Promise.all([
    getChoices(),
    getAllItems("aliases"),
    ...ids.map((id) => getJson(encodePath`models/${id}`)),
  ]);
  const isSameTarget = haveSameTarget(...models);
  const evaluated = models.every(({ metrics }) => metrics);
  const comparable = isSameTarget && haveSameEvaluationRows(...models);
  const warning = isSameTarget
    ? "These models were scored on different rows, so a gap between their scores may come from the data."
    : "These models predict different things, so their scores cannot be compared.";
  return [
    buildPageHeader("Compare", { parent: ["Models", "#/models"] }),
    h(
      "div.grid",
      models.map((model, index) => buildSummaryCard(model, index, aliases)),
    ),
    evaluated && !comparable && buildNotice("warning", warning),
    h("div.grid", buildScoresCard(models, comparable, choices), buildSettingsCard(models)),
    isSameTarget &&
      evaluated &&
      models[0].classes &&
      hasRole("train") &&
      buildAsyncView(loadCurves, models),
  ];
}
