// Feature importance, with effect curves for an additive model and support vectors otherwise.

import { getJson, postJson } from "../../lib/api.js";
import { encodePath, h, setChildren } from "../../lib/dom.js";
import {
  formatColumnName,
  formatCount,
  formatInlineName,
  formatInterval,
  formatNumber,
  formatPercent,
  formatScore,
} from "../../lib/format.js";
import { hasRole } from "../../lib/session.js";
import {
  buildAsyncView,
  buildBar,
  buildCard,
  buildNotice,
  renderInlineCode,
} from "../../ui/blocks.js";
import { buildField, buildForm, buildSelect, buildSubmitButton } from "../../ui/controls.js";
import { buildLongTable, loadPagedTable } from "../../ui/table.js";
import { loadEffects } from "./effects.js";
import { buildSupportVectorColumns } from "./support.js";

const VISIBLE_ROWS = 10;
const MAX_COLUMNS = 200;

/** `unit` is "column" or "view", which is also the key of each item's name. */
function buildImportanceCard({ method, metric, rows, items, total }, unit = "column") {
  const maxImportance = items.reduce((max, item) => Math.max(max, item.importance), 0);
  const permuted = method === "permutation";
  const hasRelevance = items.some((item) => "relevance" in item);
  const columns = [
    unit === "view"
      ? ["View", (item) => item.view]
      : ["Column", (item) => formatColumnName(item.column)],
    [
      h("span.unseen", "Size"),
      (item) => buildBar(0, Math.max(item.importance, 0) / maxImportance),
      "grow",
    ],
    [permuted ? "Loss" : "Mean effect", (item) => formatScore(item.importance), "number"],
    permuted && [
      "95% interval",
      (item) => h("span.muted", item.interval ? formatInterval(item.interval) : "–"),
      "number wide",
    ],
    hasRelevance && ["Relevance", (item) => formatPercent(item.relevance), "number"],
  ].filter(Boolean);
  const truncationNote =
    total > items.length
      ? ` The first ${formatNumber(items.length)} of ${formatNumber(total)}.`
      : "";
  const description = permuted
    ? `How much worse ${formatInlineName(metric)} gets when a ${unit} is shuffled, on ${formatCount(rows, "held-out row")}. It is an estimate.${truncationNote}`
    : `The mean size of each column's exact contribution to the score.${truncationNote}`;
  const relevanceNote = hasRelevance ? " Relevance is its share of the kernels' scales." : "";
  const columnTitle = permuted ? "Permutation importance" : "Importance";
  const title = unit === "view" ? "Importance of each view" : columnTitle;
  return buildCard(
    title,
    { description: description + relevanceNote },
    h("div.rows.compact", buildLongTable(title, columns, items, VISIBLE_ROWS)),
  );
}

const buildImportanceCards = (importance) => [
  importance.views && buildImportanceCard({ method: "permutation", ...importance.views }, "view"),
  buildImportanceCard(importance),
];

/** A form that computes permutation importance, for a model that has none stored. */
async function loadImportanceForm(model) {
  const description =
    "This model's job did not measure it. That takes rows that the model has not learned from.";
  const query = { limit: 50, columns: MAX_COLUMNS };
  const datasets = hasRole("train") ? (await getJson("datasets", query)).items : [];
  const requiredColumn = model.spec.target ?? model.columns[0];
  const holdoutCandidates = datasets.filter(
    ({ sha256, columns, n_columns }) =>
      !Object.values(model.lineage.datasets).includes(sha256) &&
      (n_columns > MAX_COLUMNS || columns.some(({ name }) => name === requiredColumn)),
  );
  const picker = buildSelect(
    [["", "Choose a dataset"], ...holdoutCandidates.map(({ id, name }) => [id, name])],
    {
      required: true,
    },
  );
  const measureImportance = async () =>
    setChildren(
      container,
      buildImportanceCards(
        await postJson(encodePath`models/${model.id}/importance`, { dataset: picker.value }),
      ),
    );
  const content = holdoutCandidates.length
    ? buildForm(
        measureImportance,
        h("div.actions", buildField("Held-out rows", picker), buildSubmitButton("Measure")),
      )
    : h("p.muted", renderInlineCode('Upload such rows, or train again with `"importance": true`.'));
  const container = h("div.stack", buildCard("Permutation importance", { description }, content));
  return container;
}

async function loadImportance(model) {
  return buildImportanceCards(
    await getJson(encodePath`models/${model.id}/importance`, { limit: 1000 }),
  );
}

async function loadSupportVectors(model) {
  const route = encodePath`models/${model.id}/support-vectors`;
  const firstPage = await getJson(route, { limit: VISIBLE_ROWS });
  const list = await loadPagedTable(
    "Support vectors",
    buildSupportVectorColumns(firstPage.items, 8, formatScore),
    route,
    {},
    firstPage,
  );
  const description = `The training rows that count most in its scores, of ${formatNumber(firstPage.total)}.`;
  return list && buildCard("Most influential support vectors", { description }, list);
}

export function buildExplanationTab(model, capabilities) {
  if (capabilities.additive)
    return [
      hasRole("train") && buildAsyncView(loadEffects, model),
      buildAsyncView(loadImportance, model),
    ];
  const reasons =
    capabilities.by === "column" ? " The tab Try it gives each column's exact part of a score." : "";
  const message = `This model's kernels mix columns, so no column has a curve of its own.${reasons} For exact curves, train with the goal Explainable.`;
  return [
    buildNotice("info", message),
    capabilities.importance && buildAsyncView(loadImportance, model),
    capabilities.importance !== "permutation" && buildAsyncView(loadImportanceForm, model),
    hasRole("train") && buildAsyncView(loadSupportVectors, model),
  ];
}
