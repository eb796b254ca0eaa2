// The alias list, and one alias's model, history and rollback.

import { getAllItems, getJson, postJson, requestJson } from "../lib/api.js";
import { formatCurlCommand } from "../lib/curl.js";
import { encodePath, h, navigate, setChildren } from "../lib/dom.js";
import { formatName, formatTitle, getMetricFormatter, shortenId } from "../lib/format.js";
import { hasRole } from "../lib/session.js";
import {
  buildAsyncView,
  buildBadge,
  buildCard,
  buildEmptyState,
  buildIcon,
  buildListCard,
  buildNotice,
  buildPageHeader,
  buildTimestamp,
} from "../ui/blocks.js";
import { buildButton, buildCopyableText, showToast } from "../ui/controls.js";
import { buildDeleteButton, openDialog } from "../ui/dialog.js";
import { buildModelLink, buildShortId } from "../ui/links.js";
import { buildLongTable, buildRowLink, loadPagedTable } from "../ui/table.js";
import { buildSummaryStats } from "./model/performance.js";
import { buildRequestRow, buildTypicalRow, supportsManualInput } from "./model/predict.js";

const MAX_INPUTS = 200;
const ACTIONS = {
  set: ["Promoted", "accent"],
  promote: ["Passed the gate", "good"],
  rollback: ["Rolled back", "warning"],
  delete: ["Deleted", "bad"],
};

/** Returns a placeholder that shows the model's target and score once they are fetched. */
function buildModelSummary(id) {
  const node = h("small", "…");
  const showSummary = ({ spec, metrics }) => {
    const result =
      metrics &&
      ` · ${formatName(metrics.metric)} ${getMetricFormatter(metrics.metric)(metrics.value)}`;
    setChildren(node, formatTitle(spec), result);
  };
  getJson(encodePath`models/${id}`).then(showSummary, () => node.remove());
  return node;
}

export async function loadAliasesPage() {
  const columns = [
    ["Alias", ({ name }) => buildRowLink(encodePath`#/aliases/${name}`, name)],
    ["Serves", ({ model }) => [buildModelLink(model), buildModelSummary(model)]],
    ["Moved", (alias) => buildTimestamp(alias.updated_at), "number"],
  ];
  const list = await loadPagedTable("Aliases", columns, "aliases");
  const modelsLink = h("a.button.primary", { href: "#/models" }, "Pick a model");
  const emptyState = buildEmptyState(
    "tag",
    "No aliases yet",
    "Promote a model to serve it under a name such as production.",
    modelsLink,
  );
  const description = "Stable names to predict with, whichever model is behind them.";
  return [buildPageHeader("Aliases", { description }), buildListCard(list ?? emptyState)];
}

function buildActions(name, model, rollbackTarget) {
  const rollBack = async () => {
    // The server rejects the rollback if either model differs from the one that the dialog shows.
    const body = { expected: model, expected_target: rollbackTarget };
    const alias = await postJson(encodePath`aliases/${name}/rollback`, body);
    showToast("good", `${name} now serves model ${shortenId(alias.model)}.`);
    navigate();
  };
  const confirmRollback = () => {
    const consequence = h(
      "p",
      "Callers get model ",
      buildShortId(rollbackTarget),
      " in place of ",
      buildShortId(model),
      ", at once.",
    );
    openDialog(`Roll ${name} back?`, consequence, { action: "Roll back", onConfirm: rollBack });
  };
  const deleteAlias = async () => {
    await requestJson("DELETE", encodePath`aliases/${name}`);
    navigate("#/aliases");
  };
  return [
    rollbackTarget &&
      h(
        "a.button",
        {
          href: encodePath`#/compare?a=${model}&b=${rollbackTarget}`,
          title: "With the earlier model",
        },
        buildIcon("columns-2"),
        "Compare",
      ),
    hasRole("train") &&
      rollbackTarget &&
      buildButton("Roll back", confirmRollback, { icon: "undo-2" }),
    hasRole("train") &&
      buildDeleteButton(
        "Delete this alias",
        "Requests that use this name will fail. The model stays.",
        deleteAlias,
      ),
  ];
}

function buildHistoryCard(moves) {
  const buildLink = (id) => (id ? buildModelLink(id) : "–");
  const buildAuthorCell = (move) => [
    move.by,
    move.job &&
      hasRole("train") && [", in ", h("a", { href: encodePath`#/jobs/${move.job}` }, "a job")],
  ];
  const columns = [
    ["Move", ({ action }) => buildBadge(...ACTIONS[action])],
    ["To", (move) => buildLink(move.model)],
    ["From", (move) => buildLink(move.previous), "wide"],
    ["By", buildAuthorCell],
    ["When", (move) => buildTimestamp(move.created_at), "number"],
  ];
  return buildCard("History", {}, buildLongTable("History", columns, moves, 20));
}

async function loadUsageCard(name, model) {
  const { items, next } = await getJson(encodePath`models/${model.id}/inputs`, {
    limit: MAX_INPUTS,
  });
  if (next || !supportsManualInput(model)) return null;
  const command = formatCurlCommand(encodePath`models/${name}/predict`, {
    rows: [buildRequestRow(items, buildTypicalRow(items))],
  });
  return buildCard(
    "Predict with it",
    { description: "This request follows the alias when it moves." },
    buildCopyableText(command, "A request with curl"),
  );
}

export async function loadAliasPage({ id: name }) {
  const moves = await getAllItems(encodePath`aliases/${name}/history`);
  const parent = ["Aliases", "#/aliases"];
  if (!moves[0].model) {
    return [
      buildPageHeader(name, { parent }),
      buildNotice("info", "This alias has been deleted."),
      buildHistoryCard(moves),
    ];
  }
  const alias = await getJson(encodePath`aliases/${name}`);
  const model = await getJson(encodePath`models/${alias.model}`);
  const header = buildPageHeader(name, {
    parent,
    description: [
      h("span", "Serves model ", buildModelLink(model.id)),
      `Predicts ${formatTitle(model.spec)}`,
    ],
    actions: buildActions(name, model.id, alias.rollback_target),
  });
  return [
    header,
    buildSummaryStats(model),
    buildHistoryCard(moves),
    buildAsyncView(loadUsageCard, name, model),
  ];
}
