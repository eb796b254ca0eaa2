// Evaluations of a model on new rows: its metrics beside those at training, and drift by column.

import { getJson, postJson } from "../../lib/api.js";
import { encodePath, h } from "../../lib/dom.js";
import {
  formatColumnName,
  formatCount,
  formatInterval,
  formatName,
  formatPercent,
  formatScore,
  getMetricFormatter,
} from "../../lib/format.js";
import {
  buildAsyncView,
  buildBar,
  buildCard,
  buildNotice,
  buildSectionHeader,
  buildStatusBadge,
  buildTimestamp,
  buildWarnings,
} from "../../ui/blocks.js";
import { buildField, buildForm, buildSelect, buildSubmitButton } from "../../ui/controls.js";
import { buildDatasetLink } from "../../ui/links.js";
import { buildLongTable, buildTable } from "../../ui/table.js";

const SHOWN_COLUMNS = 15;
const MAX_DATASETS = 50;
const WAIT_SECONDS = 30;

const formatMissingRates = ({ missing_rate, training_missing_rate }) =>
  missing_rate == null
    ? ""
    : `${formatPercent(training_missing_rate)} → ${formatPercent(missing_rate)}`;

const DRIFT_COLUMNS = [
  ["Column", ({ column }) => formatColumnName(column)],
  ["Missing", formatMissingRates, "muted wide"],
  ["Distance", ({ distance }) => formatScore(distance), "number"],
  ["Share of rows", ({ distance }) => buildBar(0, distance), "grow"],
];

function buildScore(name, score) {
  const format = getMetricFormatter(name);
  return score && [format(score.value), h("small", formatInterval(score.interval, format))];
}

function buildMetricsCard({ metrics, training_metrics, change }) {
  if (!metrics) return buildNotice("info", "No row has a target, so there are no metrics.");
  const columns = [
    ["Metric", formatName],
    ["New rows", (name) => buildScore(name, metrics.scores[name]), "number"],
    ["At training", (name) => buildScore(name, training_metrics?.scores[name]), "number"],
  ];
  const positiveClass =
    metrics.positive_class == null ? "" : ` The positive class is ${metrics.positive_class}.`;
  const header = {
    description: `On ${formatCount(metrics.rows, "row")}, with 95% intervals.${positiveClass}`,
    actions: change && buildStatusBadge(change.verdict),
  };
  return buildCard("Metrics", header, buildTable("Metrics", columns, Object.keys(metrics.scores)));
}

function buildDriftCard({ drift }) {
  const description =
    "The share of rows that would have to change to match training. It is 0 within sampling noise.";
  const table = buildLongTable("Drift by column", DRIFT_COLUMNS, drift, SHOWN_COLUMNS);
  return drift.length > 0 && buildCard("Drift by column", { description }, table);
}

async function loadEvaluation(jobId) {
  if (!jobId) return null;
  let job = await getJson(encodePath`jobs/${jobId}`);
  while (!job.finished_at && !job.warning)
    job = await getJson(encodePath`jobs/${jobId}`, { wait: WAIT_SECONDS });
  const { result, spec, created_at } = job;
  if (!result) return buildNotice("bad", job.error?.detail ?? job.warning ?? "It was cancelled.");
  return [
    buildSectionHeader("Latest evaluation", [
      buildDatasetLink(spec.dataset),
      ", ",
      buildTimestamp(created_at),
    ]),
    buildWarnings(result.warnings),
    buildMetricsCard(result),
    buildDriftCard(result),
  ];
}

export async function loadMonitoringTab(model) {
  const [datasets, jobs] = await Promise.all([
    getJson("datasets", { limit: MAX_DATASETS, columns: 0 }),
    getJson("jobs", { kind: "evaluation", tag: `model=${model.id}`, limit: 1 }),
  ]);
  const view = buildAsyncView(loadEvaluation, jobs.items[0]?.id);
  const options = datasets.items.map(({ id, name }) => [id, name]);
  const select = buildSelect(options, { name: "dataset", required: true });
  const submitEvaluation = async () => {
    const job = await postJson(encodePath`models/${model.id}/evaluations`, {
      dataset: select.value,
    });
    await view.reload(job.id);
  };
  const form = buildForm(
    submitEvaluation,
    buildField("Dataset", select, "Without the target column, only drift is measured."),
    h("div.actions", buildSubmitButton("Evaluate")),
  );
  return [buildCard("Evaluate on new rows", {}, form), view];
}
