// A dataset's columns, beside the form that trains on it.

import { getJson, requestJson } from "../lib/api.js";
import { encodePath, h, navigate, setChildren } from "../lib/dom.js";
import { formatCount, formatNumber, formatPercent } from "../lib/format.js";
import {
  buildBadge,
  buildCard,
  buildPageHeader,
  buildTimestamp,
  buildWarnings,
} from "../ui/blocks.js";
import { buildSearchBox } from "../ui/controls.js";
import { buildDeleteButton } from "../ui/dialog.js";
import { buildLongTable } from "../ui/table.js";
import { loadTrainForm } from "./train.js";

const VISIBLE_ROWS = 20;

/** Unchecking a column adds it to `ignored`. The result's `setTarget(name)` marks the target. */
function buildColumnsCard(dataset, ignored, onChange) {
  let target = null;
  const buildUseCell = ({ name, type }) => {
    if (name === target) return buildBadge("Target", "accent");
    // The server excludes id columns unless the spec names them.
    if (type === "id") return h("small", "Left out");
    const onchange = (event) => {
      if (event.target.checked) ignored.delete(name);
      else ignored.add(name);
      onChange();
    };
    return h("input", {
      type: "checkbox",
      checked: !ignored.has(name),
      ariaLabel: `Use ${name}`,
      onchange,
    });
  };
  const buildMissingCell = (missingCount) =>
    missingCount
      ? [
          formatNumber(missingCount),
          h("span.muted", ` (${formatPercent(missingCount / dataset.rows)})`),
        ]
      : h("span.muted", "0");
  const columns = [
    ["Name", ({ name }) => name],
    ["Type", ({ type }) => buildBadge(type), "fit"],
    ["Missing", (column) => buildMissingCell(column.missing), "number"],
    ["Use", buildUseCell, "number"],
  ];
  const container = h("div.rows");
  const search = buildSearchBox("Find a column", () => setTarget(target));
  const setTarget = (name) => {
    target = name;
    const matches = dataset.columns.filter((column) => search.matchesQuery(column.name));
    setChildren(
      container,
      matches.length
        ? buildLongTable("Columns", columns, matches, VISIBLE_ROWS)
        : h("p.muted", "No column has that name."),
    );
  };
  setTarget(null);
  const actions = dataset.columns.length > VISIBLE_ROWS && search;
  return { node: buildCard("Columns", { actions }, container), setTarget };
}

export async function loadDatasetPage({ id, signal }) {
  const dataset = await getJson(encodePath`datasets/${id}`);
  const deleteDataset = async () => {
    await requestJson("DELETE", encodePath`datasets/${id}`);
    navigate("#/datasets");
  };
  const header = buildPageHeader(dataset.name, {
    parent: ["Datasets", "#/datasets"],
    description: [
      formatCount(dataset.rows, "row"),
      formatCount(dataset.n_columns, "column"),
      dataset.format,
      buildTimestamp(dataset.created_at),
    ],
    actions: [
      h("a.button", { href: encodePath`#/models?dataset=${id}` }, "Its models"),
      buildDeleteButton(
        "Delete this dataset",
        "Models that were trained on it keep working.",
        deleteDataset,
      ),
    ],
  });
  const ignored = new Set();
  const columns = buildColumnsCard(dataset, ignored, () => trainForm.refresh());
  const trainForm = await loadTrainForm(dataset, ignored, columns.setTarget, signal);
  return [header, buildWarnings(dataset.warnings), h("div.grid.top", columns.node, trainForm.node)];
}
