// The table columns that display support vectors.

import { formatCell, formatColumnName, formatNumber } from "../../lib/format.js";

const NARROW_SCREEN_COLUMNS = 1;

/** Returns the table columns for `vectors`, including at most `maxFeatures` feature values. */
export function buildSupportVectorColumns(vectors, maxFeatures, formatInfluence) {
  const names = [...new Set(vectors.flatMap(({ values }) => Object.keys(values)))].slice(
    0,
    maxFeatures,
  );
  // A sparse row omits its zeros.
  const createCellFormatter =
    (name) =>
    ({ values }) =>
      formatCell(Object.hasOwn(values, name) ? values[name] : 0);
  return [
    ["Row", ({ row }) => formatNumber(row)],
    vectors[0]?.label != null && ["Class", ({ label }) => String(label)],
    ...names.map((name, index) => [
      formatColumnName(name),
      createCellFormatter(name),
      index < NARROW_SCREEN_COLUMNS ? "muted" : "muted wide",
    ]),
    ["Influence", ({ influence }) => formatInfluence(influence), "number"],
  ].filter(Boolean);
}
