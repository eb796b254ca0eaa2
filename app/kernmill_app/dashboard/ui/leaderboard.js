// The candidates that a search has evaluated: the last stage first, and its best candidate first.

import { h } from "../lib/dom.js";
import { formatKernels, formatName, formatNumber, getMetricFormatter } from "../lib/format.js";
import { buildBadge, buildCard } from "./blocks.js";
import { buildLongTable } from "./table.js";

const buildKernelsCell = ({ kernels, scales }) => [
  formatKernels({ kernels: kernels.split(" + ").map((type) => ({ type })) }),
  scales && h("small", "With column scales"),
];

export function buildLeaderboard(entries) {
  const scoredEntries = entries?.filter((entry) => entry.score != null);
  if (!scoredEntries?.length) return null;
  const isSearched = (name) => scoredEntries.some((entry) => entry[name] != null);
  const differs = (name) => scoredEntries.some((entry) => entry[name] !== scoredEntries[0][name]);
  const buildScoreCell = ({ metric, score }) => [
    getMetricFormatter(metric)(score),
    differs("metric") && h("small", formatName(metric)),
  ];
  const buildStatusCell = (entry) =>
    entry === scoredEntries[0]
      ? buildBadge("Best", "accent")
      : buildBadge(formatName(entry.status));
  const columns = [
    ["Kernels", buildKernelsCell],
    differs("loss") && ["Loss", ({ loss }) => formatName(loss), "wide"],
    ...["C", "gamma", "p"]
      .filter(isSearched)
      .map((name) => [name, (entry) => formatNumber(entry[name]), "number"]),
    [differs("metric") ? "Score" : formatName(scoredEntries[0].metric), buildScoreCell, "number"],
    differs("rows") && ["Rows", (entry) => formatNumber(entry.rows), "number wide"],
    ["Folds", (entry) => entry.folds, "number wide"],
    ["Status", buildStatusCell, "fit wide"],
  ].filter(Boolean);
  const breaksTiesByMargin = scoredEntries.some(
    ({ metric, merit, score }) => metric.includes("accuracy") && Math.abs(merit - score) > 1e-9,
  );
  const description = `Weak settings are dropped early${breaksTiesByMargin ? ", and near ties go to the wider margin" : ""}. These scores chose the winner, so they flatter it.`;
  return buildCard(
    "Search leaderboard",
    { description },
    buildLongTable("Search leaderboard", columns, scoredEntries, 8),
  );
}
