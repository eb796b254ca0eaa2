// The stored models, two of which can be picked to compare.

import { getAllItems, uploadFile } from "../lib/api.js";
import { encodePath, h, navigate } from "../lib/dom.js";
import {
  formatKernels,
  formatName,
  formatTitle,
  getMetricFormatter,
  shortenId,
} from "../lib/format.js";
import { hasRole } from "../lib/session.js";
import { buildEmptyState, buildListCard, buildPageHeader, buildTimestamp } from "../ui/blocks.js";
import { buildButton } from "../ui/controls.js";
import { openDialog } from "../ui/dialog.js";
import { buildDropZone } from "../ui/drop.js";
import { buildAliasBadges, buildDatasetLink, buildDatasetName, buildShortId } from "../ui/links.js";
import { buildRowLink, loadPagedTable } from "../ui/table.js";

function openImportDialog() {
  const sendFile = async (file, onProgress) => {
    const { id } = await uploadFile("models", file, {}, onProgress);
    navigate(encodePath`#/models/${id}`);
  };
  const zone = buildDropZone(
    "Drop a model file here",
    "A .kernmill file that a server has exported.",
    sendFile,
  );
  openDialog("Import a model", zone, { action: "Close", tone: "plain" });
}

/** The Compare button and its checkboxes. Checking a third unchecks the oldest. */
function buildCompareControls() {
  const selected = new Map();
  const node = buildButton(
    "Compare",
    () => navigate(encodePath`#/compare?a=${[...selected.keys()][0]}&b=${[...selected.keys()][1]}`),
    { icon: "columns-2" },
  );
  Object.assign(node, { disabled: true, title: "Tick two models" });
  const buildCheckbox = ({ id }) => {
    const onchange = ({ target }) => {
      if (target.checked) selected.set(id, target);
      else selected.delete(id);
      if (selected.size > 2) selected.values().next().value.click();
      node.disabled = selected.size < 2;
    };
    return h("input", { type: "checkbox", ariaLabel: `Compare model ${shortenId(id)}`, onchange });
  };
  return { node, buildCheckbox };
}

const buildScoreCell = ({ metrics }) =>
  metrics
    ? [getMetricFormatter(metrics.metric)(metrics.value), h("small", formatName(metrics.metric))]
    : h("small", "Not evaluated");

export async function loadModelsPage({ query }) {
  const dataset = query.get("dataset");
  const [aliases, compare] = [await getAllItems("aliases"), buildCompareControls()];
  const buildNameCell = ({ id, spec }) =>
    buildRowLink(
      encodePath`#/models/${id}`,
      formatTitle(spec),
      [buildShortId(id), hasRole("train") && [" · ", buildDatasetName(spec.dataset)]],
      buildAliasBadges(aliases, id),
    );
  const columns = [
    [h("span.unseen", "Compare"), compare.buildCheckbox, "fit"],
    ["Predicts", buildNameCell],
    ["Task", ({ task }) => formatName(task), "wide"],
    ["Kernels", (model) => formatKernels(model.spec, model.n_kernels), "wide"],
    ["Score", buildScoreCell, "number"],
    ["Created", (model) => buildTimestamp(model.created_at), "number wide"],
  ];
  const list = await loadPagedTable("Models", columns, "models", { dataset });
  const href = dataset ? encodePath`#/datasets/${dataset}` : "#/datasets";
  const trainLink = hasRole("train") && h("a.button.primary", { href }, "Train a model");
  const header = buildPageHeader("Models", {
    description: dataset
      ? [
          h("span", "Trained on ", buildDatasetLink(dataset)),
          h("a", { href: "#/models" }, "Show all"),
        ]
      : "Each one can predict as soon as it is trained. Tick two to compare them.",
    actions: [
      hasRole("train") && buildButton("Import", openImportDialog, { icon: "upload" }),
      list && compare.node,
    ],
  });
  return [
    header,
    buildListCard(
      list ??
        buildEmptyState(
          "box",
          "No models yet",
          "Models appear here as their jobs finish.",
          trainLink,
        ),
    ),
  ];
}
