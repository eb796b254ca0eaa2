// A stump-kernel model, displayed as a weighted ensemble of decision stumps.

import { downloadFile, getJson } from "../../lib/api.js";
import { encodePath, h, setChildren } from "../../lib/dom.js";
import {
  describePositiveScore,
  formatColumnName,
  formatCount,
  formatExact,
  formatNumber,
  formatPrecise,
  formatSigned,
} from "../../lib/format.js";
import { buildAsyncView, buildBar, buildCard, buildSectionHeader } from "../../ui/blocks.js";
import { buildLegend } from "../../ui/chart.js";
import { buildButton, buildField, buildSearchBox, buildSelect } from "../../ui/controls.js";
import { buildLongTable } from "../../ui/table.js";

const MAX_FETCHED_STUMPS = 50_000;
const VISIBLE_ROWS = 15;

function describeStump({ column, feature, level, low, high }) {
  const name = h("strong", formatColumnName(column));
  if (feature === "level") return [name, ` is ${level}`];
  if (feature === "missing") return [name, " is missing"];
  const subject = [name, feature !== "value" && ` (${level ?? feature})`];
  if (low == null) return [subject, `, for each unit up to ${formatExact(high)}`];
  if (high == null) return [subject, `, for each unit over ${formatExact(low)}`];
  return [
    subject,
    " > ",
    h("var", "t"),
    h("span.muted", `, from ${formatExact(low)} to ${formatExact(high)}`),
  ];
}

function buildStumpsCard(model, { items, total, bias, class: label }) {
  const sortedStumps = items.sort((a, b) => b.weight - a.weight);
  const buildWeightBar = ({ weight, direction }) =>
    buildBar(
      0.5,
      0.5 + (direction * weight) / sortedStumps[0].weight / 2,
      direction > 0 ? "first" : "second",
    );
  const columns = [
    ["Stump", describeStump],
    [h("span.unseen", "Size"), buildWeightBar, "grow wide"],
    ["Vote", ({ direction }) => (direction > 0 ? "+1" : "−1"), "number"],
    ["Weight", ({ weight }) => formatPrecise(weight), "number"],
  ];
  const container = h("div.rows.compact");
  const search = buildSearchBox("Find a column", () => renderTable());
  const renderTable = () => {
    const matches = sortedStumps.filter(({ column }) => search.matchesQuery(column));
    setChildren(
      container,
      matches.length
        ? buildLongTable("Stumps", columns, matches, VISIBLE_ROWS)
        : h("p.muted", "No stump reads such a column."),
    );
  };
  renderTable();
  const scope =
    total > items.length
      ? `The heaviest of the first ${formatNumber(items.length)}; the CSV has all.`
      : "Heaviest first.";
  const description = `${scope} The score is their vote, with a bias of ${formatSigned(bias)}. Higher ${describePositiveScore(model, label)}.`;
  const legend = buildLegend([
    ["first", "Yes raises the score"],
    ["second", "Yes lowers it"],
  ]);
  return buildCard(
    `${formatCount(total, "group")} of stumps`,
    { description, actions: search },
    legend,
    container,
  );
}

export function buildEnsembleTab(model) {
  const route = encodePath`models/${model.id}/ensemble`;
  const classSelect =
    model.classes?.length > 2 && buildSelect(model.classes, { onchange: () => container.reload() });
  const buildQuery = () => ({ class: classSelect ? classSelect.value : null });
  const container = buildAsyncView(async () =>
    buildStumpsCard(model, await getJson(route, { ...buildQuery(), limit: MAX_FETCHED_STUMPS })),
  );
  const downloadCsv = () =>
    downloadFile(route, `${model.id}-ensemble.csv`, { query: { ...buildQuery(), format: "csv" } });
  const actions = [
    classSelect && buildField("Class", classSelect),
    buildButton("Download CSV", downloadCsv, { icon: "download" }),
  ];
  const description =
    "This model is a vote of infinitely many yes-or-no questions. Those with neighbouring thresholds share a weight.";
  return [buildSectionHeader("The vote of stumps", description, actions), container];
}
